// Row-wise reductions: a team of threads takes each row, and all-reduces by warp shuffles and shared memory.
//
// T: the dtype. ARRAYS: how many operands there are. OUTER: dimensions besides the row's.
// TEAM: threads a row. VEC: elements in a run, which is one load.
// REG_RUNS: runs a thread, which stay in registers; 0 if rows are too wide, and are reread at each pass.
// SMEM_RUNS: so many runs of a wider row are cached in shared memory after the first pass.
// FULL_RUNS: so many of those every thread has.
// PEELS: rows are not aligned, but all arrays' alike. Runs start at the first aligned element, and the elements before
// and after them, the row's edges, are accessed one by one.
// EVICT_FIRST: whether loads ask for that. Only a kernel that reads a row once may have it.
// ALONG: whether a warp lies along a row; if not, it lies across neighbouring rows.
#pragma once
#include "compensated.cuh"
#include "lanes.cuh"
#include "scalar.cuh"

using Acc = Wide<T>;
using RowSum = CompensatedSum<Acc, REG_RUNS == 0>;
constexpr int TEAMS = THREADS / TEAM;
constexpr int EDGES = PEELS ? (2 * VEC + TEAM - 1) / TEAM : 0;  // A thread's.

struct Params {
  void* data[ARRAYS];
  double epsilon;
  Index rows, runs, length;  // A row's length, in whole runs and in elements.
  Divisor outer[OUTER];
  Index strides[ARRAYS][OUTER + 1];  // The last is from one run to the next.
};

// One of a thread's elements.
struct At {
  int slot;  // Which of its runs.
  Index run;
  int i;
  bool first;  // Whether this is the first pass over the row.
  bool edge;   // Then `slot` counts edges, and `run` counts elements from the first run.
};

// Which of the shared-memory caches, of SMEM_RUNS runs each, an operand uses.
struct SmemCache {
  int number;
};

INLINE int member() { return ALONG ? threadIdx.x % TEAM : threadIdx.x / TEAMS; }
INLINE int team() { return ALONG ? threadIdx.x / TEAM : threadIdx.x % TEAMS; }
INLINE Index first_row() { return Index(blockIdx.x) * TEAMS + team(); }

// N of a thread's runs, whose loads can all be in flight together; or one element of an edge.
template <int N, bool EDGE = false>
struct Batch {
  static constexpr int RUNS = N, WIDTH = EDGE ? 1 : VEC;
  At start;

  INLINE At at(int n, int i = 0) const { return {start.slot, start.run + n * TEAM, i, start.first, EDGE}; }

  template <class Term>
  INLINE Pack<Acc, N * WIDTH> values(Term term) const {
    Pack<Acc, N * WIDTH> found;
#pragma unroll
    for (int i = 0; i < N * WIDTH; ++i) found[i] = term(at(i / WIDTH, i % WIDTH));
    return found;
  }
};

class Row {
 public:
  // A team beyond the last row works on that row again, since it must reach the barriers, and writes nothing.
  const Params* p;
  bool exists;
  int head = 0;  // Elements before the first run.

  INLINE Row(const Params& p, Index index)
      : p(&p), exists(index < p.rows), at(unravel(min(index, p.rows - 1), p.outer)) {
    if constexpr (PEELS) head = elements_to_alignment<VEC>(start<0, T>());
  }

  // Where this row starts in operand A.
  template <int A, class E>
  INLINE E* start() const { return static_cast<E*>(p->data[A]) + dot(at, p->strides[A]); }
  template <int A>
  INLINE Index step() const { return VEC > 1 ? VEC : p->strides[A][OUTER]; }
  INLINE Acc length() const { return Acc(p->length); }
  INLINE Index runs() const { return PEELS ? (p->length - head) / VEC : p->runs; }

  template <class Visit>
  INLINE void for_each_edge(Visit visit) const {
#pragma unroll
    for (int slot = 0; slot < EDGES; ++slot) {
      const int n = member() + slot * TEAM - VEC;
      const Index place = n < 0 ? n : runs() * VEC + n;
      if (within(head + place, p->length)) visit(Batch<1, true>{{slot, place}});
    }
  }

  // A pass: calls visit(batch) for all of the thread's runs.
  template <class Visit>
  INLINE void for_each_batch(Visit visit) const {
    if constexpr (REG_RUNS > 0) {
#pragma unroll
      for (int slot = 0; slot < REG_RUNS; ++slot) {
        if (slot < FULL_RUNS || member() + slot * TEAM < runs()) visit(Batch<1>{{slot, member() + slot * TEAM}});
      }
    } else {
      Index run = member();
      take_batches<VEC < 4 ? 16 / VEC : 4>(run, visit);
      first_pass = false;
    }
    for_each_edge(visit);
  }

  template <class Visit>
  INLINE void for_each(Visit visit) const {
    for_each_batch([&](auto batch) {
#pragma unroll
      for (int i = 0; i < batch.RUNS * batch.WIDTH; ++i) visit(batch.at(i / batch.WIDTH, i % batch.WIDTH));
    });
  }

  // Folds term(at) over the row. The whole team gets the result.
  template <class Fold, class Term>
  INLINE Acc reduce(Acc start, Fold fold, Term term) const {
    Acc result = start;
    for_each([&](At at) { result = fold(result, term(at)); });
    return combine(result, fold);
  }

  // Folds one value from each member.
  template <class Fold>
  INLINE static Acc combine(Acc value, Fold fold) { return all_reduce(splat<1>(value), fold)[0]; }

  template <class Term>
  INLINE Acc sum(Term term) const { return sums(term)[0]; }

