// Reductions over any dimensions. A team of threads shares each result, and merges by a tree. With
// gridDim.y > 1 several blocks share it too: each writes its partial state, and a second launch merges those.
//
// T, Out: the dtypes. FROM_STATES, TO_STATES: whether x and y hold states instead, of STATE_BYTES each.
// KEPT, REDUCED: how many dimensions of each kind.
// INNER: whether neighbours in memory go into the same result. Either way a thread loads VEC of them at once.
// PEELS: a result is one row, whose ends may lie within a run. The elements there are loaded one by one.
// EVICT_FIRST: whether loads ask for that.
// CHUNK: if a thread has so many loads that one running state would lose digits, how many each takes; else 0.
#include "reduce_states.cuh"

static_assert(sizeof(State) == STATE_BYTES);
constexpr int RESULTS = INNER ? 1 : VEC;  // A thread's.
// An SM holds 1024 threads, so that each may have 64 registers: for its states, and the rest for loads.
constexpr int IN_FLIGHT = FROM_STATES || RESULTS * STATE_BYTES > 32 || KEPT + REDUCED > 3 ? 4 : VEC * sizeof(T) < 4 ? 16 : 8;

// These states pay a division or an exponential for each update, which a short run cannot spread.
constexpr bool BY_BATCH = (KIND == VAR || KIND == LOGSUMEXP) && !FROM_STATES && VEC / RESULTS < 4;

struct Params {
  Index teams, runs;  // `runs` is how many loads make a result.
  Index row, team_bits, part_stride;
  Divisor kept[KEPT], reduced[REDUCED];
  Index x_kept[KEPT], x_reduced[REDUCED], y_kept[KEPT];
};

INLINE auto read(const void* x, Index offset) {
  if constexpr (FROM_STATES) return Pack<State, 1>{static_cast<const State*>(x)[offset]};
  else return fetch<VEC, EVICT_FIRST>(static_cast<const T*>(x) + offset);
}

template <class Run>
INLINE void accumulate(Pack<State, RESULTS>& states, const Run& run, Index position) {
  if constexpr (FROM_STATES) {
    states[0].merge(run[0]);
  } else {
    constexpr int EACH = VEC / RESULTS;
#pragma unroll
    for (int r = 0; r < RESULTS; ++r) {
      Pack<Acc, EACH> values;
#pragma unroll
      for (int i = 0; i < EACH; ++i) values[i] = Acc(run.get(r + i));
      states[r].accumulate(values, Position(position));
    }
  }
}

template <class Run>
INLINE void accumulate_together(Pack<State, RESULTS>& states, const Run (&batch)[IN_FLIGHT]) {
  constexpr int EACH = VEC / RESULTS;
#pragma unroll
  for (int r = 0; r < RESULTS; ++r) {
    Pack<Acc, IN_FLIGHT * EACH> values;
#pragma unroll
    for (int i = 0; i < IN_FLIGHT * EACH; ++i) values[i] = Acc(batch[i / EACH].get(r + i % EACH));
    states[r].accumulate(values, 0);
  }
}

INLINE State shuffle_xor(State state, int mask) {
  unsigned words[(STATE_BYTES + 3) / 4] = {};
  memcpy(words, &state, STATE_BYTES);
#pragma unroll
  for (unsigned& word : words) word = __shfl_xor_sync(~0u, word, mask);
  memcpy(&state, words, STATE_BYTES);
  return state;
}

