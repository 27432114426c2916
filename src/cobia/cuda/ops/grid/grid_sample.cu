// Samples the input. A thread finds one point's corners once, and then loops over its channels.
//
// BATCH: runs of channels that are all loaded before any is used. Above 1, no batch is partly filled.
#include "grid.cuh"

KERNEL(THREADS, 1)
grid_sample(const T* __restrict__ x, const Coordinate* __restrict__ grid, T* __restrict__ y, const Params p) {
  pdl_wait();
  constexpr int STEP = TEAM * VEC;
  if (thread_index() >= p.threads) return;
  const Point point = unravel(thread_index() / TEAM, p.points);
  const Corners corners(grid, point, p);
  y += result_offset(point, p);

  const Index first = Index(blockIdx.y) * BATCH * STEP + Index(threadIdx.x % TEAM) * VEC;
#pragma unroll 1
  for (Index c = first; c < p.channels; c += Index(gridDim.y) * BATCH * STEP) {
    Vector<T, VEC> pixels[BATCH][CORNERS];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
#pragma unroll
      for (int k = 0; k < CORNERS; ++k) {
        pixels[b][k] = fetch<VEC>(x + (corners.offset[k] + (c + b * STEP) * p.x_strides[1]));
      }
    }
#pragma unroll
    for (int b = 0; b < BATCH; ++b) store(y + (c + b * STEP) * p.y_strides[1], corners.interpolate(pixels[b]));
  }
}
