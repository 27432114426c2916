// The gradient of any pooling, on any strides. A thread gathers, for VEC channels of one input element, from
// the windows that cover it: in a fixed order, unlike atomics.
#include "pool.cuh"

struct Params {
  void* data[2 + HAS_ARGMAX];  // The result's cotangent, the argmax, the input's cotangent.
  Index threads, divisor;  // The divisor is 0 unless the caller overrides it.
  Divisor sizes[2 + RANK];
  Geometry geometry;
  Index windows[RANK];  // Which may be none, unlike a divisor.
  Index x_strides[2 + RANK], y_strides[2 + RANK], argmax_strides[2 + RANK];
};

using At = Pack<Index, 2 + RANK>;

// The first window along d that may cover an input, and the one after the last.
INLINE Pack<Index, 2> covering(int d, Index input, const Divisor& inputs, Index outputs) {
  if (!SIZE[d]) return {{inputs.divide(input * outputs), inputs.divide((input + 1) * outputs + inputs.value - 1)}};
  const Index stride = SIZE[d] ? STRIDE[d] : 1, reach = input + PADDING[d];
  const Index early = max(reach - (SIZE[d] - 1) * DILATION[d], Index(0));
  return {{(early + stride - 1) / stride, min(reach / stride + 1, outputs)}};
}

template <int D = 0>
INLINE void gather(const Params& p, const At& input, At output, Span* spans, Sums& sums, Index index = 0) {
  if constexpr (D == RANK) {
    const auto values = load_channels(static_cast<const T*>(p.data[0]) + dot(output, p.y_strides), p.y_strides);
    if constexpr (MAX) {
      const Argmax* first = static_cast<const Argmax*>(p.data[1]) + dot(output, p.argmax_strides);
      const auto argmax = load_channels(first, p.argmax_strides);
#pragma unroll
      for (int i = 0; i < VEC; ++i) sums.add(i, argmax[i] == index ? values[i] : 0);
    } else {
      const Acc scale = 1 / Acc(p.divisor ? p.divisor : window_size(spans, p.geometry.image));
#pragma unroll
      for (int i = 0; i < VEC; ++i) sums.add(i, values[i] * scale);
    }
  } else {
    const Index at = input[2 + D];
    const auto range = covering(D, at, p.geometry.image[D], p.windows[D]);
#pragma unroll 1
    for (output[2 + D] = range[0]; output[2 + D] < range[1]; ++output[2 + D]) {
      spans[D] = window(p.geometry, D, output[2 + D]);
      const Index reach = at - spans[D].start, tap = reach / DILATION[D];
      if (reach % DILATION[D] || !within(tap, spans[D].taps)) continue;
      gather<D + 1>(p, input, output, spans, sums, next_index(index, D, tap, at, p.geometry.image));
    }
  }
}

KERNEL(THREADS) pool_backward(const Params p) {
  pdl_wait();
  if (thread_index() >= p.threads) return;
  const At at = locate(thread_index(), p.sizes);
  Span spans[RANK];
  Sums sums = {};
  gather(p, at, at, spans, sums);
  store_channels(static_cast<T*>(p.data[1 + HAS_ARGMAX]) + dot(at, p.x_strides), p.x_strides, sums.times(1));
}
