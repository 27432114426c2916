// Implicit GEMM convolution (fprop) or, with BACKWARD, its transpose (dgrad): pixels by channels of the result,
// summed over taps and the channels of the input. A result's coordinates are (n, channel, spatial...).
#include "conv.cuh"
#include "gemm.cuh"
#include "program.cuh"

struct Params {
  Index rows, columns, depth;  // Of one group's product.
  Divisor tiles[3];            // Groups, tiles of rows, tiles of columns.
  Patches patches;
  Index group_stride, column_stride, tap_strides[RANK + 1];  // The filter's.
};

struct Product {
  const T* __restrict__ image;
  const T* __restrict__ filter;
  const Operands& epilogue;
  const Params& p;
  Index group, rows, columns;

  struct Step {
    Patches::Part tap;
    Index weight;
  };

  INLINE Patches::Part row(Index m) const { return p.patches.patch<BACKWARD>(unravel(m, p.patches.pixels), group); }
  INLINE Index column(Index n) const { return group * p.group_stride + n * p.column_stride; }
  INLINE Step step(Index k) const {
    const auto at = unravel(k, p.patches.taps);
    return {p.patches.tap(at), dot(at, p.tap_strides)};
  }

  INLINE Wide<T> a(const Patches::Part& patch, const Step& step) const {
    return p.patches.read<BACKWARD>(image, patch, step.tap);
  }
  INLINE Wide<T> b(const Step& step, Index column) const { return widen(filter[column + step.weight]); }

  INLINE void store(Index m, Index n, Wide<T> sum) const {
    apply_epilogue(epilogue, p.patches.coordinates(m, group * columns + n), splat<1>(sum));
  }
};

KERNEL(THREADS) conv(const T* image, const T* filter, const Operands epilogue, const Params p) {
  pdl_wait();
  const auto tile = unravel(Index(blockIdx.x), p.tiles);
  const Product product{image, filter, epilogue, p, tile[0], p.rows, p.columns};
  multiply_tile<Wide<T>>(product, tile[1] * TILE, tile[2] * TILE, 0, p.depth);
}
