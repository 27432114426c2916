// Fills the tuner's operands with values within `scale` of 0. Zeros would hide faults, and run too fast.
#include "common.cuh"

KERNEL(THREADS) noise(T* data, Index count, Index seed, float scale) {
  pdl_wait();
  const Index n = thread_index();
  if (n >= count) return;
  unsigned bits = unsigned(n) * 0x9e3779b1u + unsigned(seed) * 0x632be5abu;
#pragma unroll
  for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 15) * 0x2c1b3c6du;
  data[n] = narrow<T>(Wide<T>(int(bits)) * Wide<T>(0x1p-31) * scale);
}
