// The functions of elementwise programs. Values are always held in their `Wide` type.
#pragma once
#include "common.cuh"
#include "philox.cuh"

namespace fn {

template <class T, class From>
INLINE Wide<T> cast(From x) {
  if constexpr (is_same<T, bfloat16>) return __uint_as_float(floats_to_bfloat162(0.0f, float(x)));
  else if constexpr (is_16_bit<T>) return widen(narrow<T>(float(x)));
  else if constexpr (sizeof(T) < 4 && !is_same<T, bool> && is_real<From>) return T(int64(x));  // Wraps, as in PyTorch.
  else return T(x);
}

template <class T> INLINE T add(T a, T b) { return a + b; }
template <class T> INLINE T sub(T a, T b) { return a - b; }
template <class T> INLINE T div(T a, T b) { return a / b; }
template <class T> INLINE T neg(T x) { return -x; }
template <class T> INLINE bool lt(T a, T b) { return a < b; }
template <class T> INLINE bool le(T a, T b) { return a <= b; }
template <class T> INLINE bool eq(T a, T b) { return a == b; }
template <class T> INLINE bool ne(T a, T b) { return a != b; }
template <class T> INLINE T bitwise_and(T a, T b) { return a & b; }
template <class T> INLINE T bitwise_or(T a, T b) { return a | b; }
template <class T> INLINE T bitwise_xor(T a, T b) { return a ^ b; }
template <class T> INLINE T where(bool condition, T a, T b) { return condition ? a : b; }

template <class T> INLINE T mul(T a, T b) { return a * b; }
INLINE bool mul(bool a, bool b) { return a && b; }

template <class T> INLINE T bitwise_not(T x) { return ~x; }
INLINE bool bitwise_not(bool x) { return !x; }

template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
INLINE float maximum(float a, float b) { return max_nan(a, b); }
INLINE float minimum(float a, float b) { return min_nan(a, b); }

// They differ from those only in their gradients.
template <class T> INLINE T clamp_min(T x, T bound) { return maximum(x, bound); }
template <class T> INLINE T clamp_max(T x, T bound) { return minimum(x, bound); }

template <class T>
INLINE T abs(T x) {
  if constexpr (is_real<T>) return ::fabs(x);
  else return x > 0 ? x : -x;
}

template <class T>
INLINE T pow(T base, T exponent) {
  if constexpr (is_real<T>) {
    return ::pow(base, exponent);
  } else {
    if (int64(exponent) < 0) {  // Rounded towards zero, only the powers of 1 and -1 are left.
      if (abs(base) != 1) return 0;
      exponent &= 1;
    }
    T result = 1;
    for (; exponent; exponent >>= 1, base *= base) {
      if (exponent & 1) result *= base;
    }
    return result;
  }
}

// A count that is negative, or not below the width, shifts every bit out.
template <class T> INLINE bool is_shift(T count) { return (unsigned long long)count < 8 * sizeof(T); }
template <class T> INLINE T left_shift(T x, T count) { return is_shift(count) ? x << count : 0; }
template <class T> INLINE T right_shift(T x, T count) { return is_shift(count) ? x >> count : -T(int64(x) < 0); }

// Quotients and remainders of integers are 0 where the divisor is. Dividing the least one by -1 would overflow.
template <class T>
INLINE T trunc_divide(T a, T b) {
  if constexpr (is_real<T>) return ::trunc(a / b);
  else return b == 0 ? 0 : int64(b) == -1 ? -a : a / b;
}

template <class T>
INLINE T fmod(T a, T b) {
  if constexpr (is_real<T>) return ::fmod(a, b);
  else return b == 0 || int64(b) == -1 ? 0 : a % b;
}

// Whether the quotient is negative and not whole, so that truncating it rounds up.
template <class T> INLINE bool rounds_up(T rest, T b) { return rest != 0 && (rest > 0) != (b > 0); }

template <class T>
INLINE T remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rounds_up(rest, b) ? rest + b : rest;
}

// As Python's `//`: the floor of the exact quotient, which rounding `a / b` could carry over an integer.
template <class T>
INLINE T floor_divide(T a, T b) {
  const T rest = fmod(a, b);
  if constexpr (is_real<T>) return b == 0 ? a / b : ::copysign(::rint((a - rest) / b) - rounds_up(rest, b), a / b);
  else return trunc_divide(a, b) - rounds_up(rest, b);
}

