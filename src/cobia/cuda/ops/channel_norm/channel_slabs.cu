// A norm with one read of its input. A slab is a tile of whole groups of one sample. The blocks of a cluster share its
// positions, and keep their shares in shared memory. They exchange partial states through distributed shared memory,
// and then run the elementwise program on what they have kept.
//
// A block is `rows` threads deep in positions, and `lanes` wide in columns. A column is a channel, unless FOLDED: then
// each channel is `plane` neighbouring columns, so that runs can cross the ends of small, odd planes.
//
// VEC: elements in a run. ACROSS: runs lie across columns. Else they lie along positions, which count runs.
// ACCESS[OPERANDS]: how a run lies in each array. SPLAT marks those that have one entry a channel.
// INPUTS: so many operands come first, and are not written. SOURCES[]: the operand behind each input of the program.
#include "channel_norm.cuh"
#include "program.cuh"
#include "ptx_sm90.cuh"

constexpr bool HAS_CLUSTERS = __CUDA_ARCH__ >= 900;
constexpr int WIDTH = ACROSS ? VEC : 1;  // Columns a thread.
constexpr int KEPT = GRADIENT ? 2 : 1;   // The first operands: x and dy.
constexpr int WARP = 32;
constexpr int SUMS_UNROLLED = sizeof(T) * VEC == 16 ? 1 : 4;

using Run = Vector<T, VEC>;
struct alignas(WIDTH * sizeof(State) % 16 ? 8 : 16) AlignedStates {
  Pack<State, WIDTH> states;
};

// How teams merge a matrix of states: each takes all `lines` of `span` neighbouring columns.
struct Boxes {
  Divisor span, team;  // The team is a power of two, up to a warp.
  Index lines;
};

struct Params {
  Number numbers[NUMBERS];
  Index run_steps[OPERANDS];  // Within a run.
  Divisor grid[3];            // Samples, tiles, and the blocks of a cluster.
  Divisor rows, lanes;
  Index tile, share;              // A block's channels and positions.
  Boxes of_channels, of_groups;   // The spans are the plane and the group's width.
  Index partials, inbox, entries, runs;  // Where each starts in shared memory, after an mbarrier.
};

template <int I>
struct Constant {
  static constexpr int value = I;
};

template <int COUNT, class Visit>
INLINE void for_each_constant(Visit visit) {
  if constexpr (COUNT > 0) {
    for_each_constant<COUNT - 1>(visit);
    visit(Constant<COUNT - 1>{});
  }
}

template <class V>
INLINE V* shared_at(Index offset) { return reinterpret_cast<V*>(static_cast<char*>(dynamic_shared()) + offset); }

using Additive = decltype(shifted(State{}, 0));

template <class Shuffle>
INLINE ShiftedSums shuffled(const ShiftedSums& s, Shuffle shuffle) {
  return {shuffle(s.count), shuffle(s.first), shuffle(s.second)};
}
template <class Shuffle>
INLINE Sums shuffled(const Sums& s, Shuffle shuffle) { return {shuffle(s.dy), shuffle(s.dy_xhat)}; }

// Within each `span` lanes of a warp, the first `period` get the merged states of all that are a multiple of it apart.
// `leader` is the caller's such lane.
template <class S>
INLINE void merge_lanes(Pack<S, WIDTH>& states, int leader, int period, int span) {
  Pack<Acc, WIDTH> centres = {};
  Pack<decltype(shifted(S{}, 0)), WIDTH> sums;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    if constexpr (!GRADIENT) centres[i] = __shfl_sync(~0u, centre_of(states[i]), leader);
    sums[i] = shifted(states[i], centres[i]);
  }
#pragma unroll 1
  for (int distance = period; distance < span; distance *= 2) {
    const bool is_inside = (threadIdx.x & (span - 1)) + distance < span;
#pragma unroll
    for (int i = WIDTH - 1; i >= 0; --i) {
      if constexpr (!GRADIENT) sums[i].count = sums[0].count;  // As they all are, so one shuffle serves.
      const auto other = shuffled(sums[i], [&](Acc value) { return __shfl_down_sync(~0u, value, distance); });
      if (is_inside) sums[i].merge(other);
    }
  }
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    if constexpr (!GRADIENT) sums[i].count = sums[0].count;
    states[i] = unshifted(sums[i], centres[i]);
  }
}

