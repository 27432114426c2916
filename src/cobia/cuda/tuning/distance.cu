// How far one candidate's output is from another's: adds |a - b|^2 to sums[0] and |b|^2 to sums[1].
// A NaN or an infinity that the two do not share makes the distance infinite.
#include "lanes.cuh"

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
  error = sum_lanes(error), norm = sum_lanes(norm);
  if (lane() == 0) {
    atomicAdd(sums, error);
    atomicAdd(sums + 1, norm);
  }
}