#define FROM_LIBM(name) template <class T> INLINE T name(T x) { return ::name(x); }
FROM_LIBM(sqrt) FROM_LIBM(rsqrt) FROM_LIBM(floor) FROM_LIBM(ceil) FROM_LIBM(trunc) FROM_LIBM(rint)
FROM_LIBM(exp) FROM_LIBM(expm1) FROM_LIBM(log) FROM_LIBM(log1p) FROM_LIBM(log2) FROM_LIBM(log10)
FROM_LIBM(sin) FROM_LIBM(cos) FROM_LIBM(tan) FROM_LIBM(asin) FROM_LIBM(acos) FROM_LIBM(atan)
FROM_LIBM(sinh) FROM_LIBM(cosh) FROM_LIBM(tanh) FROM_LIBM(asinh) FROM_LIBM(acosh) FROM_LIBM(atanh)
FROM_LIBM(erf) FROM_LIBM(erfc) FROM_LIBM(erfinv)
#undef FROM_LIBM
template <class T> INLINE T atan2(T y, T x) { return ::atan2(y, x); }

// The word that `rand` makes the nth element of a draw from.
INLINE int64 random_word(int64 seed, int64 draws, int64 n) {
  const auto words = philox(seed, uint64(n) / 4, draws);
  return n & 2 ? (n & 1 ? words[3] : words[2]) : (n & 1 ? words[1] : words[0]);
}

template <class T> INLINE T relu(T x) { return maximum(x, T(0)); }
template <class T> INLINE T sigmoid(T x) { return 1 / (1 + ::exp(-x)); }
template <class T> INLINE T softplus(T x) { return relu(x) + ::log1p(::exp(-::fabs(x))); }
template <class T> INLINE T silu(T x) { return x / (1 + ::exp(-x)); }
template <class T> INLINE T gelu(T x) { return T(0.5) * x * (1 + ::erf(x * T(0.70710678118654752))); }
template <class T> INLINE T normal_cdf(T x) { return T(0.5) * ::erfc(x * T(-0.70710678118654752)); }

// (1 + tanh(u)) / 2 is sigmoid(2 u), which is cheaper and does not cancel.
template <class T>
INLINE T gelu_tanh(T x) { return x * sigmoid(T(1.5957691216057308) * x * (1 + T(0.044715) * x * x)); }

// For a program on 16-bit arrays alone, whose roundings hide these errors. The full functions take longer than such
// arrays' loads and stores, and in an epilogue longer than the product.
namespace approximate {

INLINE float exp(float x) { return exp2_approx(x * 1.44269504f); }

// By a number that all elements share, whose reciprocal is then found once, as in PyTorch.
INLINE float div(float x, float number) { return x * (1 / number); }

INLINE float expm1(float x) {
  const float series = x * (1 + x * (0.5f + x * (1 / 6.0f + x * (1 / 24.0f))));
  return ::fabs(x) < 0.125f ? series : exp(x) - 1;
}

INLINE float sigmoid(float x) { return rcp_approx(1 + exp(-x)); }
INLINE float silu(float x) { return x * sigmoid(x); }

INLINE float softplus(float x) {
  const float e = exp(-::fabs(x));
  return relu(x) + (e < 0.03125f ? e * (1 + e * (-0.5f + e * (1 / 3.0f))) : __log2f(1 + e) * 0.693147181f);
}

INLINE float gelu_tanh(float x) { return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); }

// A minimax polynomial for the logarithm of the tail, which so keeps its digits where 1 + erf cancels. From -4 up the
// relative error is under 2e-4, and below that the absolute one is under 1e-8.
INLINE float normal_cdf(float x) {
  const float t = ::fabs(x);
  const float tail = exp2_approx(
      -1 + t * (-1.14982925f + t * (-0.463184599f + t * (-0.0487674f + t * (0.00595483627f + t * -0.000331323144f)))));
  return x > 0 ? 1 - tail : tail;
}

INLINE float gelu(float x) { return x * normal_cdf(x); }

}  // namespace approximate
}  // namespace fn