// Calls `take(box, member, total)` in each member of the team that has merged `state(line, column)` over a box.
template <class Source, class Take>
INLINE void merge_boxes(const Boxes& boxes, int columns, Source state, Take take) {
  const int team = boxes.team.value, span = boxes.span.value;
  const int box = boxes.team.divide(threadIdx.x), member = threadIdx.x & (team - 1), first = box * span;
  const bool exists = first < columns;
  if (!__any_sync(~0u, exists)) return;
  const Acc centre = exists ? centre_of(state(0, first)) : 0;
  Additive sums = {};
#pragma unroll 1
  for (int k = member; exists && k < boxes.lines * span; k += team) {
    Index line = k;
    const int column = first + boxes.span.divmod(line);
    sums.merge(shifted(state(int(line), column), centre));
  }
#pragma unroll 1
  for (int distance = 1; distance < team; distance *= 2) {
    sums.merge(shuffled(sums, [&](Acc value) { return __shfl_xor_sync(~0u, value, distance); }));
  }
  if (exists) take(box, member, unshifted(sums, centre));
}

// A block's part of its slab, and a thread's part of that.
struct Slab {
  const Arrays& a;
  const Params& p;
  Index sample, start;  // The latter is the tile's first channel.
  int rank, ranks, channels;
  int row, column;
  Index first;  // The thread's first position. The others follow `rows` apart,
  int steps;    // so many in all.

  INLINE Slab(const Arrays& a, const Params& p) : a(a), p(p), ranks(p.grid[2].value) {
    const auto block = unravel(Index(blockIdx.x), p.grid);
    sample = block[0], start = block[1] * p.tile, rank = block[2];
    channels = min(p.tile, a.channels - start);
    Index outer = threadIdx.x;
    const Index inner = (ACROSS ? p.lanes : p.rows).divmod(outer);
    row = ACROSS ? outer : inner, column = (ACROSS ? inner : outer) * WIDTH;
    first = rank * p.share + row;
    const Index left = min((rank + 1) * p.share, a.positions) - first;
    const bool has_work = row < p.rows.value && column < channels * plane() && left > 0;
    steps = has_work ? p.rows.divide(left - 1) + 1 : 0;
  }

  INLINE int plane() const { return FOLDED ? p.of_channels.span.value : 1; }

  // The thread's run at a step, in an array or in shared memory. No other thread touches the latter.
  template <int I>
  INLINE TypeOf<I>* run_in(int step) const {
    const Index origin = sample * a.strides[I][0] + (start * plane() + column) * a.strides[I][1];
    return static_cast<TypeOf<I>*>(a.data[I]) + (origin + a.offset<I>(first + step * p.rows.value));
  }
  template <int I>
  INLINE auto fetch_from(int step) const { return fetch_run<VEC, ACCESS[I] == VECTOR>(run_in<I>(step), p.run_steps[I]); }
  INLINE Run& kept(int operand, int step) const {
    return shared_at<Run>(p.runs)[(step * KEPT + operand) * THREADS + threadIdx.x];
  }

  // The block's copy of an operand's entry for a channel of the tile.
  INLINE Acc& entry(int operand, int channel) const { return shared_at<Acc>(p.entries)[operand * p.tile + channel]; }
  // Those for the elements of the thread's runs.
  INLINE Pack<Acc, VEC> entries_of_run(int operand) const {
    Pack<Acc, VEC> values;
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      values[i] = entry(operand, FOLDED ? p.of_channels.span.divide(column + i) : column + i % WIDTH);
    }
    return values;
  }
  INLINE Entries global_entries(int channel) const { return {a, sample, start + channel}; }
};

// `Entries` on the block's copies. The cluster's first block writes through.
struct SharedEntries {
  const Slab& slab;
  int channel;

  template <int I>
  INLINE Acc get() const { return I < 0 ? 1 : slab.entry(I, channel); }
  template <int I>
  INLINE void set(Acc value) const {
    if constexpr (I >= 0) slab.entry(I, channel) = value;
    if (slab.rank == 0) slab.global_entries(channel).set<I>(value);
  }
};

// Runs of 16 bytes reach shared memory asynchronously, and the others through registers.
template <int I>
constexpr bool IS_ASYNC = sizeof(Run) == 16 && ACCESS[I] == VECTOR;

