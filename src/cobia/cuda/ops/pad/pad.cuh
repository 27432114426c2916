// Which input a padded array's element is, along one axis, and which elements an input is.
//
// MODE: one of `Mode`. RANK: the axes, in the order of the result in memory. PADDED[RANK]: whether each has borders.
// VEC: elements in a run of the result, which one access stores. UNIT_STRIDE: the source has it along a row.
#pragma once
#include "common.cuh"

enum Mode { CONSTANT, REFLECT, REPLICATE, CIRCULAR };  // As `MODES` in ops/pad.py.
constexpr int LAST = RANK - 1;

// The outputs that read an input: its own, unless that is cropped, and evenly spaced others in the borders.
struct Readers {
  bool has_own;
  Index own, others, first, step;

  INLINE Index other(Index n) const { return first + n * step; }
};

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

  INLINE Readers readers(Index input) const {
    const Index own = input + before, last = inputs - 1;
    if constexpr (MODE == REPLICATE) {
      const Index begin = input ? max(own, Index(0)) : 0, end = input == last ? outputs : min(own + 1, outputs);
      return {begin < end, begin, max(end - begin - 1, Index(0)), begin + 1, 1};
    } else {
      const Index left = MODE == CIRCULAR ? own - inputs : before - input;
      const Index right = MODE == CIRCULAR ? own + inputs : before + 2 * last - input;
      const bool has_left = within(left, outputs) && (MODE == CIRCULAR || input > 0);
      const bool has_right = within(right, outputs) && (MODE == CIRCULAR || input < last);
      return {within(own, outputs), own, has_left + has_right, has_left ? left : right, right - left};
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
