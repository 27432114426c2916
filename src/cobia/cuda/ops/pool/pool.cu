// Pooling of any kind, on any strides. A team of threads computes one window of VEC channels.
//
// SPLIT: the team's members along each dimension, who take turns at the taps. Each is a power of two.
#include "pool.cuh"

__device__ constexpr int members_from(int d) { return d < RANK ? SPLIT[d] * members_from(d + 1) : 1; }
constexpr int TEAM = members_from(0), TEAMS = THREADS / TEAM;
constexpr int APART = CHANNELS_LAST ? TEAMS : 1;  // A team's members, so that neighbouring threads read side by side.

struct Params {
  Index teams, divisor;  // The divisor is 0 unless the caller overrides it.
  Divisor sizes[2 + RANK];
  Geometry geometry;
  Index x_strides[2 + RANK], y_strides[2 + RANK];
};

struct Results {
  void* data[1 + HAS_ARGMAX];  // The values and their argmax, which share their strides.
};

// Calls visit(inside, offset, index) for each of a member's taps, in row-major order. A tap outside the image is
// moved to its edge, so that a caller can load unconditionally, and keep all its loads in flight.
template <int D = 0, class Visit>
INLINE void for_each_tap(int member, const Span* spans, const Divisor* image, const Index* strides, Visit visit,
                         bool inside = true, Index offset = 0, Index index = 0) {
  if constexpr (D == RANK) {
    visit(inside, offset, index);
  } else {
    // The remainder of an unrolled loop would wait for each load. Instead, a batch may overshoot the window.
    constexpr int BATCH = CHANNELS_LAST && !SIZE[D] && D == RANK - 1 ? 4 : 1;
    constexpr int UNROLL = SIZE[D] && SIZE[D] <= 4 ? SIZE[D] : D == RANK - 1 || SPLIT[RANK - 1] > 1 ? 4 / BATCH : 1;
    const Index own = member / members_from(D + 1) % SPLIT[D];
#pragma unroll UNROLL
    for (Index first = own; first < spans[D].taps; first += BATCH * SPLIT[D]) {
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const Index tap = first + i * SPLIT[D], wanted = spans[D].start + tap * DILATION[D];
        const Index at = max(Index(0), min(wanted, image[D].value - 1));
        for_each_tap<D + 1>(member, spans, image, strides, visit, inside && at == wanted && tap < spans[D].taps,
                            offset + at * strides[D], next_index(index, D, tap, at, image));
      }
    }
  }
}

// What the thread has whose number differs from this one's in a given bit.
template <class V>
INLINE Pack<V, VEC> exchange(Pack<V, VEC> values, int bit) {
  if (bit < 32) {
#pragma unroll
    for (int i = 0; i < VEC; ++i) values[i] = __shfl_xor_sync(~0u, values[i], bit);
    return values;
  }
  __shared__ Pack<V, VEC> shown[THREADS];
  __syncthreads();
  shown[threadIdx.x] = values;
  __syncthreads();
  return shown[threadIdx.x ^ bit];
}

// Of equal values the first wins, and of NaNs the last.
INLINE bool beats(Acc value, Index index, Acc other, Index other_index) {
  if (index == NO_ARGMAX || other_index == NO_ARGMAX) return index != NO_ARGMAX;
  if (value != value) return other == other || index > other_index;
  return value > other || (value == other && index < other_index);
}

// Leaves each member with the whole team's result.
INLINE void merge(Pack<Acc, VEC>& pooled, Pack<Index, VEC>& best) {
#pragma unroll
  for (int bit = APART; bit < APART * TEAM; bit *= 2) {
    const auto values = exchange(pooled, bit);
    const auto indices = HAS_ARGMAX ? exchange(best, bit) : best;
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      if (!HAS_ARGMAX) pooled[i] = MAX ? fn::maximum(pooled[i], values[i]) : pooled[i] + values[i];
      else if (beats(values[i], indices[i], pooled[i], best[i])) pooled[i] = values[i], best[i] = indices[i];
    }
  }
}

KERNEL(THREADS) pool(const T* __restrict__ x, const Results results, const Params p) {
  pdl_wait();
  const int member = threadIdx.x / APART % TEAM;
  const Index team = Index(blockIdx.x) * TEAMS + Index(CHANNELS_LAST ? threadIdx.x % TEAMS : threadIdx.x / TEAM);
  const auto at = locate(min(team, p.teams - 1), p.sizes);
  x += at[0] * p.x_strides[0] + at[1] * p.x_strides[1];
  Span spans[RANK];
#pragma unroll
  for (int d = 0; d < RANK; ++d) spans[d] = window(p.geometry, d, at[2 + d]);

  Sums sums = {};
  auto pooled = splat<VEC>(-infinity<Acc>());
  auto best = splat<VEC>(Index(NO_ARGMAX));
  for_each_tap(member, spans, p.geometry.image, p.x_strides + 2, [&](bool inside, Index offset, Index index) {
    const auto values = load_channels(x + offset, p.x_strides);
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      if constexpr (HAS_ARGMAX) {
        const bool wins = inside && (values[i] > pooled[i] || values[i] != values[i] || best[i] == NO_ARGMAX);
        best[i] = wins ? index : best[i];
        pooled[i] = wins ? values[i] : pooled[i];
      } else if constexpr (MAX) {
        const Acc next = fn::maximum(pooled[i], values[i]);
        pooled[i] = inside ? next : pooled[i];
      } else {
        sums.add(i, inside ? values[i] : 0);
      }
    }
  });

  if constexpr (!MAX) pooled = sums.times(1 / Acc(p.divisor ? p.divisor : window_size(spans, p.geometry.image)));
  merge(pooled, best);
  if (member || team >= p.teams) return;
  const Index offset = dot(at, p.y_strides);
  store_channels(static_cast<T*>(results.data[0]) + offset, p.y_strides, pooled);
  if constexpr (HAS_ARGMAX) {
    Pack<Argmax, VEC> argmax;
#pragma unroll
    for (int i = 0; i < VEC; ++i) argmax[i] = best[i];
    store_channels(static_cast<Argmax*>(results.data[HAS_ARGMAX]) + offset, p.y_strides, argmax);
  }
}
