// A team's exclusive scan, by Kogge-Stone warp scans.
//
// Out: the result's dtype. TEAM: threads a row, up to 32 or all of the block. PRODUCT: it multiplies in place of adding.
#pragma once
#include "common.cuh"

using Acc = Wide<Out>;
constexpr int LANES = TEAM < 32 ? TEAM : 32, WARPS = TEAM / LANES;

constexpr Acc IDENTITY = PRODUCT;
INLINE Acc combine(Acc a, Acc b) { return PRODUCT ? a * b : a + b; }
INLINE void absorb(Acc& total, Acc value) { total = combine(total, value); }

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
