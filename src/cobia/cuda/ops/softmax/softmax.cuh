// A row's normaliser. A row in registers takes the max and then the sum. A wider one takes both in one pass, by online
// softmax.
#pragma once
#include "rows.cuh"

// The approximation errs by 1e-6, which 16-bit results cannot show.
INLINE Acc exponential(Acc x) {
  if constexpr (is_16_bit<T>) return exp2_approx(float(x) * 1.44269504f);
  else return exp(x);
}

// The row's max, and the sum of exp(x - row_max).
struct RowStats {
  Acc row_max, row_sum;
};

INLINE RowStats row_stats(const Row& row, const Fragment<0>& x) {
  const auto greater = [](Acc a, Acc b) { return fmax(a, b); };
  if constexpr (REG_RUNS > 0) {
    const Acc row_max = row.reduce(-infinity<Acc>(), greater, [&](At at) { return x[at]; });
    return {row_max, row.sum([&](At at) { return exponential(x[at] - row_max); })};
  } else {
    // One pass, whose arithmetic hides behind its loads. The max starts finite, so that -inf - max is no NaN.
    Acc thread_max = Acc(sizeof(Acc) == 8 ? -0x1.fffffffffffffp1023 : -0x1.fffffep127);
    RowSum sum = {};
    row.for_each_batch([&](auto batch) {
      const auto values = batch.values([&](At at) { return x[at]; });
      const Acc old_max = thread_max;
#pragma unroll
      for (int i = 0; i < batch.RUNS * VEC; ++i) thread_max = fmax(thread_max, values[i]);
      sum *= exponential(old_max - thread_max);
#pragma unroll
      for (int i = 0; i < batch.RUNS * VEC; ++i) sum += exponential(values[i] - thread_max);
      sum.carry();
    });
    const Acc row_max = row.combine(thread_max, greater);
    sum *= exponential(thread_max - row_max);
    return {row_max, row.combine(sum.total(), [](Acc a, Acc b) { return a + b; })};
  }
}
