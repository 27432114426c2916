// Online softmax, as FlashAttention uses it: a running max and sum, and partial outputs that merge by rescaling.
#pragma once
#include "common.cuh"

using Real = Wide<T>;
constexpr float LOG2_E = 1.44269504f;

// exp(scale * (x - row_max)). Rounding the probabilities to 16 bits hides the error of the approximation.
INLINE Real exp_shifted(Real x, Real row_max, Real scale = 1) {
  if constexpr (is_16_bit<T>) return exp2_approx(float(x - row_max) * float(scale * LOG2_E));
  else return exp((x - row_max) * scale);
}

// What to subtract from the scores. While they are all -inf, subtracting their max would give NaN.
INLINE Real safe_max(Real row_max) { return row_max == -infinity<Real>() ? 0 : row_max; }

// FlashAttention's m and l: the greatest score so far, and the sum of exp(score - row_max).
struct alignas(2 * sizeof(Real)) SoftmaxState {
  Real row_max, row_sum;

  INLINE static SoftmaxState empty() { return {-infinity<Real>(), 0}; }

  // Returns the factor by which the output accumulators must be rescaled.
  INLINE Real update_max(Real score, Real scale = 1) {
    const Real old_max = row_max;
    row_max = max(row_max, score);
    const Real factor = exp_shifted(old_max, safe_max(row_max), scale);
    row_sum *= factor;
    return factor;
  }

  // Writes the log-sum-exp, as one number or as two whose sum it is. A row that saw no key gets 0.
  template <int COUNT>
  INLINE void save(Real* statistics) const {
    const Real log_sum = row_sum == 0 ? 0 : log(row_sum);
    if (COUNT > 0) statistics[0] = safe_max(row_max) + (COUNT == 1 ? log_sum : 0);
    if (COUNT > 1) statistics[1] = log_sum;
  }
};

// N columns of a row's unnormalised output, over some of the keys.
template <int N>
struct Partial {
  SoftmaxState state = SoftmaxState::empty();
  Pack<Real, N> sums = {};

  // An empty partial's sums need not have been written.
  INLINE void add(SoftmaxState other, const Pack<Real, N>& more) {
    const Real own_scale = state.update_max(other.row_max);
    const Real other_scale = exp_shifted(other.row_max, safe_max(state.row_max));
    state.row_sum += other_scale * other.row_sum;
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = own_scale * sums[i] + (other.row_sum == 0 ? 0 : other_scale * more[i]);
  }

  // Gives each of so many neighbouring lanes, a power of two, the sum of their partials.
  INLINE void all_reduce(int lanes) {
    for (int lane_mask = 1; lane_mask < lanes; lane_mask *= 2) {
      const auto swap = [&](Real value) { return __shfl_xor_sync(~0u, value, lane_mask); };
      Pack<Real, N> others;
#pragma unroll
      for (int i = 0; i < N; ++i) others[i] = swap(sums[i]);
      add({swap(state.row_max), swap(state.row_sum)}, others);
    }
  }

  // A query that saw no key gives 0.
  INLINE Pack<Real, N> result() const {
    const Real inverse = 1 / state.row_sum;
    Pack<Real, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = state.row_sum == 0 ? 0 : sums[i] * inverse;
    return values;
  }
};

// In memory, a partial is its SoftmaxState and then, from this element on, its sums.
constexpr int SUMS_AT = 4;
