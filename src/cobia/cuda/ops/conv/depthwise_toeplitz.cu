// Depthwise convolution or, with BACKWARD, its transpose (dgrad), as products by banded Toeplitz matrices: 16 segments
// of a row, each with the columns that follow it, times a row of the filter shifted by each column of a segment.
//
// A result's coordinates are (n, c, h, w), with c moved to the end if CHANNELS_LAST.
#include "depthwise_epilogue.cuh"
#include "depthwise_toeplitz.cuh"

struct Params {
  Strips strips;
  Index x_strides[4], w_strides[3];
};

// A Toeplitz matrix is constant along its diagonals. A lane needs two neighbouring ones in a register, so entry i has
// diagonal i - MAIN and the next.
constexpr int MAIN = SEGMENT - 1, DIAGONALS = 16 * SLICES + SEGMENT;
using Filter = Pack<T, 2>[SIZE[H]][DIAGONALS];
using Sums = float[ROWS][UNITS][4];

struct Shared {
  Planes<RING> ring;
  alignas(16) Filter filters[CHANNELS];
};

INLINE void read_filters(Filter* own, const T* w, const Params& p, Index first_channel) {
  constexpr int TAPS = SIZE[H] * SIZE[W];
  for (int i = lane(); i < OWN * sizeof(Filter) / 16; i += 32) reinterpret_cast<Vector<T, 8>*>(own)[i] = {};
  __syncwarp();
#pragma unroll 4
  for (int i = lane(); i < OWN * TAPS; i += 32) {
    const int tap = BACKWARD ? TAPS - 1 - i % TAPS : i % TAPS;
    const Index channel = min(first_channel + i / TAPS, p.strips.channels - 1);
    const T weight = w[dot(Pack<Index, 3>{{channel, tap / SIZE[W], tap % SIZE[W]}}, p.w_strides)];
    Pack<T, 2>* entry = own[i / TAPS][i % TAPS / SIZE[W]] + MAIN + SHIFT + i % SIZE[W] * DILATION[W];
    entry[0][0] = entry[-1][1] = weight;
  }
}

INLINE void multiply(Sums& sums, const T* ring, int oldest, const Filter& filter) {
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    unsigned bands[SIZE[H]][UNITS + 1];  // Of 8 x 8 blocks. The last unit needs the first two.
#pragma unroll
    for (int i = 0; i < SIZE[H] * (UNITS + 1); ++i) {
      const int tap = i / (UNITS + 1), block = i % (UNITS + 1);
      const int entry = slice * 16 + block * 8 + lane() % 4 * 2 + 7 - lane() / 4;
      bands[tap][block] = fetch<2>(filter[tap][entry].values).pairs[0];
    }
    // The last segments wrap round. What they find there meets zeros, or makes results beyond ADVANCE.
    const T* segment = ring + position(lane() % 16 * SEGMENT + lane() / 16 * 8 + slice * 16);
#pragma unroll
    for (int row = 0; row < RING; ++row) {
      unsigned inputs[4];
      ldmatrix_x4<false>(inputs, segment + ring_offset(oldest, row));
      for_each_use(row, [&](int result, int tap) {
#pragma unroll
        for (int i = 0; i < UNITS; ++i) mma_m16n8k16<BFLOAT16>(sums[result][i], inputs, bands[tap] + UNITS - 1 - i);
      });
    }
  }
}

// Calls visit(row, column, two sums side by side) for all that a lane has.
template <class Visit>
INLINE void for_each_pair(Sums& sums, Visit visit) {
#pragma unroll
  for (int i = 0; i < ROWS * UNITS * 2; ++i) {
    const int row = i / 2 / UNITS, unit = i / 2 % UNITS, segment = i % 2 * 8 + lane() / 4;
    visit(row, segment * SEGMENT + unit * 8 + lane() % 4 * 2, sums[row][unit] + i % 2 * 2);
  }
}

