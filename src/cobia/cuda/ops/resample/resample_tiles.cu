// Interpolation with a fixed number of taps, one axis after another, on a tile of results in registers.
//
// Where the scale is a ratio of small integers and tiles are whole periods, it is a polyphase filter: the taps and
// weights are constants, and a tile reads each source once. Only such axes have a gradient here.
//
// TILE[RANK]: a thread's results along each axis, in each of its PLANES planes and VEC channels.
// INPUTS[RANK], OUTPUTS[RANK]: how many of each a tile stands for, or 0 if the axis is not polyphase.
// CENTRED: pixels' centres are aligned, not the first pixels.
// IN_RUN, OUT_RUN: how many neighbours along the last axis one access takes, in the source and in the result.
// STEP: the source's stride along that axis if it is a constant, so that loads need no address of their own; else 0.
#include "resample.cuh"

// Where an output of a polyphase axis lies among the inputs, times 2 * OUTPUTS. Both count from the tile's first.
__device__ constexpr int position(int d, int output) {
  return (2 * output + CENTRED) * INPUTS[d] - (FILTER == NEAREST ? 0 : CENTRED * OUTPUTS[d]);
}

__device__ constexpr int first_tap(int d, int output) {
  const int at = position(d, output), unit = 2 * OUTPUTS[d];
  return (at - (at < 0 ? unit - 1 : 0)) / unit - (FILTER - 1) / 2;
}

// The first (step -1) or last (+1) source that a tile reads.
__device__ constexpr int source_bound(int d, int step) {
  if (!BACKWARD) return step < 0 ? first_tap(d, 0) : first_tap(d, TILE[d] - 1) + FILTER - 1;
  int output = step < 0 ? OUTPUTS[d] : -1;
  while (step < 0 ? first_tap(d, output - 1) + FILTER > 0 : first_tap(d, output + 1) < TILE[d]) output += step;
  return output;
}

// By output and tap: its weight, and the sums of those before and after it.
template <int PHASES>
struct Weights {
  Weight own[PHASES][FILTER], before[PHASES][FILTER], after[PHASES][FILTER];
};

template <int D>
__device__ constexpr auto weights() {
  Weights<OUTPUTS[D]> table = {};
  for (int output = 0; output < OUTPUTS[D]; ++output) {
    for (int t = 0; t < FILTER; ++t) {
      const Weight distance = first_tap(D, output) + t - position(D, output) / (2.0 * OUTPUTS[D]);
      const Weight weight = table.own[output][t] = filter(distance < 0 ? -distance : distance);
      for (int later = t + 1; later < FILTER; ++later) table.before[output][later] += weight;
      for (int earlier = 0; earlier < t; ++earlier) table.after[output][earlier] += weight;
    }
  }
  return table;
}

// A tile's taps along an axis: it has COUNT sources, and `joins` tells which of them each result takes.
template <int D, bool POLYPHASE = (OUTPUTS[D] > 0)>
struct Taps {
  static constexpr int FIRST = source_bound(D, -1), COUNT = source_bound(D, 1) + 1 - FIRST;
  static constexpr int OWN = BACKWARD ? OUTPUTS[D] : INPUTS[D];  // The sources from its origin to the next tile's.
  const Axis& axis;
  Index tile;

  static INLINE int tap(int result, int s) {
    return BACKWARD ? result - first_tap(D, FIRST + s) : FIRST + s - first_tap(D, result);
  }
  static INLINE bool joins(int result, int s) { return 0 <= tap(result, s) && tap(result, s) < FILTER; }

  INLINE Index unclamped(int s) const { return tile * OWN + FIRST + s; }
  INLINE bool exists(int s) const { return !BACKWARD || within(unclamped(s), axis.outputs); }
  INLINE Index source(int s) const {
    if (BACKWARD || (D == LAST && IN_RUN > 1 && within(FIRST + s, OWN))) return unclamped(s);
    return FIRST + s < 0 ? max(unclamped(s), Index(0)) : min(unclamped(s), axis.inputs - 1);
  }

  // The first and last inputs also stand for the taps beyond them.
  INLINE Weight weight(int result, int s) const {
    constexpr Weights<OUTPUTS[D]> TABLE = weights<D>();
    const int phase = ((BACKWARD ? FIRST + s : result) + OUTPUTS[D] * FILTER) % OUTPUTS[D], t = tap(result, s);
    const Weight own = TABLE.own[phase][t], so_far = BACKWARD && !result && !tile ? own + TABLE.before[phase][t] : own;
    return BACKWARD && tile * TILE[D] + result == axis.inputs - 1 ? so_far + TABLE.after[phase][t] : so_far;
  }
};

