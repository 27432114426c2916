// Inline PTX lives here, behind small functions, so that the emulator can replace this one file. Only what is Hopper's
// alone is in ptx_sm90.cuh.
// The conversions replace cuda_fp16.h and cuda_bf16.h, which users then need not have.
#pragma once

__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline unsigned short float_to_bfloat16(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Conversions run at a fraction of the rate of arithmetic, so stores round two values at once.
__device__ inline unsigned floats_to_half2(float low, float high) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

__device__ inline unsigned floats_to_bfloat162(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// a b + c, on two 16-bit values in each. Subnormals count.
template <bool BFLOAT16>
__device__ inline unsigned fma_x2(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  if constexpr (BFLOAT16) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Each nibble of the selector picks a byte of the word, or with 4 a zero. With 8 added, that byte's sign fills it.
__device__ inline unsigned prmt(unsigned word, unsigned selector) {
  unsigned result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(selector));
  return result;
}

// The greater of two values, or NaN if either is one.
__device__ inline float max_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ inline float min_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Programmatic dependent launch (PDL), from Hopper on: the next kernel on the stream may start once all blocks of
// this one have come here, which hides its launch latency.
__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernels before this one complete. Every kernel calls it before it touches global memory.
__device__ inline void pdl_wait() {
  pdl_launch_dependents();
#if __CUDA_ARCH__ >= 900
  // Compilers may move a load of read-only data above the wait, but not above an exit. This one is never taken.
  asm volatile(
      "griddepcontrol.wait;"
      "{ .reg .u32 count; .reg .pred none; mov.u32 count, %nsmid; setp.eq.u32 none, count, 0; @none exit; }"
      ::: "memory");
#endif
}

// The start of the block's dynamic shared memory, aligned to 16 bytes.
__device__ inline void* dynamic_shared() {
  extern __shared__ __align__(16) unsigned char memory[];
  return memory;
}

// One instruction, right to two units in the last place. A subnormal result becomes 0.
__device__ inline float exp2_approx(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Likewise, right to one unit.
__device__ inline float rcp_approx(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Asks L2 for the 64 bytes round an address, and does not wait for them.
__device__ inline void prefetch_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" : : "l"(global)); }

// Loads 16 aligned bytes of read-only memory, and has L2 fetch the rest of their 128.
__device__ inline void ld_global_l2_128(unsigned (&words)[4], const void* global) {
  asm volatile("ld.global.nc.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(global));
}

// Loads 4, 8 or 16 aligned bytes, which the caches are to evict before others.
template <int WORDS>
__device__ inline void ld_global_evict_first(unsigned (&words)[WORDS], const void* global) {
  if constexpr (WORDS == 4) {
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(global));
  } else if constexpr (WORDS == 2) {
    asm volatile("ld.global.cs.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(global));
  } else {
    asm volatile("ld.global.cs.u32 %0, [%1];" : "=r"(words[0]) : "l"(global));
  }
}

// Adds two or four floats to aligned global memory, each atomically. From Hopper on it is one instruction.
template <int N>
__device__ inline void red_add(float* target, const float* values) {
#if __CUDA_ARCH__ >= 900
  if constexpr (N == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(target), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
  } else {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" : : "l"(target), "f"(values[0]), "f"(values[1]) : "memory");
  }
#else
  for (int i = 0; i < N; ++i) atomicAdd(target + i, values[i]);
#endif
}

// Copies 16 aligned bytes asynchronously, bypassing registers. Unless `valid`, it reads nothing and writes zeros.
__device__ inline void cp_async_16(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(unsigned(__cvta_generic_to_shared(shared))), "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

// The same copy, which may ask L2 to evict those bytes first.
__device__ inline void cp_async_16_with_priority(void* shared, const void* global, bool evict_first,
                                                 bool valid = true) {
  unsigned long long first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               :
               : "r"(unsigned(__cvta_generic_to_shared(shared))), "l"(global), "r"(valid ? 16 : 0),
                 "l"(evict_first ? first : normal)
               : "memory");
}

// Makes a group of the copies that this thread has started since the last one.
__device__ inline void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest PENDING.
template <int PENDING>
__device__ inline void cp_async_wait_group() { asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory"); }

// A warp holds an 8 x 8 matrix of 16-bit elements as a fragment of one register: lane 4 r + c has row r, columns
// 2 c and 2 c + 1. This loads four from shared memory. Lane 8 m + r points at row r of matrix m.
template <bool TRANSPOSED>
__device__ inline void ldmatrix_x4(unsigned (&pairs)[4], const void* row) {
#define LDMATRIX(modifier)                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])                \
               : "r"(unsigned(__cvta_generic_to_shared(row)))                                  \
               : "memory")
  if constexpr (TRANSPOSED) LDMATRIX(".trans");
  else LDMATRIX("");
#undef LDMATRIX
}

// The inverse of ldmatrix_x4<true>. From Hopper on it is one instruction.
__device__ inline void stmatrix_x4_trans(void* row, const unsigned (&pairs)[4]) {
  const unsigned address = unsigned(__cvta_generic_to_shared(row));
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
#else
  for (int i = 0; i < 4; ++i) {
    const unsigned own = __shfl_sync(~0u, address, 8 * i + threadIdx.x % 32 / 4) + threadIdx.x % 4 * 4;
    asm volatile("{ .reg .b32 pair; movmatrix.sync.aligned.m8n8.trans.b16 pair, %1; st.shared.b32 [%0], pair; }"
                 :
                 : "r"(own), "r"(pairs[i])
                 : "memory");
  }
#endif
}

// c += a b.T on tensor cores, in such fragments. a is 16 x 16: top left, bottom left, top right, bottom right.
// b is 8 x 16: left, right. c is 16 x 8: a lane has two floats of the top, then two of the bottom.
template <bool BFLOAT16>
__device__ inline void mma_m16n8k16(float (&c)[4], const unsigned (&a)[4], const unsigned* b) {
#define MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (BFLOAT16) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// A barrier among the blocks of a cooperative launch, for one thread of each, between two `__syncthreads`. It adds 1 to
// a count in global memory and waits until that reaches `total`. Both may wrap around.
__device__ inline void arrive_and_wait(unsigned* count, unsigned total) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" : : "l"(count) : "memory");
  unsigned seen;
  do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
  while (int(seen - total) < 0);
}

// Like cp_async_16, but it reads only the first 0 to 16 bytes, and writes zeros for the rest.
__device__ inline void cp_async_16_partial(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(unsigned(__cvta_generic_to_shared(shared))), "l"(global), "r"(bytes)
               : "memory");
}
