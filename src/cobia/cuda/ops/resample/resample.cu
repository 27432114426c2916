// Interpolation with any number of taps: antialiased, or the gradient at any scale.
//
// RUN: a thread's neighbours along the last spatial dimension. TAPS: along that, how many it takes at a time.
// LONG: a result may have so many terms that their sum must be compensated.
#include "resample.cuh"

constexpr int WIDTH = RUN * VEC;

struct Gatherer {
  const Params& p;
  Coordinates at;
  const T* planes[PLANES];
  Window rows[RANK];
  Index offsets[RUN][TAPS];  // The present taps along the last dimension.
  Weight weights[RUN][TAPS];
  bool exists[RUN][TAPS];
  CompensatedSum<Acc, LONG> sums[PLANES][WIDTH];

  // Adds the present taps of each row that the dimensions from D on lead to.
  template <int D = 0>
  INLINE void add_rows(Index offset, Weight weight) {
    if constexpr (D < LAST) {
      const Axis& axis = p.axes[D];
#pragma unroll 2
      for (Index tap = 0; tap < rows[D].count; ++tap) {
        const Index row = offset + (rows[D].first + tap) * p.strides[2 + D];
        add_rows<D + 1>(row, weight * axis.weight(rows[D], tap, at[2 + D]));
      }
    } else {
#pragma unroll
      for (int n = 0; n < PLANES * RUN; ++n) add_row(planes[n / RUN] + offset, weight, n / RUN, n % RUN);
    }
  }

  INLINE void add_row(const T* row, Weight weight, int plane, int r) {
#pragma unroll
    for (int t = 0; t < TAPS; ++t) {
      const auto values = exists[r][t] ? fetch<VEC>(row + offsets[r][t]) : Vector<T, VEC>{};
#pragma unroll
      for (int c = 0; c < VEC; ++c) {
        auto& sum = sums[plane][r * VEC + c];
        sum += weight * weights[r][t] * values.get(c);
        if (t == TAPS - 1) sum.carry();
      }
    }
  }
};

KERNEL(THREADS) resample(const T* __restrict__ x, const Operands epilogue, const Params p) {
  pdl_wait();
  if constexpr (BURST > 0) prefetch(x, p);
  if (thread_index() >= p.threads) return;
  Gatherer own = {p, coordinates_of_thread(p)};
  auto& at = own.at;
  at[2 + LAST] *= RUN;
#pragma unroll
  for (int n = 0; n < PLANES; ++n) own.planes[n] = x + plane_offset(p, at, n);
#pragma unroll
  for (int d = 0; d < LAST; ++d) own.rows[d] = p.axes[d].taps(at[2 + d]);

  const Axis& axis = p.axes[LAST];
  Window columns[RUN];
  Index longest = 0;
#pragma unroll
  for (int r = 0; r < RUN; ++r) columns[r] = axis.taps(at[2 + LAST] + r), longest = max(longest, columns[r].count);

  for (Index first = 0; first < longest; first += TAPS) {
#pragma unroll
    for (int n = 0; n < RUN * TAPS; ++n) {
      const int r = n / TAPS, t = n % TAPS;
      own.exists[r][t] = first + t < columns[r].count;
      own.offsets[r][t] = (columns[r].first + first + t) * p.strides[2 + LAST];
      own.weights[r][t] = own.exists[r][t] ? axis.weight(columns[r], first + t, at[2 + LAST] + r) : 0;
    }
    own.add_rows(0, 1);
  }

#pragma unroll
  for (int plane = 0; plane < PLANES; ++plane, ++at[1]) {
    Pack<Acc, WIDTH> results;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) results[i] = own.sums[plane][i].total();
    if (at[1] < p.planes) apply_epilogue(epilogue, at, results);
  }
}
