// Depthwise convolution of stride 1 by a large window, channels-last. Arithmetic bounds it, so nearly every instruction
// must be a multiply-add: a thread keeps one channel's whole filter in registers, and slides down a strip of the image.
// Each row that it reads adds to ROWS rows of results and completes one, as in a transposed-form FIR filter.
//
// T: the dtype. ROWS, COLUMNS: the window. WIDTH: a strip's. CHANNELS: of x and w, which lie side by side.
// BACKWARD: the filter is flipped, which gives the transpose (dgrad).
// A result's coordinates are (n, c, h, w).
#include "program.cuh"

constexpr int TAPS = ROWS * COLUMNS, SPAN = WIDTH + COLUMNS - 1;
using Row = Pack<Wide<T>, WIDTH>;

struct Params {
  Index threads;
  Divisor counts[3];  // Images, and their strips down and across.
  Index strip_height, inputs[2], results[2], padding[2];
  Index x_strides[2];  // Of images and rows.
};

// Neighbouring threads' weights lie far apart, so the block reads them together.
INLINE Pack<Wide<T>, TAPS> read_filter(const T* w) {
  constexpr int ALL = CHANNELS * TAPS, NEEDED = (CHANNELS < THREADS ? CHANNELS : THREADS) * TAPS;
  __shared__ T filters[NEEDED];
  const int first = blockIdx.x * Index(THREADS) % CHANNELS * TAPS;
#pragma unroll
  for (int start = 0; start < NEEDED; start += THREADS) {
    const int i = start + threadIdx.x;
    if (i < NEEDED) filters[i] = w[first + i < ALL ? first + i : first + i - ALL];
  }
  __syncthreads();
  const T* own = filters + threadIdx.x % CHANNELS * TAPS;
  Pack<Wide<T>, TAPS> filter;
#pragma unroll
  for (int i = 0; i < TAPS; ++i) filter[BACKWARD ? TAPS - 1 - i : i] = widen(own[i]);
  return filter;
}

KERNEL(THREADS, 3) depthwise_sliding(const T* __restrict__ x, const T* __restrict__ w, const Operands epilogue,
                                     const Params p) {
  pdl_wait();
  const auto filter = read_filter(w);
  if (thread_index() >= p.threads) return;
  const auto at = unravel(thread_index() / CHANNELS, p.counts);
  const Index channel = thread_index() % CHANNELS;
  const Index top = at[1] * p.strip_height, bottom = min(top + p.strip_height, p.results[0]);
  // The last strip overlaps the one before it. Both write the same there, since no input is the output.
  const Index left = min(at[2] * WIDTH, p.results[1] - WIDTH);
  const Index first = left - p.padding[1];
  x += at[0] * p.x_strides[0] + first * CHANNELS + channel;

  const auto read = [&](Index row) {
    const T* source = x + min(row, p.inputs[0] - 1) * p.x_strides[1];
    Pack<Wide<T>, SPAN> line;
#pragma unroll
    for (int j = 0; j < SPAN; ++j) line[j] = widen(within(first + j, p.inputs[1]) ? source[j * CHANNELS] : T{});
    return line;
  };

  Row sums[ROWS] = {};  // Each has had the filter's rows up to its own number.
  const auto shift = [&] {
#pragma unroll
    for (int i = ROWS - 1; i > 0; --i) sums[i] = sums[i - 1];
    sums[0] = {};
  };

  Index row = max(top - p.padding[0], Index(0)), done = row + p.padding[0] - (ROWS - 1);
  auto line = read(row);
#pragma unroll 1
  for (; done < bottom && row < p.inputs[0]; ++done) {
    const auto next = read(++row);
    shift();
#pragma unroll
    for (int i = ROWS - 1; i >= 0; --i) {
#pragma unroll
      for (int t = 0; t < COLUMNS; ++t) {
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) sums[i][j] += line[j + t] * filter[i * COLUMNS + t];
      }
    }
    if (done >= top) apply_epilogue(epilogue, {{at[0], channel, done, left}}, sums[ROWS - 1]);
    line = next;
  }
#pragma unroll 1
  for (; done < bottom; ++done) {  // The rest is padding.
    shift();
    if (done >= top) apply_epilogue(epilogue, {{at[0], channel, done, left}}, sums[ROWS - 1]);
  }
}
