// The taps of a resampling filter along one axis, in either direction.
//
// T: the dtype. FILTER: the number of its taps. ANTIALIAS: it may widen, and is normalised within the image.
// BACKWARD: the gradient, in which the destination is an input and the sources are outputs.
#pragma once
#include "compensated.cuh"

using Weight = decltype(Wide<T>() * 1.0f);
constexpr int NEAREST = 1, LINEAR = 2, CUBIC = 4;

// A triangle, or Keys' cubic.
__device__ constexpr Weight filter(Weight distance) {
  if constexpr (FILTER == CUBIC) {
    constexpr Weight A = ANTIALIAS ? -0.5 : -0.75;
    const Weight beyond = distance < 2 ? 2 - distance : 0;
    const Weight near = ((A + 2) * distance - (A + 3)) * distance * distance + 1;
    return distance < 1 ? near : A * (distance - 1) * beyond * beyond;
  } else {
    return distance < 1 ? 1 - distance : 0;
  }
}

// Consecutive inputs or outputs. As an output's window, they may reach beyond the image.
struct Window {
  Index first, count;
  Weight start, step, norm;  // The first's distance from the output, and the factors of distances and of weights.

  INLINE Weight weight(Index tap) const {
    if constexpr (FILTER == NEAREST) return 1;
    else if constexpr (ANTIALIAS) return filter(fabs(start + tap) * step) * norm;
    else return filter(fabs(start + tap));
  }
};

// Output o lies at o * scale + shift among the inputs. In float32 the fraction of that would lose a digit for each that
// the integer gains, so it is found in float64. NEAREST alone must round as PyTorch does.
struct Axis {
  double scale, shift, support, inverse_scale;
  float nearest_scale, nearest_inverse, centre;
  Index inputs, outputs;

  INLINE Index clamped(Index input) const { return min(max(input, Index(0)), inputs - 1); }
  INLINE Index nearest(Index output) const { return min(Index((output + centre) * nearest_scale), inputs - 1); }

  INLINE Window window(Index output) const {
    const double position = fma(double(output), scale, shift);
    if constexpr (FILTER == NEAREST) {
      return {nearest(output), 1};
    } else if constexpr (!ANTIALIAS) {
      const double below = floor(position);
      return {Index(below) + (1 - FILTER / 2), FILTER, Weight(below - position) + (1 - FILTER / 2)};
    } else {
      const Index first = clamped(Index(floor(position + 1 - support))), last = clamped(Index(position + support));
      Window found = {first, last - first + 1, Weight(first - position), Weight(FILTER / 2) / Weight(support), 1};
      CompensatedSum<Weight> total = {};
      for (Index tap = 0; tap < found.count; ++tap) total += found.weight(tap), total.carry();
      found.norm = 1 / total.total();
      return found;
    }
  }

  // The first output whose nearest input is this one or a later one.
  INLINE Index first_nearest(Index input) const {
    Index output = min(Index(input * nearest_inverse), outputs);
    while (output > 0 && nearest(output - 1) >= input) --output;
    while (output < outputs && nearest(output) < input) ++output;
    return output;
  }

  INLINE Index first_from(double position) const {
    return Index(min(max(ceil((position - shift) * inverse_scale), 0.0), double(outputs)));
  }

  // The outputs whose windows hold an input. A filter is 0 at its ends, so rounding there does no harm.
  INLINE Window readers(Index input) const {
    const Index first = FILTER == NEAREST ? first_nearest(input) : input ? first_from(input - support) : 0;
    if (input == inputs - 1) return {first, outputs - first};
    return {first, (FILTER == NEAREST ? first_nearest(input + 1) : first_from(input + support)) - first};
  }

  // What the two directions share: a destination's taps, and each one's weight.
  INLINE Window taps(Index destination) const { return BACKWARD ? readers(destination) : window(destination); }

  INLINE Weight weight(const Window& taps, Index tap, Index destination) const {
    if constexpr (!BACKWARD || FILTER == NEAREST) return taps.weight(tap);
    const Window reader = window(taps.first + tap);
    if constexpr (ANTIALIAS) return reader.weight(destination - reader.first);
    Weight total = 0;  // At an edge, several taps read one input.
#pragma unroll
    for (int t = 0; t < FILTER; ++t) total += clamped(reader.first + t) == destination ? reader.weight(t) : 0;
    return total;
  }
};
