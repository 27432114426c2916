// Runs a program over a box of positions, with one operand reached through index arrays.
//
// The indices are simply the first coordinates of the program's elements, along which only that operand moves.
// TABLE: which operand it is: an input for a gather, the output for a scatter.
// VEC: elements in a run, which share their indices. RUNS: runs a thread, all loaded before any is used.
#include "lookup.cuh"
#include "program.cuh"

struct IndexedAccessor {
  static constexpr int WIDTH = VEC * RUNS;
  const Operands& operands;
  Pack<Index, COORD_RANK> at[RUNS];
  bool inside[RUNS], valid[RUNS];

  template <int I, class T>
  INLINE Pack<Wide<T>, WIDTH> load() const {
    auto pack = splat<WIDTH>(Wide<T>(0));
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      if (I != TABLE || valid[run]) operands.read<I, T, VEC>(at[run], pack.values + run * VEC);
    }
    return pack;
  }

  template <int I, class T>
  INLINE void store(const Pack<Wide<T>, WIDTH>& pack) const {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const bool wanted = inside[run] && (I != TABLE || valid[run]);
      if (wanted) operands.write<I, T, VEC>(at[run], pack.values + run * VEC);
    }
  }
};

KERNEL(THREADS)
indexed(const IndexArrays arrays, const Operands operands, const Lookup lookup, const Index count) {
  pdl_wait();
  if (run_start<THREADS, RUNS, VEC>(0) >= count) return;
  IndexedAccessor accessor{operands};
  Pack<Int, INDICES> given[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const Index start = run_start<THREADS, RUNS, VEC>(run);
    const auto position = unravel(min(start, count - VEC), lookup.sizes);  // A redundant load beats a branch.
    accessor.inside[run] = start < count;
    given[run] = lookup.read(arrays, position);
#pragma unroll
    for (int d = 0; d < RANK; ++d) accessor.at[run][INDICES + d] = position[d];
  }
#pragma unroll
  for (int run = 0; run < RUNS; ++run) accessor.valid[run] = lookup.check(given[run], accessor.at[run].values);
  program(accessor);
}
