// Pooling of any kind, on any strides. A team of threads computes one window of VEC channels. Its members take turns
// at the window's taps, in row-major order.
//
// TEAM: a power of two. BATCH: the taps that a member has in flight.
// RUN: the neighbours along a row that make one tap. They are aligned in memory. MASKED: windows may not be.
// EXTENT[RANK]: the most taps that a window has along each dimension, if that is a constant; else 0.
// EVICT_FIRST: the input is not worth keeping in the caches.
#include "pool.cuh"

constexpr int TEAMS = THREADS / TEAM, LAST = RANK - 1;
constexpr int APART = CHANNELS_LAST ? TEAMS : 1;  // A team's members, so that neighbouring threads read side by side.
constexpr int LOADS = CHANNELS_LAST ? 1 : VEC, WIDTH = RUN * VEC / LOADS;  // Those of a tap, and the elements of each.

struct Params {
  Index teams, divisor;  // The divisor is 0 unless the caller overrides it.
  Index taps;            // The product of the extents.
  Divisor extents[RANK], sizes[2 + RANK];
  Geometry geometry;
  Index x_strides[2 + RANK], y_strides[2 + RANK];
};

struct Results {
  void* data[1 + HAS_ARGMAX];  // The values and their argmax, which share their strides.
};

__device__ constexpr int constant_taps(int d = 0) { return d < RANK ? EXTENT[d] * constant_taps(d + 1) : 1; }

struct Tap {
  Vector<T, WIDTH> loaded[LOADS];
  bool inside;
  Index skew;   // From the start of the window's row to the run's.
  Index index;  // The argmax that stands for the run's first element.

  INLINE void fetch_nth(Index n, const T* x, Index offset, const Span* spans, const Params& p) {
    Index along[RANK] = {n};
#pragma unroll
    for (int d = LAST; d > 0; --d) {
      const Index outer = EXTENT[d] ? Unsigned<sizeof(Index)>(along[0]) / EXTENT[d] : p.extents[d].divide(along[0]);
      along[d] = along[0] - outer * (EXTENT[d] ? EXTENT[d] : p.extents[d].value), along[0] = outer;
    }
    inside = true, index = 0;
#pragma unroll
    for (int d = 0; d < RANK; ++d) {
      const Index tap = d == LAST ? along[d] * RUN - (MASKED ? spans[d].start & (RUN - 1) : 0) : along[d];
      const Index at = spans[d].start + tap * DILATION[d];
      inside &= tap < spans[d].taps && (!SIZE[d] || within(at, p.geometry.image[d].value));
      offset += at * p.x_strides[2 + d];
      skew = tap, index = next_index(index, d, tap, at, p.geometry.image);
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      loaded[i] = {};
      if (inside) loaded[i] = fetch<WIDTH, EVICT_FIRST>(x + (offset + i * p.x_strides[1]));
    }
  }

  INLINE Acc get(int channel, int r) const { return CHANNELS_LAST ? loaded[0].get(channel) : loaded[channel].get(r); }
  INLINE bool holds(int r, const Span& row) const { return inside && (!MASKED || within(skew + r, row.taps)); }
};

// Of equal values the first wins, and of NaNs the last.
INLINE bool beats(Acc value, Index index, Acc other, Index other_index) {
  if (index == NO_ARGMAX || other_index == NO_ARGMAX) return index != NO_ARGMAX;
  if (value != value) return other == other || index > other_index;
  return value > other || (value == other && index < other_index);
}

// What a member has pooled.
struct Partial {
  Pack<Acc, VEC> values;
  Pack<Index, HAS_ARGMAX ? VEC : 1> best;

  INLINE void merge(int i, Acc value, Index index) {
    if (!HAS_ARGMAX) values[i] = MAX ? fn::maximum(values[i], value) : values[i] + value;
    else if (beats(value, index, values[i], best[i])) values[i] = value, best[i] = index;
  }

