// Samples contiguous operands from shared memory. A block holds PLANES channels of one image, and takes all
// its points. RUN: pixels in one access of the copy.
#include "grid.cuh"

constexpr int PREFETCH = TAPS == 4 ? 1 : 4;  // Points whose coordinates a thread loads before it uses any.

KERNEL(THREADS, 1024 / THREADS)
grid_planes(const T* __restrict__ x, const Coordinate* __restrict__ grid, T* __restrict__ y, const Params p) {
  pdl_wait();
  Index pixels = 1, points = 1;
#pragma unroll
  for (int d = 0; d < RANK; ++d) pixels *= p.image[d], points *= p.points[1 + d].value;
  const Index first = Index(blockIdx.x) * PLANES;
  x += first * pixels, y += first * points, grid += first / p.channels * points * RANK;

  T* const planes = static_cast<T*>(dynamic_shared());
#pragma unroll 8
  for (int i = threadIdx.x * RUN; i < PLANES * pixels; i += THREADS * RUN) {
    *reinterpret_cast<Vector<T, RUN>*>(planes + i) = fetch<RUN>(x + i);
  }
  __syncthreads();

#pragma unroll 1
  for (Index start = threadIdx.x; start < points; start += PREFETCH * THREADS) {
    Pack<Real, RANK> at[PREFETCH];
#pragma unroll
    for (int a = 0; a < PREFETCH; ++a) {
      at[a] = coordinates(grid + min(start + a * THREADS, points - 1) * RANK, 1);
    }
#pragma unroll
    for (int a = 0; a < PREFETCH; ++a) {
      const Corners corners(at[a], 0, p);
      const Index point = start + a * THREADS;
#pragma unroll
      for (int c = 0; c < PLANES; ++c) {
        Vector<T, VEC> values[CORNERS];
#pragma unroll
        for (int k = 0; k < CORNERS; ++k) values[k] = fetch<VEC>(planes + c * pixels + corners.offset[k]);
        const auto sum = corners.interpolate(values);
        if (point < points) store(y + (c * points + point), sum);
      }
    }
  }
}