  // Several sums for one barrier.
  template <class... Terms>
  INLINE auto sums(Terms... terms) const {
    constexpr int N = sizeof...(Terms);
    RowSum own[N] = {};
    for_each([&](At at) {
      const Acc values[N] = {terms(at)...};
#pragma unroll
      for (int n = 0; n < N; ++n) {
        own[n] += values[n];
        if (at.i == VEC - 1) own[n].carry();
      }
    });
    Pack<Acc, N> totals;
#pragma unroll
    for (int n = 0; n < N; ++n) totals[n] = own[n].total();
    return all_reduce(totals, [](Acc a, Acc b) { return a + b; });
  }

  // Writes term(at) to operand A.
  template <int A, class E = T, class Term>
  INLINE void write(Term term) const {
    if (!exists) return;
    for_each_batch([&](auto batch) {
      const auto values = batch.values(term);  // A load could not move above a store.
#pragma unroll
      for (int n = 0; n < batch.RUNS; ++n) {
        const At at = batch.at(n);
        store<decltype(batch)::WIDTH>(start<A, E>() + (head + at.run * (at.edge ? 1 : step<A>())), values.values + n * VEC);
      }
    });
  }

  // Writes the row's one value to operand A, unless A is -1.
  template <int A>
  INLINE void write_scalar(Acc value) const {
    if constexpr (A >= 0) {
      if (exists && !member()) *start<A, Acc>() = value;
    }
  }

 private:
  Pack<Index, OUTER> at;
  mutable bool first_pass = true;

  // Batches of N while there are that many runs left, and then smaller ones.
  template <int N, class Visit>
  INLINE void take_batches(Index& run, Visit visit) const {
#pragma unroll 1
    for (; run + (N - 1) * TEAM < runs(); run += N * TEAM) visit(Batch<N>{{0, run, 0, first_pass}});
    if constexpr (N > 1) take_batches<N / 2>(run, visit);
  }

  template <int LANES, int N, class Fold>
  INLINE static Pack<Acc, N> among_lanes(Pack<Acc, N> values, Fold fold) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = reduce_lanes<LANES>(values[i], fold);
    return values;
  }

  // Combines the members' values: by shuffles within a warp, and through shared memory between warps.
  template <int N, class Fold>
  INLINE static Pack<Acc, N> all_reduce(Pack<Acc, N> values, Fold fold) {
    constexpr int LANES = !ALONG ? 1 : TEAM < 32 ? TEAM : 32, PARTS = TEAM / LANES;
    values = among_lanes<LANES>(values, fold);
    if constexpr (PARTS > 1) {
      __shared__ Pack<Acc, N> parts[PARTS][TEAMS];
      if (member() % LANES == 0) parts[member() / LANES][team()] = values;
      __syncthreads();  // Each call has an array of its own, so only a loop needs a second barrier.
      if constexpr (ALONG && PARTS > 4) return among_lanes<PARTS>(parts[member() % PARTS][team()], fold);
      values = parts[0][team()];
#pragma unroll
      for (int i = N; i < PARTS * N; ++i) values[i % N] = fold(values[i % N], parts[i / N][team()][i % N]);
    }
    return values;
  }
};

// A thread's fragment of a row of operand A. With PRELOAD it is loaded at once, and else where it is used.
template <int A, class E = T, bool PRELOAD = (REG_RUNS > 0)>
class Fragment {
  const E* data;
  Vector<E, VEC>* cache = nullptr;
  bool has_cache = false;
  Index step;
  mutable Vector<E, VEC> registers[PRELOAD ? REG_RUNS : 1];
  E edges[PEELS ? EDGES : 1];

 public:
  INLINE explicit Fragment(const Row& row, Acc = 0) : data(row.start<A, const E>() + row.head), step(row.step<A>()) {
    const auto preload = [&](auto batch) {
      const At at = batch.at(0);
      if (at.edge) edges[at.slot] = data[at.run];
      else registers[at.slot] = fetch<VEC, EVICT_FIRST>(data + at.run * step);
    };
    if constexpr (PRELOAD) row.for_each_batch(preload);
    else row.for_each_edge(preload);
  }
  // For an operand that the first pass reads, and later ones again. No thread reads another's runs.
  INLINE Fragment(const Row& row, SmemCache which) : Fragment(row) {
    has_cache = SMEM_RUNS > 0;
    if constexpr (SMEM_RUNS > 0) cache = static_cast<Vector<E, VEC>*>(dynamic_shared()) + which.number * SMEM_RUNS;
  }
  // A run's elements must be asked for in order.
  INLINE Acc operator[](At at) const {
    if (at.edge) return widen(edges[at.slot]);
    if constexpr (!PRELOAD && EVICT_FIRST) {
      if (at.i == 0) registers[0] = fetch<VEC, true>(data + at.run * step);
    } else if (!PRELOAD && at.i == 0) {
      const bool cached = has_cache && at.run < SMEM_RUNS;
      const auto* source = reinterpret_cast<const Vector<E, VEC>*>(data + at.run * step);
      registers[0] = *(cached && !at.first ? cache + at.run : source);
      if (cached && at.first) cache[at.run] = registers[0];
    }
    return registers[PRELOAD ? at.slot : 0].get(at.i);
  }
};

// An operand that is absent has one value throughout.
template <class E, bool PRELOAD>
class Fragment<-1, E, PRELOAD> {
  Acc value;

 public:
  INLINE Fragment(const Row&, Acc value) : value(value) {}
  INLINE Acc operator[](At) const { return value; }
};
