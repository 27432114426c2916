// Depthwise convolution of stride 1 on tensor cores: what its three directions share.
//
// The batch's images lie side by side, `pitch` columns apart with zeros between them, as one wide image. So a small or
// odd width wastes only its padding. A block takes CHANNELS channels of a strip of WIDTH columns, and goes down
// it ROWS rows a step. It keeps each channel's last rows in a ring in shared memory, and loads the next ones into
// registers while it multiplies. A row of the ring is a matrix of 16 segments, each UNITS times 8 columns.
//
// T: the dtype, of 16 bits. SIZE, DILATION: the window's, down and across.
// RUN: what one access takes: 8 channels if CHANNELS_LAST, and else up to 4 columns.
// MARGIN: the zeros before each image, which are the padding and SHIFT more, to align the runs.
// ADVANCE: the columns of results in a strip. BLOCKS: how many an SM should hold.
#pragma once
#include "scalar.cuh"

constexpr int H = 0, W = 1;
constexpr int SEGMENT = 8 * UNITS, WIDTH = 16 * SEGMENT;
constexpr int HALO = (SIZE[H] - 1) * DILATION[H], RING = ROWS + HALO;
constexpr int SPAN = SEGMENT + SHIFT + (SIZE[W] - 1) * DILATION[W];  // The columns under a segment's windows,
constexpr int SLICES = (SPAN + 15) / 16;                             // which a product takes 16 at a time.
constexpr int OWN = CHANNELS * 32 / THREADS;                         // Channels that a warp multiplies.
constexpr int PIECES = CHANNELS * WIDTH / (THREADS * RUN);           // Runs that a thread moves in each row.
constexpr int OCTETS = CHANNELS_LAST ? CHANNELS / 8 : 1;
constexpr bool BFLOAT16 = is_same<T, bfloat16>;

using Run = Vector<T, RUN>;
using Runs = Pack<Pack<Run, PIECES>, ROWS>;

struct Strips {
  Index columns;  // Of the wide image.
  Index channels, inputs[2], results[2];
  Index top_padding;
  Index work, share;  // Steps down all strips, and those of a block.
  Divisor channel_blocks, steps, pitch;
};

INLINE int warp() { return threadIdx.x / 32; }

// DEPTH rows of each channel. They are skewed so that a transposing access finds each channel in other banks.
template <int DEPTH>
struct alignas(16) Planes {
  T values[CHANNELS][DEPTH * WIDTH + 64];

  INLINE T* operator[](int channel) { return values[channel] + channel % 2 * 32 + channel / 8 * (32 / OCTETS); }
};

// Where a row has a column, modulo its width. `ldmatrix` takes the same unit of 8 segments, so those lie together.
INLINE int position(unsigned column) {
  const unsigned segment = column / SEGMENT % 16, unit = column / 8 % UNITS;
  return UNITS == 1 ? column % WIDTH : (unit * 16 + (segment ^ unit * 4)) * 8 + column % 8;
}

// Where the ring has the row that is `row` after its oldest.
INLINE int ring_offset(int oldest, int row) { return (oldest + row - (oldest + row < RING ? 0 : RING)) * WIDTH; }

// The run of a block's row that a thread moves.
struct Place {
  int channel, column;

  INLINE Place(int piece, int lane) {
    channel = CHANNELS_LAST ? lane % OCTETS * 8 : warp();
    column = CHANNELS_LAST ? (warp() * 4 + lane % 4) / OCTETS * 8 + lane / 4 : (piece * 32 + lane) * RUN;
  }
};

// Channels-last, a block wants only part of each cache line, and its neighbours the rest.
template <int N>
INLINE void load_run(Vector<T, N>& run, const T* source) {
  if constexpr (N == 8) ld_global_l2_128(run.pairs, source);
  else run = fetch<N>(source);
}

// Where a thread's runs lie in the inputs, or in the results, all down one strip.
struct Columns {
  Pack<Index, 4> at[PIECES];  // (n, c, 0, w), or zeros if outside.
  Index heights[PIECES];      // Of the image, or 0 if outside.

