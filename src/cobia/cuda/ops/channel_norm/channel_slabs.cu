// A norm with one read of its input. A slab is a tile of whole groups of one sample. The blocks of a cluster share its
// positions, and keep their shares in shared memory. They exchange partial states through distributed shared memory,
// and then run the elementwise program on what they have kept.
//
// A block is `rows` threads deep in positions, and `lanes` wide in columns. A column is a channel, unless FOLDED: then
// each channel is `plane` neighbouring columns, so that runs can cross the ends of small, odd planes.
//
// VEC: elements in a run. ACROSS: runs lie across columns. Else they lie along positions, which count runs.
// RAGGED: runs along positions are aligned in memory, though the lines of positions are not. Their ends are masked.
// SPILLS: shared memory holds only some of a thread's runs. HELD more stay in registers, and the others are read again.
// ACCESS[OPERANDS]: how a run lies in each array. SPLAT marks those that have one entry a channel.
// INPUTS: so many operands come first, and are not written. SOURCES[]: the operand behind each input of the program.
#include "channel_norm.cuh"
#include "program.cuh"
#include "ptx_sm90.cuh"

constexpr bool HAS_CLUSTERS = __CUDA_ARCH__ >= 900;
constexpr int WIDTH = ACROSS ? VEC : 1;  // Columns a thread.
constexpr int KEPT = GRADIENT ? 2 : 1;   // The first operands: x and dy.
constexpr int RING = AHEAD + 1;
constexpr int BATCH = sizeof(T) * VEC * KEPT <= 8 ? 16 : 4;  // Steps in flight, if they go through registers.
constexpr int WARP = 32;
constexpr int SUMS_UNROLLED = sizeof(T) * VEC == 16 ? 1 : 4;

using Run = Vector<T, VEC>;
using Runs = Pack<Run, KEPT>;
using Held = Runs[HELD ? HELD : 1];
constexpr unsigned ALL = (1 << VEC) - 1;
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
  Divisor slots;  // If SPILLS, a thread's first steps stay in so many. A ring for the later ones follows.
  Index length;   // If RAGGED, the elements in a line.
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
  int steps;    // from step -HELD up to this one.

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
    steps = has_work ? p.rows.divide(left - 1) + 1 - HELD : 0;
  }

  INLINE int plane() const { return FOLDED ? p.of_channels.span.value : 1; }

  INLINE Index position(int step) const { return first + (step + HELD) * p.rows.value; }
  template <int I>
  INLINE Index offset(int step) const {
    return sample * a.strides[I][0] + (start * plane() + column) * a.strides[I][1] + a.offset<I>(position(step));
  }

  // If RAGGED, all images lie alike, and a run starts at the aligned offset below its own. This is where in its line.
  INLINE Index place_in_line(int step) const {
    return unravel(position(step), a.sizes)[RANK - 1] * VEC - (offset<X>(step) & (VEC - 1));
  }
  INLINE const T* element_near(int step) const {
    const Index beyond = unravel(position(step), a.sizes)[RANK - 1] * VEC - (p.length - 1);
    return static_cast<const T*>(a.data[X]) + (offset<X>(step) - max(beyond, Index(0)));
  }
  // A bit for each element of a run that is in its line.
  INLINE unsigned mask(int step) const {
    if constexpr (!RAGGED) return ALL;
    const Index at = place_in_line(step);
    return ALL << max(-at, Index(0)) & ALL >> min(max(at + VEC - p.length, Index(0)), Index(VEC));
  }

  template <int I>
  INLINE TypeOf<I>* run_in(int step) const {
    TypeOf<I>* array = static_cast<TypeOf<I>*>(a.data[I]);
    if constexpr (!RAGGED) return array + offset<I>(step);
    // A line may need one run fewer than it has. That one could be outside the array.
    return array + (place_in_line(step) < p.length ? offset<X>(step) & -VEC : 0);
  }
  template <int I>
  INLINE auto fetch_from(int step) const { return fetch_run<VEC, ACCESS[I] == VECTOR>(run_in<I>(step), p.run_steps[I]); }

  // One of the thread's runs in shared memory, which no other thread touches.
  INLINE Run& kept(int operand, int slot) const {
    return shared_at<Run>(p.runs)[(slot * KEPT + operand) * THREADS + threadIdx.x];
  }
  INLINE Runs all_kept(int slot) const {
    Runs runs;
#pragma unroll
    for (int operand = 0; operand < KEPT; ++operand) runs[operand] = kept(operand, slot);
    return runs;
  }
  // Where a step is in the first pass. The held ones come first, and borrow the last slots.
  INLINE int first_slot(int step) const {
    const int slots = p.slots.value;
    return !SPILLS || within(step, slots) ? step : step < 0 ? slots + RING + step : slots + unsigned(step) % RING;
  }
  // The last RING steps are not, since they stay in the ring.
  INLINE bool is_read_again(int step) const { return SPILLS && step >= p.slots.value && step < steps - RING; }
  // Those steps take the slots that the second pass has done with.
  INLINE int second_slot(int step) const {
    Index lap = step;
    return is_read_again(step) ? p.slots.divmod(lap) : first_slot(step);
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

INLINE void copy_16(void* shared, const void* global, bool last_use) {
#ifdef __CUDACC_RTC__
  if constexpr (HINT & 1) {
    unsigned long long policy, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    if (!last_use) policy = normal;
    if constexpr (HINT & 8) asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" :: "r"(shared_address(shared)), "l"(global), "l"(policy) : "memory");
    else if constexpr (HINT & 2) asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2;" :: "r"(shared_address(shared)), "l"(global), "l"(policy) : "memory");
    else asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" :: "r"(shared_address(shared)), "l"(global), "l"(policy) : "memory");
  } else if constexpr (HINT & 2) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" :: "r"(shared_address(shared)), "l"(global) : "memory");
  } else if constexpr (HINT & 8) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" :: "r"(shared_address(shared)), "l"(global) : "memory");
  } else
