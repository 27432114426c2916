// Probabilities of any size, for connectionist temporal classification. T: the log-probabilities' type.
#pragma once
#include "common.cuh"

using Real = Wide<T>;

// Two whole numbers: the lengths of an input and its target, or a label and its place.
struct alignas(8) Entry {
  int first, second;
};

INLINE float power(float x) { return exp2_approx(x); }
INLINE double power(double x) { return exp2(x); }

// m * 2^e, where m is positive and e is whole, or -inf for zero. NaN travels in m.
struct alignas(2 * sizeof(Real)) Scaled {
  Real m, e;

  static INLINE Scaled zero() { return {1, -infinity<Real>()}; }

  static INLINE Scaled from_log(Real x) {
    constexpr Real LOG2_E = 1.4426950408889634;
    constexpr Real WHOLE = is_same<Real, float> ? 0x1p23 : 0x1p52;  // From here on there is no fraction.
    const Real e = rint(x * LOG2_E);
    return {power(fabs(e) >= WHOLE ? 0 : fma(x, LOG2_E, -e)), e};
  }

  INLINE bool is_zero() const { return e == -infinity<Real>() && m == m; }

  INLINE Scaled operator*(Scaled other) const { return {m * other.m, e + other.e}; }

  INLINE Scaled operator+(Scaled other) const {
    const Real ratio = power(fmax(-fabs(e - other.e), Real(-2000)));  // `fmax` drops the NaN of two zeros.
    const bool is_larger = e >= other.e;
    return {fma(is_larger ? other.m : m, ratio, is_larger ? m : other.m), fmax(e, other.e)};
  }

  // The same number, with m near 1.
  INLINE Scaled normalized() const {
    const Real shift = rint(__log2f(float(m)));
    return {m * power(-shift), e + shift};
  }
};
