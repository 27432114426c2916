// Where the parts of a slab are, in global and in shared memory. A slab is a tile of whole groups of one sample. The
// blocks of a cluster, its ranks, each take a share of the positions.
//
// A block is `rows` threads deep in positions, and `lanes` wide in columns. A column is a channel, unless FOLDED: then
// each channel is `plane` neighbouring columns, so that runs can cross the ends of small, odd planes.
//
// VEC: elements in a run. ACROSS: runs lie across columns. Else they lie along positions, which count runs.
// RAGGED: such runs are aligned in memory, though the lines of positions are not, and so are masked at their ends.
// ACCESS[OPERANDS]: how a run lies in each array. SPLAT marks those that have one entry a channel.
// AHEAD: the steps in flight. A step is one of a thread's runs, of x and of dy, and a slot is room for one.
// SPILLS: there are fewer slots than steps. HELD steps stay in registers, and any others are read again.
#pragma once
#include "channel_norm.cuh"
#include "program.cuh"

constexpr int WIDTH = ACROSS ? VEC : 1;  // Columns a thread.
constexpr int KEPT = GRADIENT ? 2 : 1;   // The first operands: x and dy.
constexpr int RING = AHEAD + 1;
constexpr unsigned ALL = (1 << VEC) - 1;

using Run = Vector<T, VEC>;
using Runs = Pack<Run, KEPT>;

// How teams merge a matrix of states: each takes all `lines` of `span` neighbouring columns.
struct Boxes {
  Divisor span, team;  // The team is a power of two, up to a warp.
  Index lines;
};

struct Params {
  Number numbers[NUMBERS];
  Index run_steps[OPERANDS];  // Within a run.
  Divisor grid[3];            // Samples, tiles and ranks.
  Divisor rows, lanes;
  Divisor slots;                         // If SPILLS, RING more follow them, for the steps beyond.
  Index length;                          // If RAGGED, the elements in a line.
  Index tile, share;                     // A block's channels and positions.
  Boxes of_channels, of_groups;          // The spans are the plane and the group's width.
  Index partials, inbox, entries, runs;  // Where each starts in shared memory, after an mbarrier.
};

template <class V>
INLINE V* shared_at(Index offset) { return reinterpret_cast<V*>(static_cast<char*>(dynamic_shared()) + offset); }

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
  // An element of that line, in the run or beside it.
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
  INLINE auto fetch_from(int step) const {
    return fetch_run<VEC, ACCESS[I] == VECTOR>(run_in<I>(step), p.run_steps[I]);
  }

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
  // The last RING steps are still in the ring.
  INLINE bool is_read_again(int step) const { return SPILLS && step >= p.slots.value && step < steps - RING; }
  // Steps that are read again take the slots that the second pass has done with.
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
