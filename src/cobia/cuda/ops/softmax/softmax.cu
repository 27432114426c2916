// Softmax or, with LOG, its logarithm. With two inputs, the result and its cotangent, it gives the gradient.
#include "rows.cuh"

// The quick form errs by 1e-6, which 16-bit results cannot show.
INLINE Acc exponential(Acc x) {
  if constexpr (is_16_bit<T>) return exp2_approx(float(x) * 1.44269504f);
  else return exp(x);
}

// The greatest element, and the total of exp(x - top).
struct Spread {
  Acc top, total;
};

INLINE Spread spread_of(const Row& row, const Share<0>& x) {
  const auto greater = [](Acc a, Acc b) { return fmax(a, b); };
  if constexpr (HELD > 0) {
    const Acc top = row.reduce(-infinity<Acc>(), greater, [&](At at) { return x[at]; });
    return {top, row.sum([&](At at) { return exponential(x[at] - top); })};
  } else {
    // One pass, whose arithmetic hides behind its loads. The peak starts finite, so that -inf - peak is no NaN.
    Acc peak = Acc(sizeof(Acc) == 8 ? -0x1.fffffffffffffp1023 : -0x1.fffffep127), sum = 0;
    row.for_each_run([&](At start) {
      const auto values = run_of(start, [&](At at) { return x[at]; });
      const Acc old = peak;
#pragma unroll
      for (int i = 0; i < VEC; ++i) peak = fmax(peak, values[i]);
      sum *= exponential(old - peak);
#pragma unroll
      for (int i = 0; i < VEC; ++i) sum += exponential(values[i] - peak);
    });
    const Acc top = row.combine(peak, greater);
    return {top, row.combine(sum * exponential(peak - top), [](Acc a, Acc b) { return a + b; })};
  }
}

KERNEL(THREADS) softmax(const Params p) {
  pdl_wait();
  const Row row(p, first_row());
  if constexpr (ARRAYS == 2) {
    const Share<0> x(row, Shelf{0});
    const Spread spread = spread_of(row, x);
    const Acc top = spread.top, scale = LOG ? log(spread.total) : 1 / spread.total;
    row.write<1>([&](At at) { return LOG ? x[at] - top - scale : exponential(x[at] - top) * scale; });
  } else {
    const Share<1> dy(row, Shelf{0});
    const Share<0> y = LOG ? Share<0>(row) : Share<0>(row, Shelf{1});
    const Acc total = row.sum([&](At at) { return LOG ? dy[at] : y[at] * dy[at]; });
    row.write<ARRAYS - 1>([&](At at) { return LOG ? dy[at] - exponential(y[at]) * total : y[at] * (dy[at] - total); });
  }
}
