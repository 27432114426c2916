// The gradients of a norm's weight and bias, a thread to a column: for rows too wide for `norm_backward` to
// sum in registers. Its constants are that kernel's, with a VEC of 1.
#include "rows.cuh"

KERNEL(THREADS) norm_parameters(const Params p) {
  pdl_wait();
  const Index column = thread_index();
  if (column >= p.runs) return;
  double d_weight = 0, d_bias = 0;  // The sums are long, and the kernel is bound by latency.
#pragma unroll 4
  for (Index index = 0; index < p.rows; ++index) {
    const Row row(p, index);
    const Acc x = widen(row.start<X, T>()[column * row.step<X>()]);
    const Acc dy = widen(row.start<DY, T>()[column * row.step<DY>()]);
    d_weight += dy * (CENTER ? x - *row.start<MEAN, Acc>() : x) * *row.start<RSTD, Acc>();
    d_bias += dy;
  }
  const auto put = [&](int operand, double sum) {
    if (operand < 0) return;
    static_cast<Parameter*>(p.data[operand])[column * p.strides[operand][OUTER]] = narrow<Parameter>(sum);
  };
  put(D_WEIGHT, d_weight);
  put(D_BIAS, d_bias);
}