  // Leaves the first member with the whole team's: by shuffles within a warp, and then through shared memory.
  INLINE void merge_team(int member) {
#pragma unroll
    for (int bit = APART; bit < APART * TEAM && bit < 32; bit *= 2) {
#pragma unroll
      for (int i = 0; i < VEC; ++i) {
        merge(i, __shfl_xor_sync(~0u, values[i], bit), HAS_ARGMAX ? __shfl_xor_sync(~0u, best[i], bit) : 0);
      }
    }
    if constexpr (constexpr int STEP = APART < 32 ? 32 : APART; STEP < APART * TEAM) {
      __shared__ Partial shown[THREADS];
      shown[threadIdx.x] = *this;
      __syncthreads();
      if (member) return;
#pragma unroll
      for (int distance = STEP; distance < APART * TEAM; distance += STEP) {
        const Partial& other = shown[threadIdx.x + distance];
#pragma unroll
        for (int i = 0; i < VEC; ++i) merge(i, other.values[i], other.best[i * HAS_ARGMAX]);
      }
    }
  }
};

// Without a budget of registers, ptxas saves them by waiting for each load before it issues the next.
KERNEL(THREADS, 2) pool(const T* __restrict__ x, const Results results, const Params p) {
  pdl_wait();
  const int member = threadIdx.x / APART % TEAM;
  const Index team = Index(blockIdx.x) * TEAMS + Index(CHANNELS_LAST ? threadIdx.x % TEAMS : threadIdx.x / TEAM);
  const auto at = locate(min(team, p.teams - 1), p.sizes);
  const Index plane = at[0] * p.x_strides[0] + at[1] * p.x_strides[1];
  Span spans[RANK];
#pragma unroll
  for (int d = 0; d < RANK; ++d) spans[d] = window(p.geometry, d, at[2 + d]);

  Sums sums = {};
  Partial own = {splat<VEC>(-infinity<Acc>()), splat<HAS_ARGMAX ? VEC : 1>(Index(NO_ARGMAX))};
#pragma unroll 1
  for (Index first = 0; first < (constant_taps() ? constant_taps() : p.taps); first += BATCH * TEAM) {
    Tap taps[BATCH];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) taps[b].fetch_nth(first + b * TEAM + member, x, plane, spans, p);
#pragma unroll
    for (int n = 0; n < BATCH * RUN; ++n) {
      const Tap& tap = taps[n / RUN];
      const bool holds = tap.holds(n % RUN, spans[LAST]);
#pragma unroll
      for (int i = 0; i < VEC; ++i) {
        const Acc value = tap.get(i, n % RUN);
        if constexpr (HAS_ARGMAX) {
          const bool wins = holds && (value > own.values[i] || value != value || own.best[i] == NO_ARGMAX);
          own.best[i] = wins ? tap.index + n % RUN : own.best[i];
          own.values[i] = wins ? value : own.values[i];
        } else if constexpr (MAX) {
          own.values[i] = holds ? fn::maximum(own.values[i], value) : own.values[i];
        } else if (!MASKED || holds) {  // A tap outside the window is zeros.
          sums.each[i] += value;
        }
      }
    }
    sums.carry();
  }

  if constexpr (!MAX) own.values = sums.times(1 / Acc(p.divisor ? p.divisor : window_size(spans, p.geometry.image)));
  own.merge_team(member);
  if (member || team >= p.teams) return;
  const Index offset = dot(at, p.y_strides);
  store_channels(static_cast<T*>(results.data[0]) + offset, p.y_strides, own.values);
  if constexpr (HAS_ARGMAX) {
    Pack<Argmax, VEC> argmax;
#pragma unroll
    for (int i = 0; i < VEC; ++i) argmax[i] = own.best[i];
    store_channels(static_cast<Argmax*>(results.data[HAS_ARGMAX]) + offset, p.y_strides, argmax);
  }
}