INLINE void start_copy(const Slab& slab, int step) {
  for_each_constant<KEPT>([&]<int I>(Constant<I>) {
    if (IS_ASYNC<I> && step < slab.steps) cp_async_16(&slab.kept(I, step), slab.run_in<I>(step), true);
  });
  cp_async_commit_group();
}

INLINE void copy_through_registers(const Slab& slab) {
#pragma unroll 1
  for (int first = 0; first < slab.steps; first += BATCH) {
    Run runs[KEPT][BATCH];
    for_each_constant<KEPT * BATCH>([&]<int N>(Constant<N>) {
      constexpr int I = N % KEPT, U = N / KEPT;
      if constexpr (!IS_ASYNC<I>) runs[I][U] = bit_cast<Run>(slab.fetch_from<I>(min(first + U, slab.steps - 1)));
    });
    for_each_constant<KEPT * BATCH>([&]<int N>(Constant<N>) {
      constexpr int I = N % KEPT, U = N / KEPT;
      if (!IS_ASYNC<I> && first + U < slab.steps) slab.kept(I, first + U) = runs[I][U];
    });
  }
}

// Reads the block's entries and the thread's runs, which it sums as they arrive.
INLINE Pack<State, WIDTH> read_and_sum(const Slab& slab) {
  Acc entries[INPUTS];
  const int channel = min(int(threadIdx.x), slab.channels - 1);
  if constexpr (IS_ASYNC<X>) {
#pragma unroll 1
    for (int step = 0; step < AHEAD; ++step) start_copy(slab, step);
  }
  for_each_constant<INPUTS>([&]<int I>(Constant<I>) {
    if constexpr (ACCESS[I] == SPLAT) entries[I] = slab.global_entries(channel).get<I>();
  });
  if constexpr (!IS_ASYNC<X> || !IS_ASYNC<KEPT - 1>) copy_through_registers(slab);
  for_each_constant<INPUTS>([&]<int I>(Constant<I>) {
    if (ACCESS[I] == SPLAT && channel == threadIdx.x) slab.entry(I, channel) = entries[I];
  });
  if constexpr (GRADIENT) __syncthreads();
  if (!slab.steps) return {};

  RunSums<VEC, WIDTH> sums;
  if constexpr (IS_ASYNC<X>) cp_async_wait_group<AHEAD - 1>();
  sums.centre = GRADIENT ? slab.entries_of_run(MEAN) : unpack(Run(slab.kept(X, 0)));
#pragma unroll SUMS_UNROLLED
  for (int step = 0; step < slab.steps; ++step) {
    if constexpr (IS_ASYNC<X>) {
      start_copy(slab, step + AHEAD);
      cp_async_wait_group<AHEAD>();
    }
    sums.add(Run(slab.kept(X, step)), Run(slab.kept(KEPT - 1, step)));
  }
  return sums.states(slab.steps);
}

// Leaves each channel's state in a line of the inbox of every block of the cluster.
INLINE void share_states(const Slab& slab, Pack<State, WIDTH> states) {
  const Params& p = slab.p;
  const int lanes = p.lanes.value, pitch = lanes * WIDTH;
  const int period = ACROSS ? lanes : 1, span = ACROSS ? WARP : min(int(p.rows.value), WARP);
  Index lane = threadIdx.x % WARP;
  if (period < span) merge_lanes(states, ACROSS ? p.lanes.divmod(lane) : lane & -span, period, span);
  const int line = !ACROSS ? slab.row / WARP : lanes < WARP ? threadIdx.x / WARP : slab.row;
  State* partials = shared_at<State>(p.partials);
  if ((threadIdx.x & (span - 1)) < period && line < p.of_channels.lines && slab.column < pitch) {
    State* own = partials + line * pitch + slab.column;
    if constexpr (WIDTH * sizeof(State) % 8) *reinterpret_cast<Pack<State, WIDTH>*>(own) = states;
    else *reinterpret_cast<AlignedStates*>(own) = {states};
  }
  __syncthreads();

  const bool is_cluster = HAS_CLUSTERS && slab.ranks > 1;
  const Mbarrier full{shared_address(dynamic_shared())};
  if (is_cluster) cluster_wait();  // The others have started, and their barriers are ready.
  merge_boxes(
      p.of_channels, slab.channels * slab.plane(), [&](int line, int column) { return partials[line * pitch + column]; },
      [&](int channel, int member, const State& total) {
        State* place = shared_at<State>(p.inbox) + slab.rank * p.tile + channel;
        const State state = normalized(total, SharedEntries{slab, channel});
        if (!is_cluster && member == 0) *place = state;
        const auto words = bit_cast<Pack<unsigned, sizeof(State) / 4>>(state);
#pragma unroll 1
        for (int rank = member; is_cluster && rank < slab.ranks; rank += p.of_channels.team.value) {
#pragma unroll
          for (int i = 0; i < sizeof(State) / 4; ++i) st_async(rank, shared_address(place) + 4 * i, words[i], full);
        }
      });
  if (is_cluster) full.wait(0);
  else __syncthreads();
}

