// Scatter-add and its kin, by atomics or as a segmented reduction, into a result that holds the initial values.
// A thread has one run of one update's row.
//
// T, Out: the types of the values and the result. COLUMN_RANK: a row's coordinates. VEC: values in a run.
// REDUCTION: how values combine. ATOMIC: each thread combines its own run with the result. Otherwise the first update
// of each target combines them all, in order.
// SORTED: those updates are neighbours in `sorted`. Otherwise they must be searched for.
#include "compensated.cuh"
#include "scalar.cuh"
#include "updates.cuh"

enum Reduction { SUM, PROD, AMAX, AMIN };
using Acc = Wide<Out>;

constexpr int BATCH = 8;    // Loads in flight, which decide how long a frequent index takes.
constexpr int CARRY = 128;  // Updates between two carries of the compensated sums.

struct Rows {
  Divisor runs, sizes[COLUMN_RANK];
  Index source_strides[COLUMN_RANK], target_strides[COLUMN_RANK];
};

INLINE Acc combine(Acc a, Acc b) {
  if constexpr (REDUCTION == SUM) return fn::add(a, b);
  else if constexpr (REDUCTION == PROD) return fn::mul(a, b);
  else return REDUCTION == AMAX ? fn::maximum(a, b) : fn::minimum(a, b);
}

// What the hardware has no instruction for is a compare-and-swap loop.
template <class V>
INLINE void combine_atomically(V* target, V value) {
  using Bits = Unsigned<sizeof(V)>;
  if constexpr (REDUCTION == SUM && is_real<V>) {
    atomicAdd(target, value);
  } else if constexpr (REDUCTION == SUM) {
    atomicAdd(reinterpret_cast<Bits*>(target), Bits(value));
  } else {
    Bits* address = reinterpret_cast<Bits*>(target);
    for (Bits seen = __ldcg(address);;) {
      const Bits expected = seen, wanted = bit_cast<Bits>(combine(bit_cast<V>(seen), value));
      if (wanted == expected || (seen = atomicCAS(address, expected, wanted)) == expected) return;
    }
  }
}

template <class V, class Run>
INLINE void update_atomically(V* target, const Run& run) {
  if constexpr (ATOMIC && REDUCTION == SUM && is_same<V, float> && VEC == 4) {
    red_add_v4(target, run.values);
  } else if constexpr (ATOMIC) {
#pragma unroll
    for (int c = 0; c < VEC; ++c) combine_atomically(target + c, V(run[c]));
  }
}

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
  if (ATOMIC) return update_atomically(out + own.target, load<VEC>(values + own.source));
  for (Index i = SORTED && n ? n - 1 : 0; i < n; ++i) {
    if (update(i).target == own.target) return;
  }

  auto result = load<VEC>(out + own.target);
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
