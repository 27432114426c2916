// The pass over the data: a partial state for each sample, channel and part of the positions. A thread sums its
// moments by the shifted-data method, and the block merges them by Chan's formula.
//
// A block is `rows` threads deep in positions, and `lanes` wide in channels. The parts interleave, and go
// from the last position to the first. The next pass then starts on what is still in L2.
//
// VEC: elements in a run. ACROSS: runs lie across channels. Else they lie along positions, which count runs.
// DY_VECTOR: a run of dy is side by side and aligned, as one of x always is.
#include "channel_norm.cuh"

constexpr int WIDTH = ACROSS ? VEC : 1;              // Channels a thread.
constexpr int LOADS = sizeof(T) * VEC < 16 ? 8 : 4;  // In flight.
constexpr int UNROLL = GRADIENT ? LOADS / 2 : LOADS;

struct Params {
  Divisor grid[3];  // Samples, parts, and tiles of channels.
  Divisor rows, lanes;
  Index dy_step;  // Within a run.
};

INLINE auto fetch_dy(const T* source, Index step) {
  if constexpr (DY_VECTOR) {
    return fetch<VEC>(source);
  } else {
    Vector<T, VEC, false> run;
#pragma unroll
    for (int i = 0; i < VEC; ++i) run.values[i] = source[i * step];
    return run;
  }
}

// The states of a thread's channels, over the positions `last`, `last - stride` and so on.
template <class S>
INLINE Pack<S, WIDTH> accumulate(const Arrays& a, const Params& p, Index sample, Index channel, Index last,
                           Index stride) {
  const T* x = a.at<X, T>(sample, channel);
  Pack<Acc, VEC> centre, first = {}, second = {};
  if constexpr (is_same<S, Moments>) {
    // Any of the thread's own values is near enough to their mean, since it has only so many.
    centre = load<VEC>(x + a.offset<X>(last));
  } else {
#pragma unroll
    for (int i = 0; i < VEC; ++i) centre[i] = *a.at<MEAN>(sample, channel + i % WIDTH);
  }

  Acc count = 0;
  for (Index position = last; position >= 0; position -= UNROLL * stride) {
    Vector<T, VEC> xs[UNROLL];
    decltype(fetch_dy(x, 0)) dys[UNROLL] = {};
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      // A run beyond the end adds nothing: its x is the centre, or its dy is zero.
      const bool exists = position >= u * stride;
      const Index at = exists ? position - u * stride : last;
      count += exists;
      xs[u] = fetch<VEC>(x + a.offset<X>(at));
      if constexpr (is_same<S, Sums>) {
        if (exists) dys[u] = fetch_dy(a.at<DY, T>(sample, channel) + a.offset<DY>(at), p.dy_step);
      }
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
#pragma unroll
      for (int i = 0; i < VEC; ++i) {
        const Acc deviation = xs[u].get(i) - centre[i], factor = GRADIENT ? dys[u].get(i) : deviation;
        first[i] += factor;
        second[i] += factor * deviation;
      }
    }
  }

  Pack<S, WIDTH> states;
#pragma unroll
  for (int i = 0; i < VEC; ++i) {
    S state;
    if constexpr (is_same<S, Sums>) {
      state = {first[i], second[i] * *a.at<RSTD>(sample, channel + i % WIDTH)};
    } else {
      const Acc shift = first[i] * (1 / count);
      state = {count, centre[i] + shift, second[i] - first[i] * shift};
    }
    if (i < WIDTH) states[i % WIDTH] = state;
    else states[0].merge(state);
  }
  return states;
}

KERNEL(THREADS, 4) channel_parts(const Arrays a, const Params p) {
  pdl_wait();
  __shared__ State matrix[THREADS * WIDTH];
  const auto block = unravel(Index(gridDim.x - 1 - blockIdx.x), p.grid);
  const Index sample = block[0], part = block[1], parts = p.grid[1].value;
  const int rows = p.rows.value, columns = p.lanes.value * WIDTH;
  Index outer = threadIdx.x;
  const Index inner = (ACROSS ? p.lanes : p.rows).divmod(outer);
  const Index row = ACROSS ? outer : inner, column = (ACROSS ? inner : outer) * WIDTH;
  const Index start = block[2] * columns, last = a.positions - 1 - (part * rows + row);

  if (row < rows && column < columns) {
    Pack<State, WIDTH> states = {};
    if (start + column < a.channels && last >= 0) {
      states = accumulate<State>(a, p, sample, start + column, last, parts * rows);
    }
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) matrix[row * columns + column + i] = states[i];
  }
  merge_rows(matrix, rows, columns);
  for (int i = threadIdx.x; i < columns && start + i < a.channels; i += THREADS) {
    a.at<PARTS, State>(sample, start + i)[part] = matrix[i];
  }
}