// With several samples, the parameters' gradients are left as PARTS, for channel_totals.cu to sum.
template <class S>
INLINE void fill_tables(const Slab& slab) {
  const Params& p = slab.p;
  const S* inbox = shared_at<S>(p.inbox);
  const int width = p.of_groups.span.value;
  merge_boxes(
      p.of_groups, slab.channels,
      [&](int rank, int channel) {
        return inbox[rank * p.tile + channel].weighted(SharedEntries{slab, channel}.get<WEIGHT>());
      },
      [&](int group, int member, const S& total) {
#pragma unroll 1
        for (int i = member; i < width; i += p.of_groups.team.value) {
          set_tables(slab.a, SharedEntries{slab, group * width + i}, total);
        }
      });
  __syncthreads();
  if constexpr (is_same<S, Sums> && (D_WEIGHT >= 0 || D_BIAS >= 0)) {
    if (const int channel = threadIdx.x; slab.rank == 0 && channel < slab.channels) {
      S total = {};
#pragma unroll 1
      for (int rank = 0; rank < slab.ranks; ++rank) total.merge(inbox[rank * p.tile + channel]);
      if constexpr (PARTS >= 0) *slab.a.at<PARTS, S>(slab.sample, slab.start + channel) = total;
      else set_parameter_gradients(slab.global_entries(channel), total);
    }
  }
}

// The program's accessor. All of its inputs are in registers already.
struct RunAccessor {
  static constexpr int WIDTH = VEC;
  const Params& operands;
  const Slab& slab;
  const Pack<Acc, VEC>* values;
  int step;

  template <int I, class V>
  INLINE Pack<Acc, VEC> load() const { return values[SOURCES[I]]; }
  template <int I, class V>
  INLINE void store(const Pack<Acc, VEC>& run) const {
    write_run<ACCESS[I], VEC>(slab.run_in<I>(step), operands.run_steps[I], run.values);
  }
};

INLINE void run_program(const Slab& slab) {
  if (!slab.steps) return;
  Pack<Acc, VEC> values[UNROLL][OPERANDS];  // The compiler drops those that the program does not read.
  for_each_constant<OPERANDS>([&]<int I>(Constant<I>) {
    if constexpr (ACCESS[I] == SPLAT) {
      values[0][I] = slab.entries_of_run(I);
#pragma unroll
      for (int u = 1; u < UNROLL; ++u) values[u][I] = values[0][I];
    }
  });
#pragma unroll 1
  for (int first = 0; first < slab.steps; first += UNROLL) {
    for_each_constant<INPUTS * UNROLL>([&]<int N>(Constant<N>) {
      constexpr int I = N % INPUTS, U = N / INPUTS;
      const int step = min(first + U, slab.steps - 1);
      if constexpr (I < KEPT) values[U][I] = unpack(Run(slab.kept(I, step)));
      else if constexpr (ACCESS[I] != SPLAT) values[U][I] = unpack(slab.fetch_from<I>(step));
    });
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (first + u < slab.steps) program(RunAccessor{slab.p, slab, values[u], first + u});
    }
  }
}

KERNEL(THREADS, BLOCKS) channel_slabs(const Arrays a, const Params p) {
  const Slab slab(a, p);
  if (HAS_CLUSTERS && slab.ranks > 1) {
    if (threadIdx.x == 0) {
      const Mbarrier full{shared_address(dynamic_shared())};
      full.init(1);
      full.arrive_expecting(slab.ranks * slab.channels * sizeof(State));
      fence_barrier_init();
    }
    cluster_arrive();
  }
  pdl_wait();
  share_states(slab, read_and_sum(slab));
  fill_tables<State>(slab);
  run_program(slab);
}
