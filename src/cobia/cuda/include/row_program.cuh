// The parts of a row program: passes of elementwise work over a row, between which a team of threads all-reduces.
// Each pass is a loop over the row's batches.
//
// A row that fits in registers is one batch, and is loaded once. Most of what one pass computes and the next needs is
// then written twice in the source, and the compiler keeps it. A longer row is loaded again in each pass.
//
// ALONG, WARP_ALONG: whether a run, and whether a warp, lies along a row. If not, it lies across neighbouring rows.
// OUTER, INNER: how many coordinates there are of the kind that runs do not lie along, and then of the other.
// TEAM: threads a row. VEC: elements in a run. RUNS: runs in a thread's batch. RESIDENT: whether a row is one batch.
// FULL: whether it then has no run to spare. BLOCKS: how many an SM should hold.
// BY_COLUMN[OPERANDS]: whether the array varies along a row.
// ACCESS[OPERANDS]: FLAT is for a thread that has VEC whole rows, which lie end to end.
// EVICT_FIRST[OPERANDS]: whether its loads ask for that. INPUTS: how many of the operands are read.
// STAGED_BYTES[OPERANDS]: an element's size if the block's rows pass through shared memory, else 0.
// STAGED: whether any do, which needs ALONG.
// PERSISTENT: whether teams take rows in a grid-stride loop, to accumulate column sums in registers.
//
// With gridDim.y > 1 several blocks share a row. There is then one pass, and each block stores partial results.
#pragma once
#include "compensated.cuh"
#include "folds.cuh"
#include "program.cuh"
#include "staging.cuh"

constexpr int TEAMS = THREADS / TEAM, WIDTH = RUNS * VEC;
constexpr int RESULTS = ALONG ? 1 : VEC;  // The rows that a team has at once.
// A warp has LANES members of a team, which are LANE_STEP apart.
constexpr int LANE_STEP = WARP_ALONG ? 1 : TEAMS;
constexpr int LANES = WARP_ALONG ? (TEAM < 32 ? TEAM : 32) : TEAMS < 32 ? 32 / TEAMS : 1;
constexpr int WARPS = TEAM / LANES;

struct Params {
  Index rows, columns;  // Whichever of the two runs lie along counts runs.
  Index part_stride;
  Divisor outer[OUTER], inner[INNER];
};

INLINE Index length(const Params& p) { return p.columns * (ALONG ? VEC : 1); }
INLINE int member() { return WARP_ALONG ? threadIdx.x % TEAM : threadIdx.x / TEAMS; }
INLINE int team_number() { return WARP_ALONG ? threadIdx.x / TEAM : threadIdx.x % TEAMS; }

// A thread's runs of one row. Those beyond the end repeat the last: with a branch around them, the compiler could not
// share work between passes.
struct Batch {
  const Operands& operands;
  const Params& p;
  Index row, first;
  bool has_row;

  INLINE bool has_column(int run) const { return (RESIDENT && (FULL || run + 1 < RUNS)) || first + run * TEAM < p.columns; }

  // Of the ith element, if it exists.
  INLINE Index column(int i) const { return ALONG ? (first + i / VEC * TEAM) * VEC + i % VEC : first + i / VEC * TEAM; }

  template <int I>
  INLINE Pack<Index, COORD_RANK> place(int run) const {
    const Index column = !BY_COLUMN[I] ? 0 : has_column(run) ? first + run * TEAM : p.columns - 1;
    const auto outer = unravel(ALONG ? row : column, p.outer);
    const auto inner = unravel((ALONG ? column : row) * VEC, p.inner);
    Pack<Index, COORD_RANK> at;
#pragma unroll
    for (int d = 0; d < COORD_RANK; ++d) at[d] = d < OUTER ? outer[d] : inner[d - OUTER];
    return at;
  }

