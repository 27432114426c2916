// How far one candidate's output is from another's: adds |a - b|^2 to sums[0] and |b|^2 to sums[1].
// A NaN or an infinity that the two do not share makes the distance infinite.
#include "common.cuh"

KERNEL(THREADS) distance(const T* a, const T* b, double* sums, Index count) {
  pdl_wait();
  double apart = 0, size = 0;
  for (Index n = thread_index(); n < count; n += Index(gridDim.x) * THREADS) {
    const double x = double(widen(a[n])), y = double(widen(b[n]));
    if (x - x == 0 && y - y == 0) {
      apart += (x - y) * (x - y);
      size += y * y;
    } else if (x != y && (x == x || y == y)) {
      apart = infinity<double>();
    }
  }
  for (int mask = 16; mask; mask /= 2) {
    apart += __shfl_xor_sync(~0u, apart, mask);
    size += __shfl_xor_sync(~0u, size, mask);
  }
  if (threadIdx.x % 32 == 0) {
    atomicAdd(sums, apart);
    atomicAdd(sums + 1, size);
  }
}
