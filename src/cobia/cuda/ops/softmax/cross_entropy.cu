// Each row's cross-entropy, from its normaliser and one logit.
//
// The operands are the logits, the target, the losses and, if there are five, the max and the logarithm of the sum.
// Int: the target's type.
#include "softmax.cuh"

KERNEL(THREADS) cross_entropy(const Params p, const int64 ignore_index, BadIndex* report) {
  pdl_wait();
  const Row row(p, first_row());
  const int64 target = *row.start<1, const Int>(), classes = p.runs * VEC;
  const Fragment<0> x(row);
  const bool is_class = target >= 0 && target < classes;
  const Acc logit = widen(row.start<0, const T>()[is_class ? target * (VEC > 1 ? 1 : row.step<0>()) : 0]);
  const RowStats stats = row_stats(row, x);
  const Acc log_sum = log(stats.row_sum);
  if (!is_class && target != ignore_index && !member()) *report = BadIndex{{classes, target}};
  row.write_scalar<2>(is_class && target != ignore_index ? log_sum - (logit - stats.row_max) : 0);
  row.write_scalar<ARRAYS == 5 ? 3 : -1>(stats.row_max);
  row.write_scalar<ARRAYS == 5 ? 4 : -1>(log_sum);
}
