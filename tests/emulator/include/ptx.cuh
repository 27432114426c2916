// Takes the place of the kernels' ptx.cuh: the same functions, in plain C++.
#pragma once

inline float half_to_float(unsigned short bits) { return emulator::half_to_float(bits); }
inline unsigned short float_to_half(float value) { return emulator::float_to_half(value); }
inline unsigned short float_to_bfloat16(float value) { return emulator::float_to_bfloat16(value); }

inline unsigned floats_to_half2(float low, float high) {
  return float_to_half(low) | unsigned(float_to_half(high)) << 16;
}

inline unsigned floats_to_bfloat162(float low, float high) {
  return float_to_bfloat16(low) | unsigned(float_to_bfloat16(high)) << 16;
}

// It rounds twice, which is the same wherever the result is exact in float32.
template <bool BFLOAT16>
inline unsigned fma_x2(unsigned a, unsigned b, unsigned c) {
  const auto half = [](unsigned x, int shift) {
    return BFLOAT16 ? __uint_as_float(x >> shift << 16) : half_to_float((unsigned short)(x >> shift));
  };
  const auto fma = [&](int shift) { return half(a, shift) * half(b, shift) + half(c, shift); };
  return (BFLOAT16 ? floats_to_bfloat162 : floats_to_half2)(fma(0), fma(16));
}

inline unsigned prmt(unsigned word, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const unsigned byte = selector & 4 ? 0 : word >> 8 * (selector & 3) & 255;
    result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

// In PTX, -0 is less than +0.
inline float max_nan(float a, float b) {
  return a != a || b != b ? __uint_as_float(0x7fffffff) : a > b || (a == b && __builtin_signbit(b)) ? a : b;
}

inline float min_nan(float a, float b) {
  return a != a || b != b ? __uint_as_float(0x7fffffff) : a < b || (a == b && __builtin_signbit(a)) ? a : b;
}

inline void pdl_launch_dependents() {}
inline void pdl_wait() {}

inline void* dynamic_shared() { return emulator::dynamic_shared(); }

inline float exp2_approx(float x) { return x < -126 ? 0 : exp2f(x); }
inline float rcp_approx(float x) { return fabsf(x) > 0x1p126f ? copysignf(0, x) : 1 / x; }

inline void prefetch_l2(const void*) {}

template <int WORDS>
inline void ld_global_evict_first(unsigned (&words)[WORDS], const void* global) {
  struct alignas(4 * WORDS) Words {
    unsigned values[WORDS];
  };
  const Words loaded = *static_cast<const Words*>(global);
  memcpy(words, &loaded, sizeof loaded);
}

inline void ld_global_l2_128(unsigned (&words)[4], const void* global) {
  const float4 loaded = *static_cast<const float4*>(global);
  memcpy(words, &loaded, sizeof loaded);
}

template <int N>
inline void red_add(float* target, const float* values) {
  struct alignas(4 * N) Sums {
    float values[N];
  };
  Sums sums = *reinterpret_cast<Sums*>(target);
  for (int i = 0; i < N; ++i) sums.values[i] += values[i];
  *reinterpret_cast<Sums*>(target) = sums;
}

inline void cp_async_16(void* shared, const void* global, bool valid) {
  emulator::cp_async_16(shared, global, valid ? 16 : 0);
}
inline void cp_async_16_partial(void* shared, const void* global, int bytes) {
  emulator::cp_async_16(shared, global, bytes);
}
inline void cp_async_16_with_priority(void* shared, const void* global, bool, bool valid = true) {
  cp_async_16(shared, global, valid);
}
inline void cp_async_commit_group() { emulator::cp_async_commit_group(); }
template <int PENDING>
inline void cp_async_wait_group() { emulator::cp_async_wait_group(PENDING); }

template <bool TRANSPOSED>
inline void ldmatrix_x4(unsigned (&pairs)[4], const void* row) {
  emulator::ldmatrix_x4(pairs, row, TRANSPOSED);
}

inline void stmatrix_x4_trans(void* row, const unsigned (&pairs)[4]) { emulator::stmatrix_x4_trans(row, pairs); }

template <bool BFLOAT16>
inline void mma_m16n8k16(float (&c)[4], const unsigned (&a)[4], const unsigned* b) {
  emulator::mma_m16n8k16(c, a, b, BFLOAT16);
}

// A cooperative launch runs as one cluster for each y and z of its grid.
inline void arrive_and_wait(unsigned* count, unsigned total) {
  for (++*count; int(*count - total) < 0;) emulator::let_cluster_run();
}
