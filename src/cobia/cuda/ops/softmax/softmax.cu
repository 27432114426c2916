// Softmax or, with LOG, its logarithm. With two inputs, the result and its cotangent, it gives the gradient.
#include "softmax.cuh"

KERNEL(THREADS) softmax(const Params p) {
  pdl_wait();
  const Row row(p, first_row());
  if constexpr (ARRAYS == 2) {
    const Fragment<0> x(row, SmemCache{0});
    const RowStats stats = row_stats(row, x);
    const Acc row_max = stats.row_max, scale = LOG ? log(stats.row_sum) : 1 / stats.row_sum;
    row.write<1>([&](At at) { return LOG ? x[at] - row_max - scale : exponential(x[at] - row_max) * scale; });
  } else {
    const Fragment<1> dy(row, SmemCache{0});
    const Fragment<0> y = LOG ? Fragment<0>(row) : Fragment<0>(row, SmemCache{1});
    const Acc sum = row.sum([&](At at) { return LOG ? dy[at] : y[at] * dy[at]; });
    row.write<ARRAYS - 1>([&](At at) { return LOG ? dy[at] - exponential(y[at]) * sum : y[at] * (dy[at] - sum); });
  }
}
