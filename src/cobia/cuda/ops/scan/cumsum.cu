// Inclusive prefix sums along rows. A team scans each row a tile at a time, by Kogge-Stone warp scans, and carries
// its total. With gridDim.y > 1 it is reduce-then-scan: a first launch totals each part of the row, and in the second
// each part starts from the totals before it. So the order of the additions is fixed.
//
// T, Out: the dtypes. OUTER: dimensions besides the row's. TEAM: threads a row, up to 32 or all of the block.
// VEC: elements a load. ITEMS: loads a thread in each tile. REVERSE: from the end. TOTALS: the first launch.
// PRODUCT: it multiplies in place of adding.
#include "compensated.cuh"

using Acc = Wide<Out>;
constexpr int LANES = TEAM < 32 ? TEAM : 32, WARPS = TEAM / LANES;

constexpr Acc IDENTITY = PRODUCT;
INLINE Acc combine(Acc a, Acc b) { return PRODUCT ? a * b : a + b; }
INLINE void absorb(Acc& total, Acc value) { total = combine(total, value); }

struct Params {
  Index rows, runs, part_runs;  // Lengths are in loads.
  Divisor outer[OUTER];
  Index x_strides[OUTER + 1], y_strides[OUTER + 1];  // The last is from one run to the next.
};

template <int N>
struct Scanned {
  Pack<Acc, N> before;  // For each of a thread's values, the sum of those that precede it.
  Acc total;
};

// The values are in order of slot, and within a slot in order of thread.
template <int N>
INLINE Scanned<N> scan(Pack<Acc, N> values) {
  const int lane = threadIdx.x % LANES, warp = threadIdx.x / LANES;
  Scanned<N> result = {splat<N>(Acc(IDENTITY)), IDENTITY};
  if constexpr (LANES > 1) {
#pragma unroll
    for (int slot = 0; slot < N; ++slot) {
#pragma unroll
      for (int distance = 1; distance < LANES; distance *= 2) {
        const Acc other = __shfl_up_sync(~0u, values[slot], distance);
        if (lane >= distance) absorb(values[slot], other);
      }
      const Acc previous = __shfl_up_sync(~0u, values[slot], 1);  // Subtracting would fail on infinities.
      if (lane) result.before[slot] = previous;
      if constexpr (WARPS == 1) values[slot] = __shfl_sync(~0u, values[slot], LANES - 1, LANES);
    }
  }
  __shared__ Acc of_warps[N][WARPS];
  if constexpr (WARPS > 1) {
    __syncthreads();  // The last tile's have been read.
#pragma unroll
    for (int slot = 0; slot < N; ++slot) {
      if (lane == LANES - 1) of_warps[slot][warp] = values[slot];
    }
    __syncthreads();
  }
#pragma unroll
  for (int slot = 0; slot < N; ++slot) {
#pragma unroll
    for (int other = 0; other < WARPS; ++other) {
      if (WARPS == 1 || other == warp) absorb(result.before[slot], result.total);
      absorb(result.total, WARPS == 1 ? values[slot] : of_warps[slot][other]);
    }
  }
  return result;
}

// With no budget of registers the compiler saves them, by loading each run only after it has stored the last.
KERNEL(THREADS, 1024 / THREADS) cumsum(const T* __restrict__ x, Out* __restrict__ y, Acc* totals, const Params p) {
  pdl_wait();
  const int member = threadIdx.x % TEAM, part = blockIdx.y;
  // A team beyond the last row scans that row again, since its warp shuffles, and stores nothing.
  const Index team = Index(blockIdx.x) * (THREADS / TEAM) + Index(threadIdx.x / TEAM), row = min(team, p.rows - 1);
  const auto at = unravel(row, p.outer);
  x += dot(at, p.x_strides);
  y += dot(at, p.y_strides);
  const auto place = [&](Index run) { return REVERSE ? p.runs - 1 - run : run; };
  const auto element = [](int i) { return REVERSE ? VEC - 1 - i : i; };

  CompensatedSum<Acc, !PRODUCT> prefix = {IDENTITY};
  if (!TOTALS && part) {
    Acc share = IDENTITY;
#pragma unroll 8
    for (int earlier = member; earlier < part; earlier += TEAM) absorb(share, totals[earlier * p.rows + row]);
    absorb(prefix.low, scan<1>({share}).total);
  }

  const Index begin = part * p.part_runs, end = min(p.runs - begin, p.part_runs) + begin;
  for (Index tile = begin; tile < end; tile += ITEMS * TEAM) {
    Vector<T, VEC> runs[ITEMS] = {};
    auto sums = splat<ITEMS>(Acc(IDENTITY));
#pragma unroll
    for (int slot = 0; slot < ITEMS; ++slot) {
      const Index run = tile + slot * TEAM + member;
      if (run < end) runs[slot] = fetch<VEC>(x + place(run) * p.x_strides[OUTER]);
    }
#pragma unroll
    for (int slot = 0; slot < ITEMS; ++slot) {
#pragma unroll
      for (int i = 0; i < VEC; ++i) absorb(sums[slot], runs[slot].get(element(i)));
    }
    const auto scanned = scan(sums);
#pragma unroll
    for (int slot = 0; slot < (TOTALS ? 0 : ITEMS); ++slot) {
      const Index run = tile + slot * TEAM + member;
      const Acc before = combine(prefix.total(), scanned.before[slot]);
      Pack<Acc, VEC> results;
      Acc sum = IDENTITY;
#pragma unroll
      for (int i = 0; i < VEC; ++i) {
        absorb(sum, runs[slot].get(element(i)));
        results[element(i)] = combine(before, sum);
      }
      if (run < end && team == row) store(y + place(run) * p.y_strides[OUTER], results);
    }
    absorb(prefix.low, scanned.total);
    prefix.carry();
  }
  if (TOTALS && member == 0 && team == row) totals[part * p.rows + row] = prefix.total();
}
