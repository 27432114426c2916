// Runs a program over a box of positions, with one operand reached through index arrays.
//
// The indices are simply the first coordinates of the program's elements, along which only that operand moves.
// TABLE: which operand it is: an input for a gather, the output for a scatter.
// VEC: elements in a run, which share their indices. RUNS: runs a thread, all loaded before any is used.
// RAGGED: a run of a gather follows the dense output instead. So it may end in the next row, which has other indices.
#include "lookup.cuh"
#include "program.cuh"

constexpr int LAST = COORD_RANK - 1, ENDS = RAGGED ? 2 : 1;

struct IndexedAccessor {
  static constexpr int WIDTH = VEC * RUNS;
  const Operands& operands;
  Index count, row;
  Pack<Index, COORD_RANK> at[RUNS][ENDS];  // Of each run's first element, and of its last.
  bool valid[RUNS][ENDS];

  INLINE static Index start(int run) { return run_start<THREADS, RUNS, VEC>(run); }

  template <int I, class T>
  INLINE void read_from_two_rows(int run, Wide<T>* values) const {
    const Index* strides = operands.strides[I];
    const auto &head = at[run][0], &tail = at[run][ENDS - 1];
    const TwoRows<VEC> rows = {dot(head, strides), dot(tail, strides), strides[LAST], row - head[LAST]};
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      if (I == TABLE && !(rows.is_in_first(i) ? valid[run][0] : valid[run][ENDS - 1])) continue;
      values[i] = widen(static_cast<const T*>(operands.data[I])[rows.offset(i)]);
    }
  }

  template <int I, class T>
  INLINE Pack<Wide<T>, WIDTH> load() const {
    auto pack = splat<WIDTH>(Wide<T>(0));
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      if constexpr (RAGGED) read_from_two_rows<I, T>(run, pack.values + run * VEC);
      else if (I != TABLE || valid[run][0]) operands.read<I, T, VEC>(at[run][0], pack.values + run * VEC);
    }
    return pack;
  }

  template <int I, class T>
  INLINE void store(const Pack<Wide<T>, WIDTH>& pack) const {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const Wide<T>* values = pack.values + run * VEC;
      if (start(run) >= count) return;
      if constexpr (!RAGGED) {
        if (I != TABLE || valid[run][0]) operands.write<I, T, VEC>(at[run][0], values);
      } else if (start(run) + VEC <= count) {
        ::store<VEC>(static_cast<T*>(operands.data[I]) + start(run), values);
      } else {  // The last run was moved back to end with the array.
#pragma unroll
        for (int i = 1; i < VEC; ++i) {
          if (count - VEC + i >= start(run)) static_cast<T*>(operands.data[I])[count - VEC + i] = narrow<T>(values[i]);
        }
      }
    }
  }
};

KERNEL(THREADS)
indexed(const IndexArrays arrays, const Operands operands, const Lookup lookup, const Index count) {
  pdl_wait();
  IndexedAccessor accessor{operands, count, lookup.sizes[RANK - 1].value};
  if (accessor.start(0) >= count) return;
  Pack<Int, INDICES> given[RUNS][ENDS];
#pragma unroll
  for (int n = 0; n < RUNS * ENDS; ++n) {
    const int run = n / ENDS, end = n % ENDS;
    // A redundant load beats a branch.
    const auto position = unravel(min(accessor.start(run), count - VEC) + end * (VEC - 1), lookup.sizes);
    given[run][end] = lookup.read(arrays, position);
#pragma unroll
    for (int d = 0; d < RANK; ++d) accessor.at[run][end][INDICES + d] = position[d];
  }
#pragma unroll
  for (int n = 0; n < RUNS * ENDS; ++n) {
    const int run = n / ENDS, end = n % ENDS;
    accessor.valid[run][end] = lookup.check(given[run][end], accessor.at[run][end].values);
  }
  program(accessor);
}