KERNEL(THREADS, 1024 / THREADS)
reduce(const void* __restrict__ x, void* __restrict__ y, const Statistics statistics, const double divisor, const Params p) {
  pdl_wait();
  // Whichever of the two is contiguous in memory is the one that varies within a warp.
  const int members = 1 << p.team_bits, teams = THREADS >> p.team_bits;
  const int member = INNER ? threadIdx.x % members : threadIdx.x / teams;
  const Index team = Index(blockIdx.x) * teams + Index(INNER ? threadIdx.x / members : threadIdx.x % teams);
  const auto at = unravel(min(team, p.teams - 1), p.kept);
  Index origin = dot(at, p.x_kept);

  auto states = splat<RESULTS>(State::start(0));
  if (KIND == VAR && !FROM_STATES && p.runs) {
    const auto firsts = load<RESULTS>(static_cast<const T*>(x) + origin);
#pragma unroll
    for (int r = 0; r < RESULTS; ++r) states[r] = State::start(Acc(firsts[r]));
  }
  const auto empty = states;

  Index runs = p.runs, head = 0;
  Pack<T, 2> ends = {};
  if constexpr (PEELS) {
    const T* row = static_cast<const T*>(x) + origin;
    head = elements_to_alignment<VEC>(row), runs = (p.row - head) / VEC, origin += head;
    if (member < head) ends[0] = row[member];
    if (head + runs * VEC + member < p.row) ends[1] = row[head + runs * VEC + member];
  }
  const auto accumulate_end = [&](T value, Index position, Index limit) {
    if (!PEELS || blockIdx.y || position >= limit) return;
    auto own = empty[0];  // A state takes its elements in order, but merges in any.
    own.accumulate(Pack<Acc, 1>{Acc(widen(value))}, Position(position));
    states[0].merge(own);
  };

  const Index step = members * Index(gridDim.y);
  // The last batch is as any other but for its predicates: a loop over leftovers would wait for each in turn.
  const auto accumulate_batch = [&](Pack<State, RESULTS>& into, Index run) {
    decltype(read(x, 0)) batch[IN_FLIGHT];
#pragma unroll
    for (int j = 0; j < IN_FLIGHT; ++j) {
      const Index next = run + j * step;
      if (next < runs) batch[j] = read(x, origin + dot(unravel(next, p.reduced), p.x_reduced));
    }
    if constexpr (BY_BATCH) {
      if (run + (IN_FLIGHT - 1) * step < runs) return accumulate_together(into, batch);
    }
#pragma unroll
    for (int j = 0; j < IN_FLIGHT; ++j) {
      if (run + j * step < runs) accumulate(into, batch[j], head + (run + j * step) * (VEC / RESULTS));
    }
  };
  Index run = Index(blockIdx.y) * members + member;
  if constexpr (CHUNK == 0) {
    for (; run < runs; run += IN_FLIGHT * step) accumulate_batch(states, run);
  } else {
    while (run < runs) {
      auto chunk = empty;
      for (int i = 0; i < CHUNK && run < runs; i += IN_FLIGHT, run += IN_FLIGHT * step) accumulate_batch(chunk, run);
#pragma unroll
      for (int r = 0; r < RESULTS; ++r) states[r].merge(chunk[r]);
    }
  }

  accumulate_end(ends[0], member, head);
  accumulate_end(ends[1], head + runs * VEC + member, p.row);

  // A tree: in shared memory between warps, and by shuffles within one.
  const int pitch = INNER ? 1 : teams;
  __shared__ State shared[RESULTS][THREADS];
  int half = members / 2;
  for (; half && half * pitch >= 32; half /= 2) {
    if (member >= half && member < 2 * half) {
#pragma unroll
      for (int r = 0; r < RESULTS; ++r) shared[r][threadIdx.x] = states[r];
    }
    __syncthreads();
    if (member < half) {
#pragma unroll
      for (int r = 0; r < RESULTS; ++r) states[r].merge(shared[r][threadIdx.x + half * pitch]);
    }
  }
  if (member * pitch >= 32) return;
  for (; half; half /= 2) {
#pragma unroll
    for (int r = 0; r < RESULTS; ++r) states[r].merge(shuffle_xor(states[r], half * pitch));
  }

  if (member || team >= p.teams) return;
  const Index offset = Index(blockIdx.y) * p.part_stride + dot(at, p.y_kept);
  Pack<Wide<Out>, RESULTS> results;
#pragma unroll
  for (int r = 0; r < RESULTS; ++r) {
    if constexpr (TO_STATES) static_cast<State*>(y)[offset + r] = states[r];
    else results[r] = finish(states[r], divisor, statistics, offset + r);
  }
  if constexpr (!TO_STATES) store(static_cast<Out*>(y) + offset, results);
}
