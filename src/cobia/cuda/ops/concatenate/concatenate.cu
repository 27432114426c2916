// Joins matrices side by side. Threads follow the result, so that no sector of it is written in two parts.
//
// PIECES: how many there are. WORD: bytes that never lie in two of them, and that one load takes.
// VEC: words in a run, which one store takes. RUNS: runs a thread, all loaded before any is stored.
#include "common.cuh"

using Word = Vector<Unsigned<(WORD < 4 ? WORD : 4)>, (WORD + 3) / 4>;
using Run = Vector<Word, VEC>;

struct Arrays {
  const void* x[PIECES];
  void* y;
};

struct Params {
  Index count;
  Divisor width;
  Index starts[PIECES + 1];  // Each piece's first column.
};

INLINE Word read(const Arrays& arrays, const Params& p, Index row, Index column) {
  const void* x = arrays.x[0];
  Index start = 0, end = p.starts[1];
#pragma unroll
  for (int n = 1; n < PIECES; ++n) {
    if (column >= p.starts[n]) x = arrays.x[n], start = p.starts[n], end = p.starts[n + 1];
  }
  return static_cast<const Word*>(x)[row * (end - start) + column - start];
}

KERNEL(THREADS) concatenate(const Arrays arrays, const Params p) {
  pdl_wait();
  const auto start = [](int run) { return run_start<THREADS, RUNS, VEC>(run); };
  Run runs[RUNS] = {};
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    Index row = start(run);
    const Index first = p.width.divmod(row);
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      const bool is_next = first + i >= p.width.value;  // A row is no shorter than a run.
      if (start(run) + i < p.count) runs[run].values[i] = read(arrays, p, row + is_next, first + i - is_next * p.width.value);
    }
  }
#pragma unroll
  for (int run = 0; run < RUNS; ++run) store_before(static_cast<Word*>(arrays.y), start(run), p.count, runs[run]);
}
