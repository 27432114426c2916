// Inverse-CDF sampling: each thread binary-searches the prefix sums of a row's weights for its uniform number.
//
// T: the dtype of the weights.
#include "common.cuh"

struct Params {
  Index count, length;
  Divisor samples;  // Of each row.
  Index weights[2], sums[2], uniform[2], out[2];  // Strides: from row to row, and along one.
};

KERNEL(THREADS)
draw(const T* weights, const double* sums, const double* uniform, int64* out, const Params p) {
  pdl_wait();
  Index row = thread_index();
  if (row >= p.count) return;
  const Index sample = p.samples.divmod(row), last = p.length - 1;
  const auto sum = [&](Index i) { return sums[row * p.sums[0] + i * p.sums[1]]; };
  const auto is_positive = [&](Index i) { return widen(weights[row * p.weights[0] + i * p.weights[1]]) > 0; };

  const double target = uniform[row * p.uniform[0] + sample * p.uniform[1]] * sum(last);
  Index found = 0;
  for (Index high = last; found < high;) {
    const Index middle = found + (high - found) / 2;
    if (sum(middle) > target) high = middle;
    else found = middle + 1;
  }
  // Neighbouring sums are rounded along different paths, so once in 2^50 draws a zero weight gets an interval.
  while (found < last && !is_positive(found)) ++found;
  while (found > 0 && !is_positive(found)) --found;
  out[row * p.out[0] + sample * p.out[1]] = found;
}
