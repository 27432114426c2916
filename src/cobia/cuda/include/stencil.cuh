// Register-tiled stencils within each channel, for depthwise convolution and pooling.
//
// A thread computes a tile of results in registers. It reads each row of the input that the tile needs once,
// in the widest loads that the layout allows, and uses it for every result and tap that depends on it. All
// images have three spatial dimensions here, the first of which may have size 1.
//
// T: the dtype. SIZE, STRIDE, PADDING, DILATION, TILE: one entry a dimension.
// BACKWARD: the window's transpose: each result gathers from the windows that cover it. TILE is then a
//   multiple of STRIDE, so which taps meet which result is known here, not at run time.
// CHANNELS_LAST: a block is LANES wide in channels, VEC for each thread. If not, VEC is 1.
// IN_VEC: how many channels one access takes in the input. It is VEC unless the two sides' channels differ.
// STAGED: a block takes whole planes, by way of shared memory: see staging.cuh.
// INPUTS, RESULTS: the sizes of staged planes if they are small, which spares most addresses and tests; else zeros.
// RUN, OUT_RUN: how many neighbours along a row one access takes, in the input and in the result.
// STEP: the stride along a row if all arrays share one, so that loads need no address of their own; else 0.
// EVICT_FIRST: the input is not worth keeping in L2.
// UNROLLED: whether the loops over rows are, which suits only small windows.
#pragma once
#include "scalar.cuh"
#include "staging.cuh"

using Acc = Wide<T>;
constexpr int D = 0, H = 1, W = 2;
constexpr int NONE = -(1 << 30);
constexpr int TAPS = SIZE[D] * SIZE[H] * SIZE[W];
constexpr int PIXELS = THREADS / LANES;  // Tiles that a block works on at once.

// The input, counted from the tile's origin, that tap t brings to the tile's jth result.
__device__ constexpr int source(int d, int j, int t) {
  if (!BACKWARD) return j * STRIDE[d] + t * DILATION[d] - PADDING[d];
  const int start = j + PADDING[d] - t * DILATION[d];
  return start % STRIDE[d] ? NONE : start / STRIDE[d];
}

// The tap that brings that input to the jth result, or -1.
__device__ constexpr int tap_between(int d, int j, int input) {
  const int reach = PADDING[d] + (BACKWARD ? j - input * STRIDE[d] : input - j * STRIDE[d]);
  return reach >= 0 && reach % DILATION[d] == 0 && reach / DILATION[d] < SIZE[d] ? reach / DILATION[d] : -1;
}

// The first (sign -1) or last (+1) input that a tile reads.
__device__ constexpr int input_bound(int d, int sign) {
  int best = NONE;
  for (int j = 0; j < TILE[d]; ++j) {
    for (int t = 0; t < SIZE[d]; ++t) {
      if (source(d, j, t) != NONE && sign * source(d, j, t) > best) best = sign * source(d, j, t);
    }
  }
  return sign * best;
}

constexpr bool FIXED = RESULTS[W];
__device__ constexpr int tiles_along(int d) { return FIXED ? (RESULTS[d] - 1) / TILE[d] + 1 : 1; }

struct Stencil {
  Index tiles, channels;
  Divisor channel_blocks;
  Divisor counts[5];  // Of tiles: along the batch, the channels unless blocks split those, and each dimension.
  Index inputs[3], results[3];
  Index planes, block_planes;  // If STAGED: of all images, and of a block.

  INLINE void fix_sizes() {
#pragma unroll
    for (int d = 0; d < 3 * FIXED; ++d) {
      inputs[d] = INPUTS[d], results[d] = RESULTS[d], counts[2 + d].value = tiles_along(d);
    }
  }

  INLINE Index input_plane() const { return inputs[D] * inputs[H] * inputs[W]; }
  INLINE Index result_plane() const { return results[D] * results[H] * results[W]; }
  INLINE Index plane_tiles() const { return counts[2].value * counts[3].value * counts[4].value; }
};