// The matrices' zeros turn an infinity or a NaN into NaNs beyond its windows. A lane that meets one starts again,
// tap by tap.
INLINE void redo_if_nan(Sums& sums, const T* ring, int oldest, const Filter& filter) {
  float total = 0;
  for_each_pair(sums, [&](int, int, float* pair) { total += pair[0] + pair[1]; });
  if (total == total) return;
  for_each_pair(sums, [](int, int, float* pair) { pair[0] = pair[1] = 0; });
#pragma unroll 1
  for (int tap = 0; tap < SIZE[H] * SIZE[W]; ++tap) {
    const int down = tap / SIZE[W] * DILATION[H], across = SHIFT + tap % SIZE[W] * DILATION[W];
    const float weight = widen(filter[tap / SIZE[W]][MAIN + across][0]);
    for_each_pair(sums, [&](int row, int column, float* pair) {
      const T* inputs = ring + ring_offset(oldest, row + down);
      pair[0] += weight * widen(inputs[position(column + across)]);
      pair[1] += weight * widen(inputs[position(column + across + 1)]);
    });
  }
}

// Replaces a channel's oldest ROWS rows, which no later step needs, with its results.
INLINE void convolve(T* ring, int oldest, const Filter& filter) {
  Sums sums = {};
  multiply(sums, ring, oldest, filter);
  redo_if_nan(sums, ring, oldest, filter);
  __syncwarp();
  for_each_pair(sums, [&](int row, int column, float* pair) {
    store<2>(ring + ring_offset(oldest, row) + position(column), pair);
  });
}

INLINE void write_results(const Operands& epilogue, const Columns& columns, Index top, const Runs& results) {
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    Pack<Pack<float, RUN>, ROWS> runs;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) runs[row] = unpack(results[row][piece]);
    const Index n = columns.at[piece][0], c = columns.at[piece][1], w = columns.at[piece][3];
    if constexpr (CHANNELS_LAST) apply_epilogue_along<1>(epilogue, {{n, top, w, c}}, columns.heights[piece], runs);
    else apply_epilogue_along<2>(epilogue, {{n, c, top, w}}, columns.heights[piece], runs);
  }
}

KERNEL(THREADS, BLOCKS)
depthwise_toeplitz(const T* __restrict__ x, const T* __restrict__ w, const Operands epilogue, const Params p) {
  pdl_wait();
  const Strips& s = p.strips;
  Shared& shared = *static_cast<Shared*>(dynamic_shared());
  Index group = blockIdx.x;  // Channels vary fastest, so that blocks which share cache lines run together.
  const Index first_channel = s.channel_blocks.divmod(group) * CHANNELS;
  const Index own_channel = first_channel + warp() * OWN;
  prefetch_l2(w + min(own_channel + lane() % OWN, s.channels - 1) * p.w_strides[0] + lane() % SIZE[H] * p.w_strides[1]);
  bool has_filters = false;  // They wait until the first rows are on their way.

  for_each_stretch(s, group, [&](Index strip, Index top, Index bottom) {
    const Columns inputs(s, first_channel, strip, false), outputs(s, first_channel, strip, true);
    Runs next = inputs.read(x, p.x_strides, top - s.top_padding + HALO);
    put_halo(shared.ring, inputs, x, p.x_strides, top - s.top_padding);
    if (!has_filters) read_filters(shared.filters + warp() * OWN, w, p, own_channel);
    has_filters = true;
#pragma unroll 1
    for (int oldest = 0; top < bottom; top += ROWS, oldest = ring_offset(oldest, ROWS) / WIDTH) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) put_row(shared.ring, ring_offset(oldest, HALO + row), next[row]);
      next = inputs.read(x, p.x_strides, top + ROWS < bottom ? top + ROWS - s.top_padding + HALO : -ROWS);
      sync_planes();
#pragma unroll 1
      for (int c = warp() * OWN; c < (warp() + 1) * OWN; ++c) convolve(shared.ring[c], oldest, shared.filters[c]);
      sync_planes();
      Runs results;
#pragma unroll
      for (int row = 0; row < ROWS; ++row) take_row(shared.ring, ring_offset(oldest, row), results[row]);
      __syncwarp();  // The warp puts its next rows where it took these.
      write_results(epilogue, outputs, top, results);
    }
  });
}
