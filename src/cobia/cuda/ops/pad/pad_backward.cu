// The gradient of padding, as a gather: each input sums the outputs that read it, in a fixed order.
#include "compensated.cuh"
#include "pad.cuh"

// Calls visit(row) for each row of outputs that reads the row of inputs at these coordinates.
template <int D = 0, class Visit>
INLINE void for_each_row(const Params& p, const Pack<Index, RANK>& at, const T* row, Visit visit) {
  if constexpr (D == LAST) {
    visit(row);
  } else {
    p.axes[D].for_each_reader<D>(at[D], [&](Index output) { for_each_row<D + 1>(p, at, row + output * p.x_strides[D], visit); });
  }
}

KERNEL(THREADS) pad_backward(const T* __restrict__ x, T* __restrict__ y, const Params p, const Index margin) {
  pdl_wait();
  const Index first = thread_index() * VEC;
  if (first >= p.count) return;
  const Axis& axis = p.axes[LAST];
  const Index stride = p.x_strides[LAST];
  CompensatedSum<Wide<T>, MODE == REPLICATE> sums[VEC] = {};  // Only there can a border's width add up.
  const auto add = [&](int i, Wide<T> term) { sums[i] += term, sums[i].carry(); };

  // Borders read only within `margin` of a row's ends. So many runs keep clear of that.
  const Index inner_runs = max(axis.inputs - 2 * margin - VEC + 1, Index(0));
  for (Index start = 0; start < VEC && first + start < p.count;) {
    const auto at = unravel(first + start, p.sizes);
    const Index column = at[LAST] - start;  // Of the run's first element, as seen from this row.
    for_each_row(p, at, x, [&](const T* row) {
      if constexpr (ALIGNED) {
        const auto terms = load<VEC>(row + column * stride);
#pragma unroll
        for (int i = 0; i < VEC; ++i) add(i, terms[i]);
      } else if (within(column - margin, inner_runs)) {
#pragma unroll
        for (int i = 0; i < VEC; ++i) add(i, widen(row[(column + axis.before + i) * stride]));
      } else {
#pragma unroll
        for (int i = 0; i < VEC; ++i) {
          if (!within(column + i, axis.inputs)) continue;
          axis.for_each_reader<LAST>(column + i, [&](Index output) { add(i, widen(row[output * stride])); });
        }
      }
    });
    start = axis.inputs - column;
  }
  Pack<Wide<T>, VEC> totals;
#pragma unroll
  for (int i = 0; i < VEC; ++i) totals[i] = sums[i].total();
  store_run(y, p, first, totals);
}
