// Lists each point's corners, for a sort: which pixel of the batch each is, and its weight.
//
// The input's strides count pixels. A corner outside its image gets the number after the last pixel's.
#include "grid.cuh"

KERNEL(THREADS) grid_corners(const Coordinate* grid, long long* pixels, Real* weights, const Params p) {
  pdl_wait();
  if (thread_index() >= p.threads) return;
  const Corners corners(grid, unravel(thread_index(), p.points), p);
#pragma unroll
  for (int k = 0; k < CORNERS; ++k) {
    const Index at = thread_index() * CORNERS + k;
    pixels[at] = corners.inside[k] ? corners.offset[k] : (long long)p.points[0].value * p.x_strides[0];
    weights[at] = corners.weight[k];
  }
}
