// Inclusive prefix sums along rows. A team scans each row a tile at a time, by Kogge-Stone warp scans, and carries
// its total. With gridDim.y > 1 it is reduce-then-scan: a first launch totals each part of the row, and in the second
// each part starts from the totals before it. So the order of the additions is fixed.
//
// T: the input's dtype. OUTER: dimensions besides the row's. VEC: elements a load. ITEMS: loads a thread in each tile.
// REVERSE: from the end. TOTALS: the first launch.
#include "compensated.cuh"
#include "scan.cuh"

struct Params {
  Index rows, runs, part_runs;  // Lengths are in loads.
  Divisor outer[OUTER];
  Index x_strides[OUTER + 1], y_strides[OUTER + 1];  // The last is from one run to the next.
};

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
