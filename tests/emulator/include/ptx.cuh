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

// In PTX, -0 is less than +0.
inline float max_nan(float a, float b) {
  return a != a || b != b ? __uint_as_float(0x7fffffff) : a > b || (a == b && __builtin_signbit(b)) ? a : b;
}

inline float min_nan(float a, float b) {
  return a != a || b != b ? __uint_as_float(0x7fffffff) : a < b || (a == b && __builtin_signbit(a)) ? a : b;
}

inline void let_next_start() {}
inline void await_turn() {}

inline void* dynamic_shared() { return emulator::dynamic_shared(); }

inline float exp2_approx(float x) { return x < -126 ? 0 : exp2f(x); }

inline void start_copy(void* shared, const void* global, bool real) {
  emulator::start_copy(shared, real ? global : nullptr);
}
inline void commit_copies() { emulator::commit_copies(); }
template <int PENDING>
inline void await_copies() { emulator::await_copies(PENDING); }

template <bool TRANSPOSED>
inline void load_matrices(unsigned (&pairs)[4], const void* row) {
  emulator::load_matrices(pairs, row, TRANSPOSED);
}

template <bool BFLOAT16>
inline void multiply_matrices(float (&c)[4], const unsigned (&a)[4], const unsigned* b) {
  emulator::multiply_matrices(c, a, b, BFLOAT16);
}
