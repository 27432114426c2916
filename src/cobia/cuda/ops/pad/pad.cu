// Padding and rolling. Borders shift the rows off their alignment, so runs follow the result, and loads are narrow.
// T is an integer of the elements' size. RUNS: runs a thread, all loaded before any is stored.
#include "pad.cuh"

struct Row {
  Index offset;
  bool exists;  // Or it lies in a constant border.
};

template <int D = 0>
INLINE Row source_row(const Params& p, const Pack<Index, RANK>& at) {
  if constexpr (D == LAST) {
    return {0, true};
  } else {
    const Index input = p.axes[D].source<D>(at[D]);
    const Row rest = source_row<D + 1>(p, at);
    const bool exists = MODE != CONSTANT || !PADDED[D] || within(input, p.axes[D].inputs);
    return {exists ? rest.offset + input * p.x_strides[D] : 0, exists && rest.exists};
  }
}

INLINE Pack<T, VEC> gather(const T* x, T value, const Params& p, Index first) {
  const Axis& axis = p.axes[LAST];
  const auto at = unravel(first, p.sizes);
  const Row row = source_row(p, at);
  const auto exists = [&](Row row, Index input) { return MODE != CONSTANT || (row.exists && within(input, axis.inputs)); };
  auto values = splat<VEC>(value);
  if constexpr (ALIGNED) {
    const Index input = axis.source<LAST>(at[LAST]);
    if (exists(row, input)) values = load<VEC>(x + (row.offset + input * p.x_strides[LAST]));
  } else {
    // A row is no shorter than a run, so the run ends in this row or in the next.
    const Row next = source_row(p, unravel(min(first + VEC, p.count) - 1, p.sizes));
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      const bool is_next = at[LAST] + i >= axis.outputs;
      const Index input = axis.source<LAST>(at[LAST] + i - (is_next ? axis.outputs : 0));
      const Row own = is_next ? next : row;
      if (exists(own, input)) values[i] = x[own.offset + input * p.x_strides[LAST]];
    }
  }
  return values;
}

KERNEL(THREADS) pad(const T* __restrict__ x, T* __restrict__ y, const int64 value, const Params p) {
  pdl_wait();
  const auto start = [](int run) { return ((Index(blockIdx.x) * RUNS + run) * THREADS + Index(threadIdx.x)) * VEC; };
  const Index last = (p.count - 1) / VEC * VEC;
  Pack<T, VEC> runs[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) runs[run] = gather(x, T(value), p, min(start(run), last));
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    if (start(run) <= last) store_run(y, p, start(run), runs[run]);
  }
}
