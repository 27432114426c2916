// The general batched GEMM, on the SIMT tiles of gemm.cuh: any strides, any broadcast batch, any epilogue.
//
// T: the operands' dtype. An element's coordinates are (batch..., m, n).
#include "gemm.cuh"
#include "program.cuh"

constexpr int M = COORD_RANK - 2, N = COORD_RANK - 1;

struct Params {
  Index rows, columns, depth;
  Divisor tiles[COORD_RANK];
  Index a_strides[COORD_RANK], b_strides[COORD_RANK];
};

struct Matrices {
  const T* __restrict__ a_data;
  const T* __restrict__ b_data;
  const Operands& epilogue;
  const Params& p;
  Pack<Index, COORD_RANK> batch;
  Index rows, columns;

  INLINE Index row(Index m) const { return m * p.a_strides[M]; }
  INLINE Index column(Index n) const { return n * p.b_strides[N]; }
  INLINE Index step(Index k) const { return k; }
  INLINE Wide<T> a(Index row, Index k) const { return widen(a_data[row + k * p.a_strides[N]]); }
  INLINE Wide<T> b(Index k, Index column) const { return widen(b_data[column + k * p.b_strides[M]]); }

  INLINE void store(Index m, Index n, Wide<T> sum) const {
    auto at = batch;
    at[M] = m;
    at[N] = n;
    apply_epilogue(epilogue, at, splat<1>(sum));
  }
};

KERNEL(THREADS) matmul(const T* a, const T* b, const Operands epilogue, const Params p) {
  pdl_wait();
  auto batch = unravel(Index(blockIdx.x), p.tiles);
  const Index m0 = batch[M] * TILE, n0 = batch[N] * TILE;
  batch[M] = batch[N] = 0;
  a += dot(batch, p.a_strides);
  b += dot(batch, p.b_strides);
  multiply_tile<Wide<T>>(Matrices{a, b, epilogue, p, batch, p.rows, p.columns}, m0, n0, 0, p.depth);
}
