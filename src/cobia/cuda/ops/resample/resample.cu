// Interpolation and its gradient, both as gathers, so that neither needs atomics.
//
// A result's coordinates are (group, plane, spatial...), and then the channel if channels are innermost. A thread has
// RUN neighbours along the last spatial dimension or VEC channels, in PLANES planes, which share its weights.
// RANK: the spatial dimensions. TAPS: along the last of them, how many it takes at a time.
// LONG: a result may have so many terms that their sum must be compensated. BURST: 0, unless the blocks go through a
// contiguous source in order.
#include "program.cuh"
#include "resample.cuh"

using Acc = Wide<T>;
constexpr int WIDTH = RUN * VEC, LAST = RANK - 1;

struct Params {
  Axis axes[RANK];
  Index threads, planes;
  Divisor sizes[COORD_RANK];
  Index strides[COORD_RANK];  // The source's.
  Index elements;             // The source's.
  Divisor blocks_per_burst;
};

// Reads that are strewn among more writes cost DRAM some of its bandwidth. So now and then a block has L2 fetch
// BURST elements at once, some way ahead of the blocks that need them.
INLINE void prefetch(const T* x, const Params& p) {
  constexpr int AHEAD = 4, STEP = 64 / sizeof(T);
  Index burst = blockIdx.x;
  if (p.blocks_per_burst.divmod(burst)) return;
  const Index start = (burst + AHEAD) * BURST, end = min(start + BURST, p.elements);
  for (Index i = start + Index(threadIdx.x) * STEP; i < end; i += THREADS * STEP) prefetch_l2(x + i);
}

struct Gatherer {
  const Params& p;
  Pack<Index, COORD_RANK> at;
  Index plane_offsets[PLANES];
  Window rows[RANK];
  Index offsets[RUN][TAPS];  // The present taps along the last dimension.
  Weight weights[RUN][TAPS];
  bool exists[RUN][TAPS];
  CompensatedSum<Acc, LONG> sums[PLANES][WIDTH];

  // Adds the present taps of each row that the dimensions from D on lead to.
  template <int D = 0>
  INLINE void add_rows(const T* source, Weight weight) {
    if constexpr (D < LAST) {
      const Axis& axis = p.axes[D];
      constexpr int UNROLL = FIXED_TAPS ? FILTER : 2;
#pragma unroll UNROLL
      for (Index tap = 0; tap < (FIXED_TAPS ? FILTER : rows[D].count); ++tap) {
        const T* row = source + axis.source(rows[D], tap) * p.strides[2 + D];
        add_rows<D + 1>(row, weight * axis.weight(rows[D], tap, at[2 + D]));
      }
    } else {
#pragma unroll
      for (int n = 0; n < PLANES * RUN; ++n) add_row(source + plane_offsets[n / RUN], weight, n / RUN, n % RUN);
    }
  }

  INLINE void add_row(const T* row, Weight weight, int plane, int r) {
#pragma unroll
    for (int t = 0; t < TAPS; ++t) {
      const auto values = FIXED_TAPS || exists[r][t] ? fetch<VEC>(row + offsets[r][t]) : Vector<T, VEC>{};
#pragma unroll
      for (int c = 0; c < VEC; ++c) {
        auto& sum = sums[plane][r * VEC + c];
        if constexpr (FIXED_TAPS && FILTER == NEAREST) sum.low = values.get(c);
        else sum += weight * weights[r][t] * values.get(c);
        if (t == TAPS - 1) sum.carry();
      }
    }
  }
};

KERNEL(THREADS) resample(const T* __restrict__ x, const Operands epilogue, const Params p) {
  pdl_wait();
  if constexpr (BURST > 0) prefetch(x, p);
  if (thread_index() >= p.threads) return;
  Gatherer own = {p, unravel(thread_index(), p.sizes)};
  auto& at = own.at;
  at[1] *= PLANES, at[COORD_RANK - 1] *= WIDTH;
  x += at[0] * p.strides[0] + (COORD_RANK > 2 + RANK ? at[COORD_RANK - 1] * p.strides[COORD_RANK - 1] : 0);
#pragma unroll
  for (int n = 0; n < PLANES; ++n) own.plane_offsets[n] = min(at[1] + n, p.planes - 1) * p.strides[1];
#pragma unroll
  for (int d = 0; d < LAST; ++d) own.rows[d] = p.axes[d].taps(at[2 + d]);

  const Axis& axis = p.axes[LAST];
  Window columns[RUN];
  Index longest = 0;
#pragma unroll
  for (int r = 0; r < RUN; ++r) columns[r] = axis.taps(at[2 + LAST] + r), longest = max(longest, columns[r].count);

  for (Index first = 0; first < (FIXED_TAPS ? TAPS : longest); first += TAPS) {
#pragma unroll
    for (int n = 0; n < RUN * TAPS; ++n) {
      const int r = n / TAPS, t = n % TAPS;
      own.exists[r][t] = FIXED_TAPS || first + t < columns[r].count;
      own.offsets[r][t] = axis.source(columns[r], first + t) * p.strides[2 + LAST];
      own.weights[r][t] = own.exists[r][t] ? axis.weight(columns[r], first + t, at[2 + LAST] + r) : 0;
    }
    own.add_rows(x, 1);
  }

#pragma unroll
  for (int plane = 0; plane < PLANES; ++plane, ++at[1]) {
    Pack<Acc, WIDTH> results;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) results[i] = own.sums[plane][i].total();
    if (at[1] < p.planes) apply_epilogue(epilogue, at, results);
  }
}
