// All-reduces by warp shuffles. Their order is fixed, so a result repeats to the last bit.
#pragma once
#include "common.cuh"

// A butterfly among the lanes that differ only in the bits from LOW up to, but without, HIGH.
template <int HIGH = 32, int LOW = 1, class V, class Combine>
INLINE V reduce_lanes(V value, Combine combine) {
#pragma unroll
  for (int mask = HIGH / 2; mask >= LOW; mask /= 2) value = combine(value, V(__shfl_xor_sync(~0u, +value, mask)));
  return value;
}

template <int HIGH = 32, int LOW = 1, class V>
INLINE V sum_lanes(V value) { return reduce_lanes<HIGH, LOW>(value, [](V a, V b) { return a + b; }); }

// N sums over each team of a block, for one barrier. A team is MEMBERS consecutive threads, in whole warps.
// CALL gives each call shared memory of its own, which spares a second barrier.
template <int CALL, int BLOCK, int MEMBERS = BLOCK, class V, int N>
INLINE Pack<V, N> sum_team(Pack<V, N> sums) {
  constexpr int WARPS = MEMBERS / 32;
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = sum_lanes(sums[i]);
  if constexpr (WARPS > 1) {
    __shared__ Pack<V, N> of_warps[BLOCK / 32];
    if (lane() == 0) of_warps[threadIdx.x / 32] = sums;
    __syncthreads();
    sums = of_warps[threadIdx.x / MEMBERS * WARPS + threadIdx.x % WARPS];
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = sum_lanes<WARPS>(sums[i]);
  }
  return sums;
}
