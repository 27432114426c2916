// CUDA C++ for g++: what NVRTC gives a kernel that includes nothing.
// No standard header is used, since parsing one would cost more than all the rest of a compile.
#pragma once

#include "runtime.h"

#define __CUDA_ARCH__ 900
#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
// g++ refuses the standard attribute after `static`, which is where `__shared__ alignas(16)` puts it.
#define alignas(...) __attribute__((aligned(__VA_ARGS__)))
#define __builtin_assume(condition) ((condition) ? void() : emulator::fail("assumed in vain: %s", #condition))
// To g++ this would promise that no other thread writes through the pointer during a barrier.
#define __restrict__
// One block runs at a time, so blocks can take turns with one copy.
#define __shared__ static

using size_t = decltype(sizeof(0));
using dim3 = uint3;
constexpr int warpSize = 32;

#pragma GCC visibility push(default)
// The runtime sets these at each switch, so to any one thread they are constant.
extern "C" const uint3 threadIdx, blockIdx, blockDim, gridDim;
extern "C" int printf(const char* format, ...);
extern "C" void* memcpy(void* destination, const void* source, size_t bytes);
extern "C" void* memset(void* destination, int byte, size_t bytes);
#pragma GCC visibility pop

// Vectors.

#define VECTOR2(name, T)                             \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }
#define VECTOR4(name, T)                                   \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTOR2(int, int)
VECTOR2(uint, unsigned)
VECTOR2(float, float)
VECTOR2(double, double)
VECTOR4(int, int)
VECTOR4(uint, unsigned)
VECTOR4(float, float)
#undef VECTOR2
#undef VECTOR4

// Bits.

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}

// Maths. Assembler names bind the overloads to the C library with no wrapper to compile.

#pragma GCC visibility push(default)
#define LIBM(name, Floats, Doubles) \
  extern "C" float name##f Floats;  \
  extern "C" double name Doubles;   \
  float name Floats __asm__(#name "f");
#define UNARY(name) LIBM(name, (float), (double))
#define BINARY(name) LIBM(name, (float, float), (double, double))
// clang-format off
UNARY(exp) UNARY(exp2) UNARY(exp10) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sqrt) UNARY(cbrt) UNARY(erf) UNARY(erfc) UNARY(lgamma) UNARY(tgamma)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh)
UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(round) UNARY(rint) UNARY(nearbyint)
BINARY(pow) BINARY(fmax) BINARY(fmin) BINARY(fmod) BINARY(copysign) BINARY(atan2) BINARY(hypot)
LIBM(fma, (float, float, float), (double, double, double))
LIBM(ldexp, (float, int), (double, int))
// clang-format on
#undef LIBM
#undef UNARY
#undef BINARY
#pragma GCC visibility pop

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
// The C library has none. This bisects the bits, which are in the order of the values.
template <class T> T erfinv(T y) {
  const double size = fabs(y);
  if (!(size < 1)) return y / sqrt(1 - size);
  long long below = 0, above = __double_as_longlong(6);
  while (above - below > 1) {
    const long long middle = below + (above - below) / 2;
    const double x = __longlong_as_double(middle);
    ((size < 0.5 ? erf(x) < size : erfc(x) > 1 - size) ? below : above) = middle;
  }
  return copysign(size ? __longlong_as_double(above) : 0, double(y));
}
inline void sincospi(double x, double* s, double* c) {
  *s = sin(x * 3.141592653589793), *c = cos(x * 3.141592653589793);
}
inline void sincospif(float x, float* s, float* c) {
  *s = sin(x * 3.141592653589793), *c = cos(x * 3.141592653589793);
}
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __powf(float a, float b) { return exp2f(b * log2f(a)); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
// The hardware multiplies by a reciprocal, which is zero for the largest divisors.
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * copysignf(0, b) : a / b; }

#define FLOATING(T)                                           \
  inline bool isnan(T x) { return __builtin_isnan(x); }       \
  inline bool isinf(T x) { return __builtin_isinf(x); }       \
  inline bool isfinite(T x) { return __builtin_isfinite(x); } \
  inline bool signbit(T x) { return __builtin_signbit(x); }   \
  inline T abs(T x) { return fabs(x); }                       \
  inline T min(T a, T b) { return fmin(a, b); }               \
  inline T max(T a, T b) { return fmax(a, b); }
FLOATING(float)
FLOATING(double)
#undef FLOATING

// As in CUDA, a signed and an unsigned operand compare as unsigned, and mixed widths are ambiguous.
#define ORDERED(Result, A, B)                                           \
  inline Result min(A a, B b) { return (Result)a < (Result)b ? a : b; } \
  inline Result max(A a, B b) { return (Result)a > (Result)b ? a : b; }