// An array's strides are those of (n, c, d, h, w).
using Strides = Index[5];

// Shows the compiler that a staged array is dense.
INLINE void fix_strides(Strides& strides, const Index (&size)[3]) {
  if (STAGED) strides[2] = size[H] * size[W], strides[3] = size[W], strides[4] = 1;
}

struct Tile {
  Index n, c;
  Index first[3];   // The first result.
  Index origin[3];  // The input that `source` counts from.

  INLINE Tile(const Stencil& s, Index index, Index channel) {
    auto at = unravel(index, s.counts);
    if constexpr (FIXED) {  // The compiler knows the range of a remainder.
      Unsigned<sizeof(Index)> rest = index;
#pragma unroll
      for (int d = W; d >= D; --d) at[2 + d] = rest % tiles_along(d), rest /= tiles_along(d);
      at[0] = rest, at[1] = s.counts[1].divmod(at[0]);
    }
    n = at[0];
    c = at[1] + channel;
#pragma unroll
    for (int d = 0; d < 3; ++d) {
      first[d] = at[2 + d] * TILE[d];
      origin[d] = at[2 + d] * (BACKWARD ? TILE[d] / STRIDE[d] : TILE[d] * STRIDE[d]);
    }
  }

  INLINE Tile in_channel(Index channel) const {
    Tile other = *this;
    other.c = channel;
    return other;
  }

  INLINE Index offset(const Strides& strides, Index d, Index h, Index w) const {
    return n * strides[0] + c * (CHANNELS_LAST ? 1 : strides[1]) + d * strides[2] + h * strides[3] + w * strides[4];
  }
};

// Which channels, and which tile, a thread starts on.
struct ThreadCoord {
  Index block_channel, channel, group, tile;

  INLINE ThreadCoord(const Stencil& s, Index block) : group(block) {
    block_channel = s.channel_blocks.divmod(group) * (LANES * VEC);
    channel = block_channel + Index(threadIdx.x % LANES) * VEC;
    tile = group * PIXELS + Index(threadIdx.x / LANES);
  }
};

// The planes that a block takes, if STAGED.
INLINE Stage stage_of_block(const Stencil& s) {
  const Index first = blockIdx.x * s.block_planes;
  return {first, min(s.block_planes, s.planes - first)};
}

// Calls visit(tile) for each of a thread's tiles. Unless STAGED, it has one at most.
template <class Visit>
INLINE void for_each_tile(const Stencil& s, Visit visit) {
  if constexpr (STAGED) {
    const Index count = s.block_planes * s.plane_tiles(), first = blockIdx.x * count, end = min(first + count, s.tiles);
#pragma unroll 1
    for (Index index = first + threadIdx.x; index < end; index += THREADS) visit(Tile(s, index, 0));
  } else {
    const ThreadCoord coord(s, blockIdx.x);
    if (coord.tile < s.tiles && coord.channel < s.channels) visit(Tile(s, coord.tile, coord.channel));
  }
}

template <class V>
using PerResult = Pack<V, VEC>[TILE[D]][TILE[H]][TILE[W]];

template <class Visit>
INLINE void for_each_result(Visit visit) {
#pragma unroll
  for (int d = 0; d < TILE[D]; ++d) {
#pragma unroll
    for (int h = 0; h < TILE[H]; ++h) {
#pragma unroll
      for (int w = 0; w < TILE[W]; ++w) visit(d, h, w);
    }
  }
}

// Pixels FROM to TO of a row, of C channels, read N at a time. Each access lies wholly inside the image or wholly
// outside. They stay packed until used, and those that are never used are never loaded.
template <class E, int FROM, int TO, int N, int C>
class Line {
  static constexpr int START = FROM - (FROM % N + N) % N, COUNT = (TO - START) / N + 1;
  Vector<E, N * C> vectors[COUNT];

