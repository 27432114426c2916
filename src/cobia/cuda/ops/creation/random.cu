// Uniform or NORMAL numbers from Philox4x32-10, the latter by the Box-Muller transform.
// The state is the seed and the number of draws so far.
#include "generate.cuh"
#include "philox.cuh"

// In [0, 1), from the leading bits.
INLINE float uniform(unsigned bits) { return float(bits >> 8) * 0x1p-24f; }
INLINE double uniform(uint64 bits) { return double(bits >> 11) * 0x1p-53; }

// In (0, 1], and as fine near 0 as the bits allow, for the sake of the normal's tails.
INLINE float positive(unsigned bits) { return (float(bits) + 0.5f) * 0x1p-32f; }
INLINE double positive(uint64 bits) { return (double(bits) + 0.5) * 0x1p-64; }

// Rounded down to what T holds, since rounding up could reach 1.
INLINE double truncated(double x) { return x; }
INLINE float truncated(float x) {
  constexpr int SPARE_BITS = is_same<T, float16> ? 13 : is_same<T, bfloat16> ? 16 : 0;
  return __uint_as_float(__float_as_uint(x) & ~0u << SPARE_BITS);
}

template <class Bits, class Real>
INLINE void make_pair(Bits first, Bits second, Real* pair) {
  if constexpr (NORMAL) {
    const Real radius = sqrt(-2 * log(positive(first)));
    Real sine, cosine;
    if constexpr (is_same<Real, float>) sincospif(2 * uniform(second), &sine, &cosine);
    else sincospi(2 * uniform(second), &sine, &cosine);
    pair[0] = radius * cosine, pair[1] = radius * sine;
  } else {
    pair[0] = truncated(uniform(first)), pair[1] = truncated(uniform(second));
  }
}

KERNEL(THREADS) random(const uint64* state, T* out, const Layout layout) {
  pdl_wait();
  constexpr int WIDTH = is_same<T, double> ? 2 : 4;  // The numbers that one counter gives.
  const Index first = thread_index() * VEC;
  if (first >= layout.count) return;
  Pack<Wide<T>, VEC> values;
#pragma unroll
  for (int i = 0; i < VEC; i += WIDTH) {
    const auto words = philox(state[0], uint64(first + i) / WIDTH, state[1]);
    if constexpr (is_same<T, double>) {
      make_pair(words[0] | uint64(words[1]) << 32, words[2] | uint64(words[3]) << 32, &values[i]);
    } else {
      make_pair(words[0], words[1], &values[i]);
      make_pair(words[2], words[3], &values[i + 2]);
    }
  }
  layout.write(out, first, values);
}
