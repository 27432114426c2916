// Scatter-add and its kin by atomics. A thread has one run of each of ITEMS consecutive updates, all loaded before any
// is used. Neighbours with one target, such as a sentence's padding or its token types, are combined in registers.
//
// Rows are cut into gridDim.y slabs of `rows.runs`. Those run one after another, so that the part of the result that
// the atomics reach can stay in L2.
#include "combine.cuh"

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

template <class V, int N>
INLINE void combine_run(V* target, const Pack<V, N>& run) {
  if constexpr (REDUCTION == SUM && is_same<V, float> && N > 1) {
    red_add<N>(target, run.values);
  } else {
#pragma unroll
    for (int c = 0; c < N; ++c) combine_atomically(target + c, run[c]);
  }
}

KERNEL(THREADS)
atomic_updates(const IndexArrays arrays, const T* __restrict__ values, Out* out, const Updates updates,
               const Rows rows) {
  pdl_wait();
  Index group = thread_index(), targets[ITEMS];
  const auto column = unravel((Index(blockIdx.y) * rows.runs.value + rows.runs.divmod(group)) * VEC, rows.sizes);
  Vector<T, VEC> runs[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const Index n = group * ITEMS + i;
    const Update update = updates.find(arrays, min(n, updates.count - 1));  // A redundant load beats a branch.
    runs[i] = fetch<VEC>(values + update.source + dot(column, rows.source_strides));
    const bool exists = n < updates.count && update.target != NO_TARGET;
    targets[i] = exists ? update.target + dot(column, rows.target_strides) : NO_TARGET;
  }
  Pack<Out, VEC> pending;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const bool continues = i > 0 && targets[i] == targets[i - 1];
#pragma unroll
    for (int c = 0; c < VEC; ++c) pending[c] = continues ? combine(pending[c], Out(runs[i].get(c))) : Out(runs[i].get(c));
    const bool is_last = i + 1 == ITEMS || targets[i] != targets[i + 1];
    if (is_last && targets[i] != NO_TARGET) combine_run(out + targets[i], pending);
  }
}