#endif
  cp_async_16(shared, global, true);
}

// As a group of its own, which is empty unless `wanted`.
INLINE void start_copy(const Slab& slab, int step, int slot, bool wanted, bool last_use) {
  for_each_constant<KEPT>([&]<int I>(Constant<I>) {
    if (IS_ASYNC<I> && wanted) copy_16(&slab.kept(I, slot), slab.run_in<I>(step), last_use);
  });
  cp_async_commit_group();
}

INLINE void start_first_read(const Slab& slab, int step) {
  start_copy(slab, step, slab.first_slot(step), step < slab.steps, !slab.is_read_again(step));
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
INLINE Pack<State, WIDTH> read_and_sum(const Slab& slab, Held& held) {
  Acc entries[INPUTS];
  const int channel = min(int(threadIdx.x), slab.channels - 1);
  if constexpr (IS_ASYNC<X>) {
#pragma unroll 1
    for (int step = -HELD; slab.steps && step < AHEAD - HELD; ++step) start_first_read(slab, step);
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
  if constexpr (GRADIENT) {
    sums.centre = slab.entries_of_run(MEAN);
  } else if constexpr (RAGGED) {
    sums.centre = splat<VEC>(widen(*slab.element_near(-HELD)));
  } else {
    cp_async_wait_group<AHEAD - 1>();
    sums.centre = unpack(Run(slab.kept(X, slab.first_slot(-HELD))));
  }
  int count = 0;
#pragma unroll SUMS_UNROLLED
  for (int step = -HELD; step < slab.steps; ++step) {
    if (step == 0) {
#pragma unroll
      for (int i = 0; i < HELD; ++i) held[i] = slab.all_kept(slab.first_slot(i - HELD));
    }
    if constexpr (IS_ASYNC<X>) {
      start_first_read(slab, step + AHEAD);
      cp_async_wait_group<AHEAD>();
    }
    const Runs runs = slab.all_kept(slab.first_slot(step));
    sums.add(runs[X], runs[KEPT - 1], slab.mask(step));
    count += __popc(slab.mask(step));
  }
  if constexpr (RAGGED) return {sums.state(count)};
  else return sums.states(HELD + slab.steps);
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
    V* destination = slab.run_in<I>(step);
    const unsigned mask = slab.mask(step);
#ifdef __CUDACC_RTC__
    if constexpr (HINT & 4) if (mask == ALL) { Vector<V, VEC> v; v.set(run.values); return __stcs(reinterpret_cast<uint4*>(destination), bit_cast<uint4>(v)); }
#endif
    if (mask == ALL) return write_run<ACCESS[I], VEC>(destination, operands.run_steps[I], run.values);
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      if (mask >> i & 1) destination[i] = narrow<V>(run[i]);
    }
  }
};

INLINE void run_program(const Slab& slab, Held& held) {
  if (!slab.steps) return;
  Pack<Acc, VEC> values[UNROLL][OPERANDS];  // The compiler drops those that the program does not read.
  for_each_constant<OPERANDS * UNROLL>([&]<int N>(Constant<N>) {
    constexpr int I = N % OPERANDS, U = N / OPERANDS;
    if constexpr (ACCESS[I] == SPLAT) values[U][I] = U ? values[0][I] : slab.entries_of_run(I);
  });
  const auto gather = [&](int u, int step, const Runs& runs) {
    for_each_constant<INPUTS>([&]<int I>(Constant<I>) {
      if constexpr (I < KEPT) values[u][I] = unpack(runs[I]);
      else if constexpr (ACCESS[I] != SPLAT) values[u][I] = unpack(slab.fetch_from<I>(step));
    });
  };

#pragma unroll 1
  for (int first = 0; first < slab.steps; first += UNROLL) {
    if constexpr (SPILLS) cp_async_wait_group<AHEAD>();  // There are at least AHEAD + UNROLL slots.
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const int step = min(first + u, slab.steps - 1);
      gather(u, step, slab.all_kept(slab.second_slot(step)));
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (first + u < slab.steps) program(RunAccessor{slab.p, slab, values[u], first + u});
      const int later = first + u + slab.p.slots.value;
      if constexpr (SPILLS) start_copy(slab, later, slab.second_slot(later), slab.is_read_again(later), true);
    }
  }

  // The held runs go by way of the first slots, which are free by now. That spares HELD copies of the program.
#pragma unroll
  for (int i = 0; i < HELD * KEPT; ++i) slab.kept(i % KEPT, i / KEPT) = held[i / KEPT][i % KEPT];
#pragma unroll 1
  for (int slot = 0; slot < HELD; ++slot) {
    gather(0, slot - HELD, slab.all_kept(slot));
    program(RunAccessor{slab.p, slab, values[0], slot - HELD});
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
  Held held;
  share_states(slab, read_and_sum(slab, held));
  fill_tables<State>(slab);
  run_program(slab, held);
}
