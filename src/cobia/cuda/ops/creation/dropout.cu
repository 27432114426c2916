// Dropout in one pass, with a mask from Philox4x32-10. Each thread takes a run of elements that share counters.
//
// Counters follow row-major order, but threads follow the order of memory, so any layout is read in full lines.
// T: the type. VEC: elements in a run. RANK: dimensions. IS_VECTOR: runs are side by side and aligned.
#include "philox.cuh"

struct Params {
  double scale;
  uint64 threshold;
  Index threads, length;       // That of a row.
  Index x_step, out_step;      // Along a row.
  Divisor sizes[RANK];         // Of the box of runs, in the order of memory.
  Index run_strides[RANK];     // To a run's number within its row.
  Index number_strides[RANK];  // To the row-major number of the row's first element.
  Index x_strides[RANK], out_strides[RANK];
};

KERNEL(THREADS) dropout(const T* x, const uint64* state, T* out, const Params p) {
  pdl_wait();
  if (thread_index() >= p.threads) return;
  const auto at = unravel(thread_index(), p.sizes);
  const Index row = dot(at, p.number_strides);
  const Index first = dot(at, p.run_strides) * VEC - (row & (VEC - 1));  // A row may start within a run.
  x += dot(at, p.x_strides), out += dot(at, p.out_strides);

  const bool is_whole = IS_VECTOR && first + VEC <= p.length;
  auto values = splat<VEC>(Wide<T>(0));
  if (is_whole) {
    values = load<VEC>(x + first);
  } else {
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      if (within(first + i, p.length)) values[i] = widen(x[(first + i) * p.x_step]);
    }
  }
#pragma unroll
  for (int i = 0; i < VEC; i += 4) {
    const auto words = philox(state[0], uint64(row + first + i) / 4, state[1]);
#pragma unroll
    for (int k = 0; k < 4; ++k) values[i + k] *= words[k] >= unsigned(p.threshold) ? Wide<T>(p.scale) : 0;
  }
  if (is_whole) return store(out + first, values);
#pragma unroll
  for (int i = 0; i < VEC; ++i) {
    if (within(first + i, p.length)) out[(first + i) * p.out_step] = narrow<T>(values[i]);
  }
}
