// Depthwise convolution, channels-last, in which nearly every instruction is a multiply-add. A thread keeps the whole
// filters of VEC channels in registers, and slides down a strip of the image. Each row that it reads adds to several
// rows of results, and each STRIDE rows complete one, as in a transposed-form FIR filter.
//
// T: the dtype. ROWS, COLUMNS: the window. WIDTH: a strip's. CHANNELS: of x and w, which lie side by side.
// AHEAD: how many steps its loads run ahead. BLOCKS: how many an SM should hold.
// BACKWARD: the filter is flipped, which gives the transpose (dgrad) if STRIDE is 1.
// A result's coordinates are (n, h, w, c).
#include "depthwise_epilogue.cuh"

constexpr int TAPS = ROWS * COLUMNS, SPAN = (WIDTH - 1) * STRIDE + COLUMNS, LANES = CHANNELS / VEC;
constexpr int OPEN = (ROWS + STRIDE - 1) / STRIDE;  // Rows of results that have had some of their terms.
using Pixel = Vector<T, VEC>;
using Filter = Pack<Pack<float, VEC>, TAPS>;
using Row = Pack<Pack<float, VEC>, WIDTH>;
using Lines = Pack<Pack<Pixel, SPAN>, STRIDE>;  // What one step reads.

struct Params {
  Index threads;
  Divisor counts[3];  // Images, and their strips down and across.
  Index strip_height, inputs[2], results[2], padding[2];
  Index x_strides[2];  // Of images and rows.
};

// Neighbouring threads' weights lie far apart, so the block reads them together.
INLINE Filter read_filter(const T* w) {
  constexpr int ALL = LANES * TAPS, NEEDED = (LANES < THREADS ? LANES : THREADS) * TAPS;
  __shared__ Pixel filters[NEEDED];
  const int first = blockIdx.x * Index(THREADS) % LANES * TAPS;
#pragma unroll
  for (int start = 0; start < NEEDED; start += THREADS) {
    const int i = start + threadIdx.x;
    if (i < NEEDED) filters[i] = fetch<VEC>(w + (first + i < ALL ? first + i : first + i - ALL) * VEC);
  }
  __syncthreads();
  const Pixel* own = filters + threadIdx.x % LANES * TAPS;
  Filter filter;
#pragma unroll
  for (int i = 0; i < TAPS * VEC; ++i) {
    filter[BACKWARD ? TAPS - 1 - i % TAPS : i % TAPS][i / TAPS] = own[i / VEC].get(i % VEC);
  }
  return filter;
}

// sums[i] has had the filter's rows before STRIDE * i, and now gets the next STRIDE of them.
INLINE void add_lines(Row (&sums)[OPEN], const Lines& lines, const Filter& filter) {
#pragma unroll
  for (int row = ROWS - 1; row >= 0; --row) {
#pragma unroll
    for (int t = 0; t < COLUMNS; ++t) {
#pragma unroll
      for (int i = 0; i < WIDTH * VEC; ++i) {
        const int j = i / VEC, c = i % VEC;
        sums[row / STRIDE][j][c] += lines[row % STRIDE][j * STRIDE + t].get(c) * filter[row * COLUMNS + t][c];
      }
    }
  }
}

KERNEL(THREADS, BLOCKS)
depthwise_sliding(const T* __restrict__ x, const T* __restrict__ w, const Operands epilogue, const Params p) {
  pdl_wait();
  const auto at = unravel(thread_index() / LANES, p.counts);
  const Index channel = thread_index() % LANES * VEC;
  const Index top = at[1] * p.strip_height, bottom = min(top + p.strip_height, p.results[0]);
  // The last strip overlaps the one before it. Both write the same there, since no input is the output.
  const Index left = min(at[2] * WIDTH, p.results[1] - WIDTH), first = left * STRIDE - p.padding[1];
  const bool has_strip = thread_index() < p.threads;
  const Index end = has_strip ? min((bottom - 1) * STRIDE + ROWS - p.padding[0], p.inputs[0]) : 0;
  x += at[0] * p.x_strides[0] + first * CHANNELS + channel;

  const auto read = [&](Index step) {
    Lines lines = {};
#pragma unroll
    for (int i = 0; i < STRIDE; ++i) {
      const Index row = step * STRIDE + i - p.padding[0], width = within(row, end) ? p.inputs[1] : 0;
      const T* source = x + row * p.x_strides[1];
#pragma unroll
      for (int j = 0; j < SPAN; ++j) {
        if (within(first + j, width)) lines[i][j] = fetch<VEC>(source + j * CHANNELS);
      }
    }
    return lines;
  };

  Index step = max(top, p.padding[0] / STRIDE);
  Lines ahead[AHEAD];
#pragma unroll
  for (int i = 0; i < AHEAD; ++i) ahead[i] = read(step + i);
  const Filter filter = read_filter(w);
  if (!has_strip) return;

  Row sums[OPEN] = {};
  const auto finish_step = [&] {
    const Index done = step++ - (OPEN - 1);
    if (done >= top) apply_epilogue_along<2>(epilogue, {{at[0], done, left, channel}}, left + WIDTH, sums[OPEN - 1]);
#pragma unroll
    for (int i = OPEN - 1; i > 0; --i) sums[i] = sums[i - 1];
    sums[0] = {};
  };

  const Index steps = bottom + OPEN - 1, steps_with_rows = min((end + p.padding[0] + STRIDE - 1) / STRIDE, steps);
#pragma unroll 1
  while (step < steps_with_rows) {
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      if (i && step >= steps_with_rows) break;
      const Lines lines = ahead[i];
      ahead[i] = read(step + AHEAD);
      add_lines(sums, lines, filter);
      finish_step();
    }
  }
#pragma unroll 1
  while (step < steps) finish_step();  // The rest is padding.
}
