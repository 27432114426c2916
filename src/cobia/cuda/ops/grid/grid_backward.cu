// The gradient of sampling by the grid. A team sums over all the channels of one point.
#include "grid.cuh"
#include "lanes.cuh"

KERNEL(THREADS)
grid_backward(const T* __restrict__ x, const Coordinate* __restrict__ grid, const T* __restrict__ dy,
              Coordinate* __restrict__ dgrid, const Params p) {
  pdl_wait();
  const Point point = unravel(min(thread_index(), p.threads - 1) / TEAM, p.points);  // All lanes shuffle.
  const Corners corners(grid, point, p);
  dy += result_offset(point, p);

  auto d_weights = splat<CORNERS>(Real(0));  // The gradients of the corners' weights.
#pragma unroll(CORNERS * VEC <= 4 ? 4 : 1)
  for (Index c = Index(threadIdx.x % TEAM) * VEC; c < p.channels; c += TEAM * VEC) {
    const auto cotangent = load<VEC>(dy + c * p.y_strides[1]);
#pragma unroll
    for (int k = 0; k < CORNERS; ++k) {
      const auto pixel = fetch<VEC>(x + (corners.offset[k] + c * p.x_strides[1]));
#pragma unroll
      for (int i = 0; i < VEC; ++i) d_weights[k] += cotangent[i] * pixel.get(i);
    }
  }

#pragma unroll
  for (int dim = 0; dim < RANK; ++dim) {
    Real sum = 0;
#pragma unroll
    for (int k = 0; k < CORNERS; ++k) {
      Real term = corners.inside[k] ? d_weights[k] : 0;
#pragma unroll
      for (int d = 0; d < RANK; ++d) {
        const Axis& axis = corners.axes[d];
        term *= d == dim ? axis.d_weight[Corners::tap(k, d)] : axis.weight[Corners::tap(k, d)];
      }
      sum += term;
    }
    sum = sum_lanes<TEAM>(sum);
    if (thread_index() < p.threads && threadIdx.x % TEAM == 0) {
      const Index offset = dot(point, p.dgrid_strides) + (RANK - 1 - dim) * p.dgrid_strides[1 + RANK];
      dgrid[offset] = narrow<Coordinate>(sum);
    }
  }
}