  INLINE Columns(const Strips& s, Index first_channel, Index strip, bool of_results) {
    const auto& size = of_results ? s.results : s.inputs;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const Place place(piece, lane());
      const Index wide = strip * ADVANCE + place.column;
      Index image = wide;
      const Index column = s.pitch.divmod(image) - (of_results ? 0 : MARGIN), channel = first_channel + place.channel;
      const bool inside = wide < s.columns && channel < s.channels && within(column, size[W]) &&
                          (!of_results || place.column < ADVANCE);
      heights[piece] = inside ? size[H] : 0;
      at[piece] = inside ? Pack<Index, 4>{{image, channel, 0, column}} : Pack<Index, 4>{};
    }
  }

  // COUNT rows from `top` on, with zeros for what is outside the images.
  template <int COUNT = ROWS>
  INLINE Runs read(const T* data, const Index (&strides)[4], Index top) const {
    Runs runs = {};
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const T* source = data + (dot(at[piece], strides) + top * strides[2]);
#pragma unroll
      for (int row = 0; row < COUNT; ++row, source += strides[2]) {
        if (within(top + row, heights[piece])) load_run(runs[row][piece], source);
      }
    }
    return runs;
  }
};

// What a lane points at to move a piece of the first row. Channels-last, `ldmatrix` and `stmatrix` transpose: the
// columns of lane 8 m + 2 t + e are channel 2 m + e in the runs of the lanes 4 g + t.
template <int DEPTH>
INLINE T* address_of(Planes<DEPTH>& planes, int piece) {
  const Place place(piece, CHANNELS_LAST ? lane() % 8 / 2 : lane());
  return planes[place.channel + (CHANNELS_LAST ? lane() / 8 * 2 + lane() % 2 : 0)] + position(place.column);
}

template <int DEPTH, int N>
INLINE void put_row(Planes<DEPTH>& planes, int offset, const Pack<Vector<T, N>, PIECES>& runs) {
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    if constexpr (N == 8) stmatrix_x4_trans(address_of(planes, piece) + offset, runs[piece].pairs);
    else *reinterpret_cast<Run*>(address_of(planes, piece) + offset) = runs[piece];
  }
}

template <int DEPTH, int N>
INLINE void take_row(Planes<DEPTH>& planes, int offset, Pack<Vector<T, N>, PIECES>& runs) {
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    if constexpr (N == 8) ldmatrix_x4<true>(runs[piece].pairs, address_of(planes, piece) + offset);
    else runs[piece] = fetch<N>(address_of(planes, piece) + offset);
  }
}

// Fills all but the newest ROWS rows of a ring whose oldest is its first, from the image's row `top` on.
template <int DONE = 0>
INLINE void put_halo(Planes<RING>& ring, const Columns& columns, const T* x, const Index (&strides)[4], Index top) {
  if constexpr (DONE < HALO) {
    constexpr int COUNT = HALO - DONE < ROWS ? HALO - DONE : ROWS;
    const Runs runs = columns.read<COUNT>(x, strides, top + DONE);
#pragma unroll
    for (int row = 0; row < COUNT; ++row) put_row(ring, (DONE + row) * WIDTH, runs[row]);
    put_halo<DONE + COUNT>(ring, columns, x, strides, top);
  }
}

// Between moving rows and multiplying them. A warp moves only its own channel, unless they are last.
INLINE void sync_planes() { CHANNELS_LAST ? __syncthreads() : __syncwarp(); }

// Calls visit(row of results, row of the filter) for each pair that meets in this row of the ring.
template <class Visit>
INLINE void for_each_use(int row, Visit visit) {
#pragma unroll
  for (int tap = 0; tap < SIZE[H]; ++tap) {
    const int result = row - tap * DILATION[H];
    if (result >= 0 && result < ROWS) visit(result, tap);
  }
}

// Calls visit(strip, top, bottom) for each stretch of rows in a block's share. As in Stream-K, shares are equal,
// and may begin and end anywhere in a strip.
template <class Visit>
INLINE void for_each_stretch(const Strips& s, Index group, Visit visit) {
  const Index end = min((group + 1) * s.share, s.work);
  for (Index done = group * s.share; done < end;) {
    Index strip = done;
    const Index first = s.steps.divmod(strip), count = min(s.steps.value - first, end - done);
    visit(strip, first * ROWS, (first + count) * ROWS);
    done += count;
  }
}
