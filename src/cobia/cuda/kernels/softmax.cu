// Softmax or, with LOG, its logarithm. With two inputs, the result and its cotangent, it gives the gradient.
#include "rows.cuh"

// The quick form errs by 1e-6, which 16-bit results cannot show.
INLINE Acc exponential(Acc x) {
  if constexpr (is_16_bit<T>) return __expf(x);
  else return exp(x);
}

KERNEL(THREADS) softmax(const Params p) {
  await_turn();
  const Row row(p, first_row());
  if constexpr (ARRAYS == 2) {
    const Share<0> x(row, Shelf{0});
    const Acc top = row.reduce(-infinity<Acc>(), [](Acc a, Acc b) { return fmax(a, b); }, [&](At at) { return x[at]; });
    const Acc total = row.sum([&](At at) { return exponential(x[at] - top); });
    const Acc scale = LOG ? log(total) : 1 / total;
    row.write<1>([&](At at) { return LOG ? x[at] - top - scale : exponential(x[at] - top) * scale; });
  } else {
    const Share<0> y(row, Shelf{0});
    const Share<1> dy(row, Shelf{1});
    const Acc total = row.sum([&](At at) { return LOG ? dy[at] : y[at] * dy[at]; });
    row.write<ARRAYS - 1>([&](At at) { return LOG ? dy[at] - exponential(y[at]) * total : y[at] * (dy[at] - total); });
  }
}
