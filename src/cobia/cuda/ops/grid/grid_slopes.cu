// The gradient of sampling by the grid. A team sums over all the channels of one point.
#include "grid.cuh"

KERNEL(THREADS)
grid_slopes(const T* __restrict__ x, const Coordinate* __restrict__ grid, const T* __restrict__ dy,
            Coordinate* __restrict__ dgrid, const Params p) {
  pdl_wait();
  const Point point = unravel(min(thread_index(), p.threads - 1) / TEAM, p.points);  // All lanes shuffle.
  const Corners corners(grid, point, p);
  dy += result_offset(point, p);

  auto pulls = splat<CORNERS>(Real(0));  // The gradients of the corners' weights.
#pragma unroll(CORNERS * VEC <= 4 ? 4 : 1)
  for (Index c = Index(threadIdx.x % TEAM) * VEC; c < p.channels; c += TEAM * VEC) {
    const auto cotangent = load<VEC>(dy + c * p.y_strides[1]);
#pragma unroll
    for (int k = 0; k < CORNERS; ++k) {
      const auto pixel = fetch<VEC>(x + (corners.offset[k] + c * p.x_strides[1]));
#pragma unroll
      for (int i = 0; i < VEC; ++i) pulls[k] += cotangent[i] * pixel.get(i);
    }
  }

#pragma unroll
  for (int moved = 0; moved < RANK; ++moved) {
    Real sum = 0;
#pragma unroll
    for (int k = 0; k < CORNERS; ++k) {
      Real term = corners.inside[k] ? pulls[k] : 0;
#pragma unroll
      for (int d = 0; d < RANK; ++d) {
        const Axis& axis = corners.axes[d];
        term *= d == moved ? axis.slope[Corners::tap(k, d)] : axis.weight[Corners::tap(k, d)];
      }
      sum += term;
    }
#pragma unroll
    for (int lanes = TEAM / 2; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    if (thread_index() < p.threads && threadIdx.x % TEAM == 0) {
      const Index offset = dot(point, p.slope_strides) + (RANK - 1 - moved) * p.slope_strides[1 + RANK];
      dgrid[offset] = narrow<Coordinate>(sum);
    }
  }
}
