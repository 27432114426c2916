// The filter gradient (wgrad) as an implicit GEMM: filters by taps and channels, summed over pixels. With
// gridDim.y > 1 it is split-K: each block sums a slice of the pixels, and writes a partial result.
//
// Out: the result's dtype.
#include "conv.cuh"
#include "gemm.cuh"

struct Params {
  Index rows, columns, depth;  // Of one group's product.
  Index split_size, part_stride;
  Divisor tiles[3];  // Groups, tiles of rows, tiles of columns.
  Patches patches;
  Index y_channel_stride, y_pixel_strides[1 + RANK];
  Index filter_stride, tap_strides[RANK + 1];
};

struct Product {
  const T* __restrict__ x;
  const T* __restrict__ y;
  Out* __restrict__ w;
  const Params& p;
  Index group, rows, columns;

  struct Step {
    Patches::Part patch;
    Index pixel;
  };

  INLINE Index row(Index m) const { return (group * rows + m) * p.y_channel_stride; }
  INLINE Patches::Part column(Index n) const { return p.patches.tap(unravel(n, p.patches.taps)); }
  INLINE Step step(Index k) const {
    const auto pixel = unravel(k, p.patches.pixels);
    return {p.patches.patch<false>(pixel, group), dot(pixel, p.y_pixel_strides)};
  }

  INLINE Wide<T> a(Index row, const Step& step) const { return widen(y[row + step.pixel]); }
  INLINE Wide<T> b(const Step& step, const Patches::Part& tap) const {
    return p.patches.read<false>(x, step.patch, tap);
  }

  INLINE void store(Index m, Index n, Wide<T> sum) const {
    w[(group * rows + m) * p.filter_stride + dot(unravel(n, p.patches.taps), p.tap_strides)] = narrow<Out>(sum);
  }
};

KERNEL(THREADS) conv_filter(const T* x, const T* y, Out* w, const Params p) {
  pdl_wait();
  const auto tile = unravel(Index(blockIdx.x), p.tiles);
  const Index part = blockIdx.y, begin = part * p.split_size;
  const Product product{x, y, w + part * p.part_stride, p, tile[0], p.rows, p.columns};
  multiply_tile<Wide<T>>(product, tile[1] * TILE, tile[2] * TILE, begin, begin + min(p.split_size, p.depth - begin));
}