#define INTEGRAL(T)                            \
  inline T abs(T x) { return x < 0 ? -x : x; } \
  ORDERED(T, T, T)                             \
  ORDERED(unsigned T, unsigned T, unsigned T)  \
  ORDERED(unsigned T, unsigned T, T)           \
  ORDERED(unsigned T, T, unsigned T)
INTEGRAL(int)
INTEGRAL(long)
INTEGRAL(long long)
#undef ORDERED
#undef INTEGRAL

// Memory. Threads switch only at barriers and warp operations, so every update is atomic already.

namespace emulator {
template <class T> struct Exactly {
  using Type = T;
};
template <class T>
using Like = typename Exactly<T>::Type;  // Converts to T, and plays no part in deducing it.
}  // namespace emulator

template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
template <class T> void __stcg(T* address, emulator::Like<T> value) { *address = value; }
template <class T> void __stcs(T* address, emulator::Like<T> value) { *address = value; }
inline void __threadfence() {}
inline void __threadfence_block() {}

template <class T> T atomicExch(T* address, emulator::Like<T> value) {
  T old = *address;
  *address = value;
  return old;
}
#define ATOMIC(name, result)                                       \
  template <class T> T name(T* address, emulator::Like<T> value) { \
    T old = *address;                                              \
    return atomicExch(address, result);                            \
  }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicSub, old - value)
ATOMIC(atomicMax, max(old, value))
ATOMIC(atomicMin, min(old, value))
ATOMIC(atomicAnd, old& value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicInc, old >= value ? 0 : old + 1)
#undef ATOMIC
template <class T> T atomicCAS(T* address, emulator::Like<T> expected, emulator::Like<T> value) {
  return atomicExch(address, *address == expected ? value : *address);
}

// Blocks and warps.

[[noreturn]] inline void __trap() { emulator::fail("trap"); }
inline void __syncthreads() { emulator::barrier(false); }
inline int __syncthreads_count(int vote) { return emulator::barrier(vote); }
inline int __syncthreads_or(int vote) { return emulator::barrier(vote) != 0; }
inline int __syncthreads_and(int vote) { return emulator::barrier(!vote) == 0; }

inline void __syncwarp(unsigned mask = ~0u) { emulator::exchange(mask, 0, 0); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return emulator::exchange(mask, vote, 0).votes; }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

namespace emulator {
// Narrow types are promoted, as CUDA's overloads promote them.
template <class T> auto shuffle(unsigned mask, T offer, int source) {
  auto value = +offer;
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = exchange(mask, bits, source).value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
}  // namespace emulator

template <class T> auto __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}
template <class T> auto __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  int lane = emulator::lane(), source = lane ^ (bits & 31);
  return emulator::shuffle(mask, value, source > (lane | (width - 1)) ? lane : source);
}
template <class T> auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  int lane = emulator::lane(), source = lane + (delta & 31);
  return emulator::shuffle(mask, value, source > (lane | (width - 1)) ? lane : source);
}
template <class T> auto __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  int lane = emulator::lane(), source = lane - (delta & 31);
  return emulator::shuffle(mask, value, source < (lane & -width) ? lane : source);
}

// The way in: EMULATE(entry) follows the kernel's source.

// The linker's bounds of the variables with no initialiser, which is to say the `__shared__` ones.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

namespace emulator {
template <auto kernel> struct Entry;
template <class... Parameters, void (*kernel)(Parameters...)> struct Entry<kernel> {
  static constexpr unsigned sizes[] = {sizeof(Parameters)..., 0}, alignments[] = {alignof(Parameters)..., 1};

  static constexpr unsigned offset(int i) {
    return i ? (offset(i - 1) + sizes[i - 1] + alignments[i] - 1) & -alignments[i] : 0;
  }
  template <int index> static constexpr unsigned offset_of = offset(index);

  template <int... index> struct Packed {
    static constexpr unsigned offsets[] = {offset_of<index>..., 0};

    __attribute__((no_sanitize("alignment"))) static void run_thread(const char* packed) {
      kernel(*(Parameters*)(packed + offset_of<index>)...);
    }
  };

  static constexpr Kernel describe() {
    using All = Packed<__integer_pack(int(sizeof...(Parameters)))...>;
    return {All::run_thread, __bss_start, _end, All::offsets, sizes};
  }
};
}  // namespace emulator

#define EMULATE(entry)                                                                       \
  extern "C" __attribute__((visibility("default"))) const emulator::Kernel emulated_kernel = \
      emulator::Entry<entry>::describe();
