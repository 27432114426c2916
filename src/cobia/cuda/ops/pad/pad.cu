// Padding and rolling. Borders shift the rows off their alignment, so runs follow the result, and loads are narrower.
// They are predicated: a branch for the runs at a border would have most warps wait for memory twice.
//
// T is an integer of the elements' size. DENSE: the result is dense and aligned, or else a run is one element.
// PIECE: elements that no border or end of a row parts, and that one load takes. RUNS: runs a thread.
#include "pad.cuh"

using Piece = Vector<T, PIECE>;
using Run = Vector<Piece, VEC / PIECE>;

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

INLINE Run gather(const T* x, T value, const Params& p, Index first) {
  const Axis& axis = p.axes[LAST];
  const auto at = unravel(first, p.sizes);
  // A row is no shorter than a run, so the run ends in this row or in the next.
  const Row row = source_row(p, at), next = source_row(p, unravel(min(first + VEC, p.count) - 1, p.sizes));
  Run run;
#pragma unroll
  for (int i = 0; i < VEC; i += PIECE) {
    const bool is_next = i && at[LAST] + i >= axis.outputs;
    const Index input = axis.source<LAST>(at[LAST] + i - (is_next ? axis.outputs : 0));
    const Row own = is_next ? next : row;
    const bool exists = MODE != CONSTANT || (own.exists && within(input, axis.inputs));
    run.values[i / PIECE] = exists ? fetch<PIECE>(x + (own.offset + input * row_stride(p))) : bit_cast<Piece>(splat<PIECE>(value));
  }
  return run;
}

KERNEL(THREADS) pad(const T* __restrict__ x, T* __restrict__ y, const int64 value, const Params p) {
  pdl_wait();
  const Index last = (p.count - 1) / VEC * VEC;
  Run runs[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) runs[run] = gather(x, T(value), p, min(run_start<THREADS, RUNS, VEC>(run), last));
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const Index first = run_start<THREADS, RUNS, VEC>(run);
    if constexpr (DENSE) store_before(reinterpret_cast<Piece*>(y), first / PIECE, p.count / PIECE, runs[run]);
    else if (first < p.count) y[dot(unravel(first, p.sizes), p.y_strides)] = runs[run].values[0].values[0];
  }
}
