// Which input a padded array's element is, along one axis, and which elements an input is.
//
// MODE: one of `Mode`. RANK: the axes, in the order of the result in memory. PADDED[RANK]: whether each has borders.
// DENSE: the result is dense and aligned. A thread stores a run of VEC elements of it, wherever its rows end.
// ALIGNED: a run never leaves its row or crosses a border, and one access loads it. UNIT_STRIDE: along a row.
#pragma once
#include "common.cuh"

enum Mode { CONSTANT, REFLECT, REPLICATE, CIRCULAR };  // As `MODES` in ops/pad.py.
constexpr int LAST = RANK - 1;

struct Axis {
  Index inputs, outputs, before;

  // With CONSTANT, it may be out of range.
  template <int D>
  INLINE Index source(Index output) const {
    const Index i = output - before, last = inputs - 1;
    if constexpr (!PADDED[D]) return output;
    else if constexpr (MODE == REFLECT) return min(max(i, -i), 2 * last - i);
    else if constexpr (MODE == REPLICATE) return min(max(i, Index(0)), last);
    else if constexpr (MODE == CIRCULAR) return i < 0 ? i + inputs : i > last ? i - inputs : i;
    else return i;
  }

  template <int D, class Visit>
  INLINE void for_each_reader(Index input, Visit visit) const {
    const Index own = input + before, last = inputs - 1;
    if constexpr (!PADDED[D]) {
      visit(input);
    } else if constexpr (MODE == REPLICATE) {
      const Index end = input == last ? outputs : min(own + 1, outputs);
#pragma unroll 1
      for (Index output = input ? max(own, Index(0)) : 0; output < end; ++output) visit(output);
    } else {
      const Index left = MODE == CIRCULAR ? own - inputs : input > 0 ? before - input : -1;
      const Index right = MODE == CIRCULAR ? own + inputs : input < last ? before + 2 * last - input : -1;
      const bool has_left = within(left, outputs), has_right = within(right, outputs);
      if (within(own, outputs)) visit(own);
      if (has_left || has_right) visit(has_left ? left : right);  // The lanes at both borders go together.
      if (has_left && has_right) visit(right);
    }
  }
};

struct Params {
  Index count;
  Divisor sizes[RANK];  // The result's.
  Axis axes[RANK];
  Index x_strides[RANK], y_strides[RANK];
};

INLINE Index row_stride(const Params& p) { return UNIT_STRIDE ? 1 : p.x_strides[LAST]; }

INLINE void store_run(T* y, const Params& p, Index first, const Pack<Wide<T>, VEC>& values) {
  if (first + VEC <= p.count) return store(y + (DENSE ? first : dot(unravel(first, p.sizes), p.y_strides)), values);
#pragma unroll
  for (int i = 0; i < VEC; ++i) {
    if (first + i < p.count) y[first + i] = narrow<T>(values[i]);
  }
}
