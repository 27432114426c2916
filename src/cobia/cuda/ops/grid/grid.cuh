// From a point of a grid to the pixels that it reads, and their weights.
//
// T, Coordinate: the types of the images and the grid. RANK: 2 or 3. TAPS: pixels read along one dimension,
// so 1 for nearest, 2 for linear and 4 for cubic. ZEROS, REFLECTS: the padding, else border.
// ALIGNED: align_corners. TEAM: neighbouring threads that share a point, each taking VEC channels in turn.
#pragma once
#include "common.cuh"

using Real = Wide<T>;
constexpr int CORNERS = TAPS * TAPS * (RANK == 3 ? TAPS : 1);

struct Params {
  Index threads, channels;
  Divisor points[1 + RANK];  // The batch comes first.
  Index image[RANK];
  Index x_strides[2 + RANK], y_strides[2 + RANK], grid_strides[2 + RANK];
  Index dgrid_strides[2 + RANK];  // Those of the grid's gradient.
};

using Point = Pack<Index, 1 + RANK>;

// Where a point's first channel is in the result.
INLINE Index result_offset(const Point& point, const Params& p) {
  Index offset = point[0] * p.y_strides[0];
#pragma unroll
  for (int d = 1; d <= RANK; ++d) offset += point[d] * p.y_strides[1 + d];
  return offset;
}

INLINE Pack<Real, RANK> coordinates(const Coordinate* first, Index stride) {
  Pack<Real, RANK> at;
#pragma unroll
  for (int d = 0; d < RANK; ++d) at[d] = widen(first[d * stride]);
  return at;
}

// Reflects a position into the image, and negates `d_at` if it then runs backwards.
INLINE Real reflect(Real at, Index size, Real& d_at) {
  const Real low = ALIGNED ? 0 : -0.5, span = ALIGNED ? max(size - 1, Index(1)) : size;
  Real phase = fabs(at - low);
  if (phase >= 2 * span) phase = fmod(phase, 2 * span);  // Slow, and seldom needed.
  if ((phase >= span) != (at < low)) d_at = -d_at;
  return low + (phase >= span ? 2 * span - phase : phase);
}

// The taps along one dimension. Whatever the coordinate, NaN included, all of these are finite.
struct Axis {
  Index index[TAPS];
  Real weight[TAPS], d_weight[TAPS];  // The latter is the derivative by the coordinate.

  INLINE void locate(Real coordinate, Index size) {
    Real d_at = Real(size - ALIGNED) / 2;
    Real at = (coordinate + 1) * d_at - Real(ALIGNED ? 0 : 0.5);
    if constexpr (REFLECTS) {
      at = reflect(at, size, d_at);
      if (at != at) at = d_at = 0;
    }
    // Cubic taps are padded one by one. Three pixels out, none of them is left in the image.
    constexpr int MARGIN = ZEROS || TAPS == 4 ? 3 : 0;
    const Real low = -MARGIN, high = size - 1 + MARGIN;
    if (!(at > low && at < high)) d_at = 0;
    at = fmin(fmax(at, low), high);

    const Real first = TAPS == 1 ? rint(at) : floor(at), t = at - first;
#pragma unroll
    for (int k = 0; k < TAPS; ++k) {
      const int step = k - (TAPS == 4);
      index[k] = Index(first) + step;
      if constexpr (TAPS == 4) {
        if (Real unused = 0; REFLECTS) index[k] = Index(reflect(Real(index[k]), size, unused));
        if (!ZEROS) index[k] = min(max(index[k], Index(0)), size - 1);
        cubic(k, step > 0 ? step - t : t - step);
      } else {
        weight[k] = TAPS == 1 ? 1 : k ? t : 1 - t;
        d_weight[k] = -1;
      }
      d_weight[k] *= step > 0 ? -d_at : d_at;
    }
  }

  // Keys's cubic convolution kernel and its derivative, for tap k at distance d.
  INLINE void cubic(int k, Real d) {
    constexpr Real A = -0.75;
    const bool is_near = k == 1 || k == 2;
    weight[k] = is_near ? ((A + 2) * d - (A + 3)) * d * d + 1 : A * (d - 1) * (d - 2) * (d - 2);
    d_weight[k] = is_near ? (3 * (A + 2) * d - 2 * (A + 3)) * d : A * (d - 2) * (3 * d - 4);
  }
};

// A corner is a choice of one tap a dimension. The compiler drops whatever a kernel does not use.
struct Corners {
  Axis axes[RANK];
  // Where its first channel is in the input. One outside points at the first pixel, since a redundant load
  // beats a predicated one. What it loads must be skipped: a weight of 0 would not keep out an infinity.
  Index offset[CORNERS];
  bool inside[CORNERS];
  Real weight[CORNERS];

  static INLINE int tap(int corner, int dim) {
    const int later = RANK - 1 - dim;
    return corner / (later == 2 ? TAPS * TAPS : later ? TAPS : 1) % TAPS;
  }

  INLINE Corners(const Coordinate* grid, const Point& point, const Params& p)
      : Corners(coordinates(grid + dot(point, p.grid_strides), p.grid_strides[1 + RANK]),
                point[0] * p.x_strides[0], p) {}

  INLINE Corners(const Pack<Real, RANK>& at, Index origin, const Params& p) {
#pragma unroll
    for (int d = 0; d < RANK; ++d) axes[d].locate(at[RANK - 1 - d], p.image[d]);
#pragma unroll
    for (int k = 0; k < CORNERS; ++k) {
      offset[k] = origin, inside[k] = true, weight[k] = 1;
#pragma unroll
      for (int d = 0; d < RANK; ++d) {
        const Index index = axes[d].index[tap(k, d)];
        offset[k] = Index(offset[k] + size_t(index) * p.x_strides[2 + d]);  // It may wrap outside.
        inside[k] &= within(index, p.image[d]);
        weight[k] *= axes[d].weight[tap(k, d)];
      }
      if (!inside[k]) offset[k] = 0;
    }
  }

  INLINE Pack<Real, VEC> interpolate(const Vector<T, VEC> (&pixels)[CORNERS]) const {
    auto sum = splat<VEC>(Real(0));
#pragma unroll
    for (int k = 0; k < CORNERS; ++k) {
#pragma unroll
      for (int i = 0; i < VEC; ++i) {
        const Real next = sum[i] + weight[k] * pixels[k].get(i);
        sum[i] = inside[k] ? next : sum[i];
      }
    }
    return sum;
  }
};
