// The gradient of sampling by the input: scatter-adds each point's terms to a result that holds zeros.
//
// SERIAL: a thread owns one channel of one image, and takes its points in order. Else a team has a point.
#include "grid.cuh"

KERNEL(THREADS)
grid_scatter(const T* __restrict__ dy, const Coordinate* __restrict__ grid, Real* dx, const Params p) {
  pdl_wait();
  if (thread_index() >= p.threads) return;
  // Even a lone thread gains from atomics, since it need not wait for the old value.
  const auto scatter = [&](const Corners& corners, Index c, Real cotangent) {
#pragma unroll
    for (int k = 0; k < CORNERS; ++k) {
      Real* const target = dx + (corners.offset[k] + c * p.x_strides[1]);
      if (corners.inside[k]) atomicAdd(target, corners.weight[k] * cotangent);
    }
  };

  if constexpr (SERIAL) {
    const Index image = thread_index() / p.channels, c = thread_index() % p.channels;
    Index count = 1;
#pragma unroll
    for (int d = 1; d <= RANK; ++d) count *= p.points[d].value;
    for (Index n = image * count; n < (image + 1) * count; ++n) {
      const Point point = unravel(n, p.points);
      scatter(Corners(grid, point, p), c, widen(dy[result_offset(point, p) + c * p.y_strides[1]]));
    }
  } else {
    const Point point = unravel(thread_index() / TEAM, p.points);
    const Corners corners(grid, point, p);
    dy += result_offset(point, p);
    const Index first = Index(blockIdx.y) * TEAM + Index(threadIdx.x % TEAM);
#pragma unroll 4
    for (Index c = first; c < p.channels; c += Index(gridDim.y) * TEAM) {
      scatter(corners, c, widen(dy[c * p.y_strides[1]]));
    }
  }
}
