// A tiled matrix product on the ordinary cores, for any dtype and any way of addressing the operands.
// It is what runs when no library takes a problem, and what the tuner believes when libraries disagree.
//
// A `Product` gives: `rows`, `columns`; `row(m)`, `column(n)` and `step(k)`, which decode an index once;
// `a(row, step)` and `b(step, column)`; and `store(m, n, sum)`.
//
// A_ALONG_K, B_ALONG_K: whether that operand's neighbours in memory are along the summed dimension.
// OUT_ALONG_N: whether the output's are along a row.
#pragma once
#include "common.cuh"

constexpr int TILE = 64, DEPTH = 16, SHARE = 4;  // Each of 256 threads sums SHARE x SHARE results.
constexpr int SIDE = TILE / SHARE;

// The ith element of a TILE x DEPTH slab that this thread loads, chosen so that a warp reads neighbours.
template <bool ALONG_K>
INLINE int slab_line(int i) { return ALONG_K ? threadIdx.x / DEPTH + i * SIDE : threadIdx.x % TILE; }
template <bool ALONG_K>
INLINE int slab_step(int i) { return ALONG_K ? threadIdx.x % DEPTH : threadIdx.x / TILE + i * SHARE; }

// Sums over k in [begin, end) for the tile whose corner is (m0, n0).
template <class Acc, class Product>
INLINE void multiply_tile(const Product& product, Index m0, Index n0, Index begin, Index end) {
  __shared__ Acc a_slab[DEPTH][TILE + 2], b_slab[DEPTH][TILE + 2];

  decltype(product.row(0)) rows[SHARE];
  decltype(product.column(0)) columns[SHARE];
#pragma unroll
  for (int i = 0; i < SHARE; ++i) {  // Lines beyond the edge repeat the last one, and are never stored.
    rows[i] = product.row(min(m0 + slab_line<A_ALONG_K>(i), product.rows - 1));
    columns[i] = product.column(min(n0 + slab_line<B_ALONG_K>(i), product.columns - 1));
  }
  const int m = OUT_ALONG_N ? threadIdx.x / SIDE : threadIdx.x % SIDE;
  const int n = OUT_ALONG_N ? threadIdx.x % SIDE : threadIdx.x / SIDE;

  Acc sums[SHARE][SHARE] = {};
  for (Index k0 = begin; k0 < end; k0 += DEPTH) {
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      const int ka = slab_step<A_ALONG_K>(i), kb = slab_step<B_ALONG_K>(i);
      a_slab[ka][slab_line<A_ALONG_K>(i)] = k0 + ka < end ? product.a(rows[i], product.step(k0 + ka)) : Acc(0);
      b_slab[kb][slab_line<B_ALONG_K>(i)] = k0 + kb < end ? product.b(product.step(k0 + kb), columns[i]) : Acc(0);
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
#pragma unroll
      for (int i = 0; i < SHARE; ++i) {
#pragma unroll
        for (int j = 0; j < SHARE; ++j) sums[i][j] += a_slab[k][m + i * SIDE] * b_slab[k][n + j * SIDE];
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < SHARE; ++i) {
#pragma unroll
    for (int j = 0; j < SHARE; ++j) {
      const Index row = m0 + m + i * SIDE, column = n0 + n + j * SIDE;
      if (row < product.rows && column < product.columns) product.store(row, column, sums[i][j]);
    }
  }
}
