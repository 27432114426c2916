// Layer and RMS norm, perhaps of a sum.
//
// X, ADDEND, WEIGHT, BIAS, Y, MEAN, RSTD, SUM: the operands' positions, -1 for those that are absent.
// Parameter: the dtype of the weight and the bias.
// ABOUT_MEAN: whether the spread is measured from the mean. CENTER: whether the mean is also taken off.
#include "rows.cuh"

// With few runs a thread the kernel is bound by latency, and the parameters should be on their way at once.
constexpr bool EARLY = HELD == 1 || HELD == 2;

KERNEL(THREADS) row_norm(const Params p) {
  pdl_wait();
  const Row row(p, first_row());
  const Share<X> input(row, Shelf{0});
  const Share<ADDEND> addend(row, Shelf{1});
  const Share<WEIGHT, Parameter, EARLY> weight(row, 1);
  const Share<BIAS, Parameter, EARLY> bias(row, 0);
  const auto x = [&](At at) { return ADDEND < 0 ? input[at] : fn::cast<T>(input[at] + addend[at]); };
  if constexpr (SUM >= 0) row.write<SUM>(x);

  // Two passes: the mean of squares less the squared mean would cancel away when the mean is large.
  Acc mean = 0;
  if constexpr (ABOUT_MEAN) mean = row.sum(x) / row.length();
  const Acc variance = row.sum([&](At at) { return (x(at) - mean) * (x(at) - mean); }) / row.length();
  const Acc rstd = rsqrt(variance + Acc(p.epsilon)), center = CENTER ? mean : 0;
  row.note<MEAN>(mean);
  row.note<RSTD>(rstd);
  row.write<Y>([&](At at) {
    const Acc scaled = (x(at) - center) * rstd * weight[at];
    return BIAS < 0 ? scaled : scaled + bias[at];
  });
}
