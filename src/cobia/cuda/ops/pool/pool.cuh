// The geometry of pooling.
//
// RANK: spatial dimensions. For each: SIZE, STRIDE, PADDING and DILATION; a SIZE of 0 means adaptive.
// T, Argmax: the dtypes. MAX, HAS_ARGMAX, COUNT_PADDING: the kind of pooling.
// CHANNELS_LAST: the order in which threads take elements. VEC: how many channels each takes, which share the
//   work of finding windows.
// LONG: whether a thread may have many terms to add.
#pragma once
#include "compensated.cuh"
#include "scalar.cuh"

using Acc = Wide<T>;

// A thread's sums, one for each of its channels.
struct Sums {
  CompensatedSum<Acc, LONG> each[VEC];

  INLINE void add(int i, Acc term) { each[i] += term, each[i].carry(); }
  INLINE void carry() {
#pragma unroll
    for (int i = 0; i < VEC; ++i) each[i].carry();
  }
  INLINE Pack<Acc, VEC> times(Acc scale) const {
    Pack<Acc, VEC> totals;
#pragma unroll
    for (int i = 0; i < VEC; ++i) totals[i] = each[i].total() * scale;
    return totals;
  }
};

// Tap t of a window is at start + t * DILATION, which may be outside the image.
struct Span {
  Index start, taps;
};

struct Geometry {
  Divisor image[RANK], outputs[RANK];
  Index largest;  // Of the products of a coordinate and a size, so that `Index` is wide enough for them.
};

INLINE Span window(const Geometry& g, int d, Index output) {
  if (SIZE[d]) return {output * STRIDE[d] - PADDING[d], SIZE[d]};
  const Index inputs = g.image[d].value, start = g.outputs[d].divide(output * inputs);
  return {start, g.outputs[d].divide((output + 1) * inputs - 1) + 1 - start};
}

// The coordinates (n, c, spatial...) of a thread's first element, from the sizes in memory order.
INLINE Pack<Index, 2 + RANK> locate(Index thread, const Divisor (&sizes)[2 + RANK]) {
  const auto place = unravel(thread, sizes);
  Pack<Index, 2 + RANK> at{{place[0], place[CHANNELS_LAST ? 1 + RANK : 1] * VEC}};
#pragma unroll
  for (int d = 0; d < RANK; ++d) at[2 + d] = place[2 - CHANNELS_LAST + d];
  return at;
}

// A thread's channels of a pixel are a run, in an array with these strides.
constexpr Access CHANNELS = CHANNELS_LAST ? VECTOR : STRIDED;

template <class E>
INLINE Pack<Wide<E>, VEC> load_channels(const E* first, const Index* strides) {
  Pack<Wide<E>, VEC> run;
  read_run<CHANNELS, VEC>(first, strides[1], run.values);
  return run;
}

template <class E>
INLINE void store_channels(E* first, const Index* strides, const Pack<Wide<E>, VEC>& run) {
  write_run<CHANNELS, VEC>(first, strides[1], run.values);
}

// A max pool's argmax: as uint8 the tap in the window, as int64 the position in the image.
constexpr int NO_ARGMAX = is_same<Argmax, uint8> ? 255 : -1;
INLINE Index next_index(Index outer, int d, Index tap, Index at, const Divisor* image) {
  return is_same<Argmax, uint8> ? outer * SIZE[d] + tap : outer * image[d].value + at;
}

// What an average divides by.
INLINE Index window_size(const Span* spans, const Divisor* image) {
  Index count = 1;
#pragma unroll
  for (int d = 0; d < RANK; ++d) {
    const Index margin = COUNT_PADDING ? PADDING[d] : 0;
    count *= min(spans[d].start + spans[d].taps, image[d].value + margin) - max(spans[d].start, -margin);
  }
  return count;
}