  template <int I, class T>
  INLINE Pack<Wide<T>, WIDTH> load() const {
    Pack<Wide<T>, WIDTH> pack;
    const T* data = static_cast<const T*>(operands.data[I]);
    if constexpr (ACCESS[I] == FLAT) {
      const auto rows = fetch<WIDTH>(data + row * WIDTH);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) pack[i] = rows.get(i % VEC * RUNS + i / VEC);
    } else if constexpr (EVICT_FIRST[I]) {
      Vector<T, VEC> runs[RUNS];
#pragma unroll
      for (int run = 0; run < RUNS; ++run) runs[run] = fetch<VEC, true>(data + dot(place<I>(run), operands.strides[I]));
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) pack[i] = runs[i / VEC].get(i % VEC);
    } else {
#pragma unroll
      for (int run = 0; run < RUNS; ++run) operands.read<I, T, VEC>(place<I>(run), pack.values + run * VEC);
    }
    return pack;
  }

  template <int I, class T>
  INLINE void store(const Pack<Wide<T>, WIDTH>& pack) const {
    if constexpr (ACCESS[I] == FLAT) {
      Pack<Wide<T>, WIDTH> rows;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) rows[i % VEC * RUNS + i / VEC] = pack[i];
      if (has_row) ::store(static_cast<T*>(operands.data[I]) + row * WIDTH, rows);
    } else if constexpr (BY_COLUMN[I]) {
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        if (has_row && has_column(run)) operands.write<I, T, VEC>(place<I>(run), pack.values + run * VEC);
      }
    } else if (has_row && member() == 0) {
      operands.write<I, T, RESULTS>(place<I>(0), pack.values, Index(blockIdx.y) * p.part_stride);
    }
  }
};

// The first batch of a row.
struct Row : Batch {
  template <class Visit>
  INLINE void for_each_batch(Visit visit) const {
    if constexpr (RESIDENT) {
      visit(*this);
    } else {
      for (Batch batch = *this; batch.has_column(0); batch.first += Index(gridDim.y) * RUNS * TEAM) visit(batch);
    }
  }
};

template <int I, class T>
struct Input {
  Pack<Wide<T>, WIDTH> resident;

  INLINE explicit Input(const Row& row) {
    if constexpr (RESIDENT) resident = row.load<I, T>();
  }
  INLINE Pack<Wide<T>, WIDTH> of(const Batch& batch) const {
    if constexpr (RESIDENT) return resident;
    else return batch.load<I, T>();
  }
};

// NODE, its number in the program, gives each reduction shared memory of its own.
template <int NODE, class Fold, class V>
struct Reduction {
  CompensatedSum<V, !RESIDENT && is_same<Fold, folds::sum>> own[RESULTS];
  Pack<V, RESULTS> results;

  INLINE Reduction() {
#pragma unroll
    for (int r = 0; r < RESULTS; ++r) own[r] = {Fold::template identity<V>(), 0};
  }

  INLINE void add(const Batch& batch, const Pack<V, WIDTH>& terms) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      if (!batch.has_column(run)) continue;
#pragma unroll
      for (int i = 0; i < VEC; ++i) own[i % RESULTS].low = Fold::combine(own[i % RESULTS].low, terms[run * VEC + i]);
    }
#pragma unroll
    for (int r = 0; r < RESULTS; ++r) own[r].carry();
  }

  // For the ith element of a batch.
  INLINE V operator[](int i) const { return results[i % RESULTS]; }

  INLINE static V& slot(int warp, int r) {
    __shared__ V slots[WARPS][RESULTS][TEAMS];
    return slots[warp][r][team_number()];
  }

  INLINE void reduce_in_warp() {
#pragma unroll
    for (int r = 0; r < RESULTS; ++r) {
      results[r] = fold_lanes<Fold, LANE_STEP * LANES, LANE_STEP>(own[r].total());
      if constexpr (WARPS > 1) {
        if (member() % LANES == 0) slot(member() / LANES, r) = results[r];
      }
    }
  }

  INLINE void reduce_warps() {
#pragma unroll
    for (int r = 0; r < RESULTS; ++r) {
      if constexpr (WARPS > 4 && LANES == 32) {
        results[r] = fold_lanes<Fold, WARPS>(slot(lane() % WARPS, r));
      } else {
        results[r] = slot(0, r);
#pragma unroll
        for (int warp = 1; warp < WARPS; ++warp) results[r] = Fold::combine(results[r], slot(warp, r));
      }
    }
  }
};