 public:
  INLINE Line(const E* data, const Strides& strides, const Index (&size)[3], const Tile& tile, Index d, Index h,
              Index w, Wide<E> outside) {
    Vector<E, N * C> filler;
    filler.set(splat<N * C>(outside).values);
    const bool has_row = within(d, size[D]) && within(h, size[H]);
    const E* row = data + tile.offset(strides, d, h, w);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int at = START + i * N;
      vectors[i] = filler;
      if (has_row && within(w + at, size[W])) vectors[i] = fetch<N * C, EVICT_FIRST>(row + at * (STEP ? STEP : strides[4]));
    }
  }

  INLINE Wide<E> operator()(int at, int channel) const {
    return vectors[(at - START) / N].get((at - START) % N + channel);
  }
};

// A row of the input, counted from a tile's origin.
struct Row {
  int d, h;

  // What the tile needs of this row of an array, if there is such an array.
  template <bool PRESENT = true, class E>
  INLINE auto read(const E* data, const Strides& strides, const Stencil& s, const Tile& tile, Wide<E> outside) const {
    using Needed = Line<E, input_bound(W, -1), input_bound(W, 1), RUN, IN_VEC>;
    const Index depth = PRESENT ? tile.origin[D] + d : -1;
    return Needed(data, strides, s.inputs, tile, depth, tile.origin[H] + h, tile.origin[W], outside);
  }

  // Calls visit(d, h, first tap) for each row of the tile that this row contributes to, through a row of taps.
  template <class Visit>
  INLINE void for_each_use(Visit visit) const {
#pragma unroll
    for (int jd = 0; jd < TILE[D]; ++jd) {
#pragma unroll
      for (int jh = 0; jh < TILE[H]; ++jh) {
        const int td = tap_between(D, jd, d), th = tap_between(H, jh, h);
        if (td >= 0 && th >= 0) visit(jd, jh, (td * SIZE[H] + th) * SIZE[W]);
      }
    }
  }
};

// Calls visit(w, input) for each result along a row that tap t brings an input to.
template <class Visit>
INLINE void for_each_pair(int t, Visit visit) {
#pragma unroll
  for (int w = 0; w < TILE[W]; ++w) {
    if (source(W, w, t) != NONE) visit(w, source(W, w, t));
  }
}

// Calls visit(row) for each row that the tile reads, in order.
template <class Visit>
INLINE void for_each_row(Visit visit) {
  constexpr int D0 = input_bound(D, -1), D1 = input_bound(D, 1), H0 = input_bound(H, -1), H1 = input_bound(H, 1);
  constexpr int UNROLL_D = UNROLLED ? D1 - D0 + 1 : 1, UNROLL_H = UNROLLED ? H1 - H0 + 1 : 1;
#pragma unroll UNROLL_D
  for (int d = D0; d <= D1; ++d) {
#pragma unroll UNROLL_H
    for (int h = H0; h <= H1; ++h) {
      bool used = false;  // Dilation leaves gaps.
      Row{d, h}.for_each_use([&](int, int, int) { used = true; });
      if (used) visit(Row{d, h});
    }
  }
}

// Calls sink(d, h, w, run) for each run of the tile's results that lies inside the image.
template <class V, class Sink>
INLINE void emit(const Stencil& s, const Tile& tile, const PerResult<V>& results, Sink sink) {
  for_each_result([&](int d, int h, int w) {
    const Index at[3] = {tile.first[D] + d, tile.first[H] + h, tile.first[W] + w};
    const bool outside = (d && at[D] >= s.results[D]) || (h && at[H] >= s.results[H]) || (w && at[W] >= s.results[W]);
    if (w % OUT_RUN || outside) return;
    Pack<V, OUT_RUN * VEC> run;
#pragma unroll
    for (int i = 0; i < OUT_RUN * VEC; ++i) run[i] = results[d][h][w + i / VEC][i % VEC];
    sink(at[D], at[H], at[W], run);
  });
}
