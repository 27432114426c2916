// The functions of elementwise programs. Values are always held in their `Wide` type.
#pragma once
#include "common.cuh"

namespace fn {

template <class T, class From>
INLINE Wide<T> cast(From x) {
  if constexpr (is_same<T, bfloat16>) return __uint_as_float(floats_to_bfloat162(0.0f, float(x)));
  else if constexpr (is_16_bit<T>) return widen(narrow<T>(float(x)));
  else if constexpr (is_same<T, uint8> && is_real<From>) return uint8(int64(x));  // Wraps, as in PyTorch.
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

template <class T> INLINE T sqrt(T x) { return ::sqrt(x); }
template <class T> INLINE T rsqrt(T x) { return ::rsqrt(x); }
template <class T> INLINE T exp(T x) { return ::exp(x); }
template <class T> INLINE T expm1(T x) { return ::expm1(x); }
template <class T> INLINE T log(T x) { return ::log(x); }
template <class T> INLINE T sin(T x) { return ::sin(x); }
template <class T> INLINE T cos(T x) { return ::cos(x); }
template <class T> INLINE T tanh(T x) { return ::tanh(x); }
template <class T> INLINE T erfc(T x) { return ::erfc(x); }

// Right to five digits, for a program on 16-bit arrays alone. The full one takes longer than their loads and stores.
INLINE float expm1_approx(float x) {
  const float series = x * (1 + x * (0.5f + x * (1 / 6.0f + x * (1 / 24.0f))));
  return ::fabs(x) < 0.125f ? series : exp2_approx(x * 1.44269504f) - 1;
}

template <class T> INLINE T relu(T x) { return maximum(x, T(0)); }
template <class T> INLINE T sigmoid(T x) { return 1 / (1 + ::exp(-x)); }
template <class T> INLINE T silu(T x) { return x / (1 + ::exp(-x)); }
template <class T> INLINE T gelu(T x) { return T(0.5) * x * (1 + ::erf(x * T(0.70710678118654752))); }

// (1 + tanh(u)) / 2 is sigmoid(2 u), which is cheaper and does not cancel.
template <class T>
INLINE T gelu_tanh(T x) { return x * sigmoid(T(1.5957691216057308) * x * (1 + T(0.044715) * x * x)); }

}  // namespace fn