// Gives all members the results of a pass, for one barrier.
template <class... Reductions>
INLINE void all_reduce(Reductions&... reductions) {
  (reductions.reduce_in_warp(), ...);
  if constexpr (WARPS > 1) {
    __syncthreads();
    (reductions.reduce_warps(), ...);
  }
}

template <class V>
struct ColumnSum {
  Pack<V, WIDTH> sums = {};

  INLINE void add(const Batch& batch, const Pack<V, WIDTH>& terms) {
    if (!batch.has_row) return;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sums[i] += terms[i];
  }
};

class Team {
  const Operands& arrays;
  const Params& p;
  Stage stage;

  INLINE static Stage stage_of(const Params& p) {
    const Index first = Index(blockIdx.x) * TEAMS;
    return {first, min(p.rows - first, Index(TEAMS))};
  }

  template <int I = 0>
  INLINE void copy_in() {
    if constexpr (STAGED_BYTES[I] > 0) {
      using Element = Unsigned<STAGED_BYTES[I]>;
      Element* array = static_cast<Element*>(arrays.data[I]);
      operands.data[I] = I < INPUTS ? const_cast<Element*>(stage.load(array, length(p))) : stage.reserve(array, length(p));
      operands.strides[I][COORD_RANK - 1] = 1;  // As it was, but now the compiler knows.
    }
    if constexpr (I + 1 < OPERANDS) copy_in<I + 1>();
  }

  template <int I = INPUTS>
  INLINE void copy_out() const {
    if constexpr (STAGED_BYTES[I] > 0) {
      using Element = Unsigned<STAGED_BYTES[I]>;
      stage.store(static_cast<Element*>(arrays.data[I]), static_cast<Element*>(operands.data[I]), length(p));
    }
    if constexpr (I + 1 < OPERANDS) copy_out<I + 1>();
  }

 public:
  Operands operands;  // Those that are staged point to shared memory.

  INLINE Team(const Operands& arrays, const Params& p) : arrays(arrays), p(p), stage(stage_of(p)), operands(arrays) {
    copy_in();
  }

  // Before the first use of a staged input.
  INLINE void wait_for_stage() const { stage.wait(); }

  // A team beyond the last row works on that row again, since it must reach the barriers, and writes nothing.
  template <class Visit>
  INLINE void for_each_row(Visit visit) const {
    const Index first_column = (RESIDENT ? 0 : Index(blockIdx.y) * RUNS * TEAM) + member();
    for (Index first = Index(blockIdx.x) * TEAMS; first < p.rows; first += Index(gridDim.x) * TEAMS) {
      const Index row = first + team_number();
      visit(Row{{operands, p, min(row, p.rows - 1), first_column, row < p.rows}});
      if constexpr (!PERSISTENT) break;
      if constexpr (WARPS > 1) __syncthreads();  // The next row's results take the place of these.
    }
    copy_out();
  }

  // Adds up the teams' sums, in a fixed order, as this block's row of the dense operand I.
  template <int I, class V>
  INLINE void store(const ColumnSum<V>& column_sum) const {
    V(*partials)[TEAM * VEC] = static_cast<V(*)[TEAM * VEC]>(dynamic_shared());
    V* out = static_cast<V*>(operands.data[I]) + Index(blockIdx.x) * p.columns * VEC;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < VEC; ++i) partials[team_number()][member() * VEC + i] = column_sum.sums[run * VEC + i];
      __syncthreads();
      for (int i = threadIdx.x; i < TEAM * VEC && run * TEAM * VEC + i < p.columns * VEC; i += THREADS) {
        V sum = 0;
        for (int each = 0; each < TEAMS; ++each) sum += partials[each][i];
        out[run * TEAM * VEC + i] = sum;
      }
    }
  }
};
