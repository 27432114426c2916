// A softmax-weighted sum, built from parts that each cover some of the keys.
#pragma once
#include "common.cuh"

using Real = Wide<T>;

// exp(x - peak). Rounding the weights to 16 bits hides the error of the quick way.
INLINE Real weight_of(Real x, Real peak) {
  if constexpr (is_16_bit<T>) return exp2_approx(float(x - peak) * 1.44269504f);
  else return exp(x - peak);
}

// What to take from the scores. While they are all -inf, taking their peak would give NaN.
INLINE Real shift_for(Real peak) { return peak == -infinity<Real>() ? 0 : peak; }

// A part's greatest score, and the total of exp(score - peak). Its sums of values have the same weights.
struct alignas(2 * sizeof(Real)) Norm {
  Real peak, total;

  INLINE static Norm empty() { return {-infinity<Real>(), 0}; }

  // Takes in a new greatest score. Returns the factor by which the sums must shrink.
  INLINE Real raise(Real score) {
    const Real old = peak;
    peak = max(peak, score);
    const Real factor = weight_of(old, shift_for(peak));
    total *= factor;
    return factor;
  }

  // Writes the log-sum-exp, as one number or as two whose sum it is. A row that saw no key gets 0.
  template <int COUNT>
  INLINE void save(Real* statistics) const {
    const Real rest = total == 0 ? 0 : log(total);
    if (COUNT > 0) statistics[0] = shift_for(peak) + (COUNT == 1 ? rest : 0);
    if (COUNT > 1) statistics[1] = rest;
  }
};

template <int N>
struct Part {
  Norm norm = Norm::empty();
  Pack<Real, N> sums = splat<N>(Real(0));

  // An empty part's sums need not have been written.
  INLINE void add(Norm other, const Pack<Real, N>& more) {
    const Real own = norm.raise(other.peak), theirs = weight_of(other.peak, shift_for(norm.peak));
    norm.total += theirs * other.total;
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = own * sums[i] + (other.total == 0 ? 0 : theirs * more[i]);
  }

  // A query that saw no key gives 0.
  INLINE Pack<Real, N> result() const {
    const Real inverse = 1 / norm.total;
    Pack<Real, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = norm.total == 0 ? 0 : sums[i] * inverse;
    return values;
  }
};

// In memory, a part is its Norm and then, from this element on, its sums.
constexpr int SUMS_AT = 4;
