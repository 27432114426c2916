// How far one candidate's output is from another's: adds |a - b|^2 to sums[0] and |b|^2 to sums[1].
// A NaN or an infinity that the two do not share makes the distance infinite.
#include "common.cuh"

KERNEL(THREADS) distance(const T* a, const T* b, double* sums, Index count) {
  pdl_wait();
  double error = 0, norm = 0;
  for (Index n = thread_index(); n < count; n += Index(gridDim.x) * THREADS) {
    const double x = double(widen(a[n])), y = double(widen(b[n]));
    if (x - x == 0 && y - y == 0) {
      error += (x - y) * (x - y);
      norm += y * y;
    } else if (x != y && (x == x || y == y)) {
      error = infinity<double>();
    }
  }
  for (int mask = 16; mask; mask /= 2) {
    error += __shfl_xor_sync(~0u, error, mask);
    norm += __shfl_xor_sync(~0u, norm, mask);
  }
  if (threadIdx.x % 32 == 0) {
    atomicAdd(sums, error);
    atomicAdd(sums + 1, norm);
  }
}
