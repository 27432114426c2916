// Warp-level GEMMs on tensor cores (ldmatrix and mma.m16n8k16), of a warp's 16 rows with a tile in shared memory.
//
// A lane has two rows of a result, 8 apart, and two neighbours of every 8 columns.
#pragma once
#include "common.cuh"

constexpr bool BFLOAT16 = is_same<T, bfloat16>;

INLINE unsigned pair_of(const float* values) {
  Vector<T, 2> pair;
  pair.set(values);
  return pair.pairs[0];
}

// dots += left tile.T, along the 16 columns of the tile from `column` on.
template <int N, int PITCH>
INLINE void gemm_nt(float (&dots)[N][4], const unsigned (&left)[4], const T (*tile)[PITCH], int column) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int j = 0; j < N / 2; ++j) {
    unsigned right[4];
    ldmatrix_x4<false>(right, &tile[16 * j + lane / 16 * 8 + lane % 8][column + (lane & 8)]);
    mma_m16n8k16<BFLOAT16>(dots[2 * j], left, right);
    mma_m16n8k16<BFLOAT16>(dots[2 * j + 1], left, right + 2);
  }
}

// sums += weights tile, of the tile's columns from `column` on. The weights (P or dS) are rounded to T.
template <int M, int N, int PITCH>
INLINE void gemm_nn(float (&sums)[M][4], const float (&weights)[N][4], const T (*tile)[PITCH],
                         int column = 0) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int j = 0; j < N / 2; ++j) {
    const float *low = weights[2 * j], *high = weights[2 * j + 1];
    const unsigned left[4] = {pair_of(low), pair_of(low + 2), pair_of(high), pair_of(high + 2)};
#pragma unroll
    for (int c = 0; c < M / 2; ++c) {
      unsigned right[4];
      ldmatrix_x4<true>(right, &tile[16 * j + lane % 16][column + 16 * c + lane / 16 * 8]);
      mma_m16n8k16<BFLOAT16>(sums[2 * c], left, right);
      mma_m16n8k16<BFLOAT16>(sums[2 * c + 1], left, right + 2);
    }
  }
}
