// Scatter-add and its kin as a segmented reduction: the first update of each target combines them all, in order.
// A thread has one run of one update's row.
//
// SORTED: those updates are neighbours in `sorted`. Otherwise they must be searched for.
// ONTO_ZEROS: the result holds zeros, and so need not be read.
#include "combine.cuh"
#include "compensated.cuh"

constexpr int BATCH = 8;    // Loads in flight, which decide how long a frequent index takes.
constexpr int CARRY = 128;  // Updates between two carries of the compensated sums.

KERNEL(THREADS)
add_updates(const IndexArrays arrays, const T* values, const Update* sorted, Out* out, const Updates updates,
            const Rows rows) {
  pdl_wait();
  Index n = thread_index();
  const auto column = unravel(rows.runs.divmod(n) * VEC, rows.sizes);
  if (n >= updates.count) return;
  values += dot(column, rows.source_strides);
  out += dot(column, rows.target_strides);

  const auto update = [&](Index i) { return SORTED ? sorted[i] : updates.find(arrays, i); };
  const Update own = update(n);
  if (own.target == NO_TARGET) return;
  for (Index i = SORTED && n ? n - 1 : 0; i < n; ++i) {
    if (update(i).target == own.target) return;
  }

  auto result = ONTO_ZEROS ? splat<VEC>(Acc(0)) : load<VEC>(out + own.target);
  const auto first = load<VEC>(values + own.source);
  CompensatedSum<Acc, REDUCTION == SUM> totals[VEC] = {};
#pragma unroll
  for (int c = 0; c < VEC; ++c) totals[c].low = combine(result[c], first[c]);
  for (Index next = n + 1; next < updates.count; next += BATCH) {
    if (SORTED && sorted[next].target != own.target) break;
    Vector<T, VEC> runs[BATCH];
    bool belongs[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const Update other = update(min(next + i, updates.count - 1));
      belongs[i] = other.target == own.target && next + i < updates.count;
      runs[i] = fetch<VEC>(values + (belongs[i] ? other.source : own.source));
    }
#pragma unroll
    for (int c = 0; c < VEC; ++c) {
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (belongs[i]) totals[c].low = combine(totals[c].low, runs[i].get(c));
      }
      if ((next - n - 1 + BATCH) % CARRY == 0) totals[c].carry();
    }
  }
#pragma unroll
  for (int c = 0; c < VEC; ++c) result[c] = totals[c].total();
  store(out + own.target, result);
}
