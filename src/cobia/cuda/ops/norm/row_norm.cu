// LayerNorm and RMSNorm. The variance takes two passes over the row.
//
// X, WEIGHT, BIAS, Y, MEAN, RSTD: the operands' positions, -1 for those that are absent.
// Parameter: the dtype of the weight and the bias.
// ABOUT_MEAN: whether the variance is taken about the mean. CENTER: whether the mean is also subtracted.
#include "rows.cuh"

// With few runs a thread the kernel is bound by latency, and the parameters should be loaded up front.
constexpr bool PREFETCH = REG_RUNS == 1 || REG_RUNS == 2;

KERNEL(THREADS) row_norm(const Params p) {
  pdl_wait();
  const Row row(p, first_row());
  const Fragment<X> input(row, SmemCache{0});
  const Fragment<WEIGHT, Parameter, PREFETCH> weight(row, 1);
  const Fragment<BIAS, Parameter, PREFETCH> bias(row, 0);
  const auto x = [&](At at) { return input[at]; };

  // Two passes: the mean of squares less the squared mean would cancel away when the mean is large.
  Acc mean = 0;
  if constexpr (ABOUT_MEAN) mean = row.sum(x) / row.length();
  const Acc variance = row.sum([&](At at) { return (x(at) - mean) * (x(at) - mean); }) / row.length();
  const Acc rstd = rsqrt(variance + Acc(p.epsilon)), center = CENTER ? mean : 0;
  row.write_scalar<MEAN>(mean);
  row.write_scalar<RSTD>(rstd);
  row.write<Y>([&](At at) {
    const Acc scaled = (x(at) - center) * rstd * weight[at];
    return BIAS < 0 ? scaled : scaled + bias[at];
  });
}
