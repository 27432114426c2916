// The gradient of padding, as a gather: each input sums the outputs that read it, in a fixed order.
//
// A thread has RUNS runs of one row, which the row's other threads interleave. So it finds the rows that read it once.
// `sizes[LAST]` and `count` are of threads. ALIGNED: rows have no borders, and one access loads a run.
// LONG_ROWS: most warps have no input within `margin` of a row's ends, where the borders read.
#include "compensated.cuh"
#include "pad.cuh"

// Calls visit(row) for each row of outputs that reads the row of inputs at these coordinates.
template <int D = 0, class Visit>
INLINE void for_each_row(const Params& p, const Pack<Index, RANK>& at, const T* row, Visit visit) {
  if constexpr (D == LAST) {
    visit(row);
  } else if constexpr (!PADDED[D]) {
    for_each_row<D + 1>(p, at, row + at[D] * p.x_strides[D], visit);
  } else {
    const Readers readers = p.axes[D].readers(at[D]);
#pragma unroll 1
    for (Index n = readers.has_own ? -1 : 0; n < readers.others; ++n) {
      for_each_row<D + 1>(p, at, row + (n < 0 ? readers.own : readers.other(n)) * p.x_strides[D], visit);
    }
  }
}

// Left alone, the compiler keeps every element's readers in registers, and an SM holds three blocks.
KERNEL(THREADS, 4) pad_backward(const T* __restrict__ x, T* __restrict__ y, const Params p, const Index margin) {
  pdl_wait();
  if (thread_index() >= p.count) return;
  const Axis& axis = p.axes[LAST];
  const Index stride = row_stride(p);
  auto at = unravel(thread_index(), p.sizes);
  const Index place = at[LAST];
  const auto start = [&](int run) { return (place + run * p.sizes[LAST].value) * VEC; };
  const auto column = [&](int i) { return min(start(i / VEC), axis.inputs - VEC) + i % VEC; };

  constexpr int WIDTH = RUNS * VEC;
  CompensatedSum<Wide<T>, MODE == REPLICATE> sums[WIDTH] = {};  // Only there can a border's width add up.
  bool is_inner = LONG_ROWS;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) is_inner &= start(run) >= margin && start(run) + VEC <= axis.inputs - margin;
  for_each_row(p, at, x, [&](const T* row) {
    Pack<Wide<T>, WIDTH> terms;
    bool has_more = false;
    if constexpr (!PADDED[LAST]) {
#pragma unroll
      for (int i = 0; i < WIDTH; i += VEC) read_run<ALIGNED ? VECTOR : STRIDED, VEC>(row + column(i) * stride, stride, terms.values + i);
    } else if (is_inner) {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) terms[i] = widen(row[(start(i / VEC) + i % VEC + axis.before) * stride]);
    } else {
      // Few inputs have over two readers in a row. Those two are predicated, so that all the loads are in flight at once.
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        const Readers readers = axis.readers(column(i));
        const T own = readers.has_own ? row[readers.own * stride] : T{};
        const T other = readers.others > 0 ? row[readers.other(0) * stride] : T{};
        terms[i] = widen(own) + widen(other);
        has_more |= readers.others > 1;
      }
    }
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sums[i] += terms[i], sums[i].carry();
    if (!has_more) return;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const Readers readers = axis.readers(column(i));
#pragma unroll 1
      for (Index n = 1; n < readers.others; ++n) sums[i] += widen(row[readers.other(n) * stride]), sums[i].carry();
    }
  });
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    Pack<Wide<T>, VEC> totals;
#pragma unroll
    for (int i = 0; i < VEC; ++i) totals[i] = sums[run * VEC + i].total();
    at[LAST] = start(run);
    if (start(run) < axis.inputs) store(y + dot(at, p.y_strides), totals);
  }
}