// At any other scale each result has sources of its own.
template <int D>
struct Taps<D, false> {
  static constexpr int FIRST = 0, COUNT = TILE[D] * FILTER, OWN = 0;
  const Axis& axis;
  Index tile;

  static INLINE bool joins(int result, int s) { return s / FILTER == result; }
  INLINE Window window(int s) const { return axis.window(tile * TILE[D] + s / FILTER); }
  INLINE bool exists(int) const { return true; }
  INLINE Index source(int s) const { return axis.clamped(window(s).first + s % FILTER); }
  INLINE Weight weight(int, int s) const { return window(s).weight(s % FILTER); }
};

__device__ constexpr int values_from(int d) { return d < RANK ? TILE[d] * values_from(d + 1) : VEC; }

// Source s along the last axis. The compiler merges the loads of those that share a run.
template <class Last>
INLINE Pack<Acc, VEC> load_source(const T* x, Index row, Index step, const Last& taps, int s, bool exists) {
  const int at = Last::FIRST + s, skew = at & (IN_RUN - 1);
  if (IN_RUN > 1 && within(at, Last::OWN)) {
    return {(exists ? fetch<IN_RUN>(x + (row + taps.source(s - skew))) : Vector<T, IN_RUN>{}).get(skew)};
  }
  const Index offset = row + taps.source(s) * (STEP ? STEP : step);
  return unpack(exists && taps.exists(s) ? fetch<VEC>(x + offset) : Vector<T, VEC>{});
}

// The tile's results along the axes from D on, for one source along each of the others.
template <int D = 0>
INLINE Pack<Acc, values_from(D)> filtered(const T* x, Index offset, const Params& p, const Coordinates& tile,
                                          bool exists = true) {
  constexpr int INNER = values_from(D + 1);
  const Taps<D> taps = {p.axes[D], tile[2 + D]};
  Pack<Acc, values_from(D)> sums = {};
  bool started[TILE[D]] = {};
#pragma unroll
  for (int s = 0; s < taps.COUNT; ++s) {
    Pack<Acc, INNER> values;
    if constexpr (D == LAST) values = load_source(x, offset, p.strides[2 + D], taps, s, exists);
    else values = filtered<D + 1>(x, offset + taps.source(s) * p.strides[2 + D], p, tile, exists && taps.exists(s));
#pragma unroll
    for (int result = 0; result < TILE[D]; ++result) {
      if (!taps.joins(result, s)) continue;
      const Acc weight = FILTER == NEAREST ? 1 : taps.weight(result, s);
#pragma unroll
      for (int i = 0; i < INNER; ++i) {
        Acc &sum = sums[result * INNER + i], term = FILTER == NEAREST ? values[i] : values[i] * weight;
        sum = started[result] ? sum + term : term;
      }
      started[result] = true;
    }
  }
  return sums;
}

// Hands the runs that are inside the image to the epilogue.
template <int D = 0>
INLINE void emit(const Operands& epilogue, const Params& p, Coordinates at, const Acc* values) {
  if constexpr (D == RANK) {
    Pack<Acc, OUT_RUN * VEC> run;
#pragma unroll
    for (int i = 0; i < OUT_RUN * VEC; ++i) run[i] = values[i];
    apply_epilogue(epilogue, at, run);
  } else {
    constexpr int RUN = D == LAST ? OUT_RUN : 1;
    const Index size = BACKWARD ? p.axes[D].inputs : p.axes[D].outputs;
    at[2 + D] *= TILE[D];
#pragma unroll
    for (int i = 0; i < TILE[D]; i += RUN, at[2 + D] += RUN) {
      if (!i || at[2 + D] < size) emit<D + 1>(epilogue, p, at, values + i * values_from(D + 1));
    }
  }
}

// Without a budget of registers, ptxas saves them by waiting for some loads before it issues the next.
KERNEL(THREADS, 512 / THREADS) resample_tiles(const T* __restrict__ x, const Operands epilogue, const Params p) {
  pdl_wait();
  if constexpr (BURST > 0) prefetch(x, p);
  if (thread_index() >= p.threads) return;
  Coordinates at = coordinates_of_thread(p);
  Pack<Acc, values_from(0)> tiles[PLANES];
#pragma unroll
  for (int n = 0; n < PLANES; ++n) tiles[n] = filtered(x, plane_offset(p, at, n), p, at);
#pragma unroll
  for (int n = 0; n < PLANES; ++n, ++at[1]) {
    if (!n || at[1] < p.planes) emit(epilogue, p, at, tiles[n].values);
  }
}
