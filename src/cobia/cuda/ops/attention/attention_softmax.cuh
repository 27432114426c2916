// Exponentials of a warp's scores, in as few instructions as is safe. They take about as long as the GEMMs.
#pragma once
#include "attention_fragments.cuh"

// Never fused with what follows, so that the gradient finds the very scores whose log-sum-exp was taken.
template <int N>
INLINE void scale_scores(float (&scores)[N][4], float scale) {
  each_element<N>([&](int j, int i, int, int) { scores[j][i] = __fmul_rn(scores[j][i], scale); });
}

// What is subtracted from a row's scores. In 16 bits one FMA scales a score and subtracts `rest`. That would leave a
// huge score a huge remainder, so a huge shift is the `base`, which is subtracted first, and only if it is not 0.
struct Shift {
  float base, rest;

  // For exp(scale * (score - high) - low).
  INLINE static Shift of(float high, float scale, float low = 0) {
    if (!is_16_bit<T>) return {high, low};
    const bool is_huge = !(fabsf(high * scale) < 256);
    return {is_huge ? high : 0, ((is_huge ? 0 : high * scale) + low) * LOG2_E};
  }

  // Of a score from which the base has been subtracted.
  INLINE float exponential(float score, float scale) const {
    return is_16_bit<T> ? exp2_approx(fmaf(score, scale * LOG2_E, -rest)) : exp(score * scale - rest);
  }
};
