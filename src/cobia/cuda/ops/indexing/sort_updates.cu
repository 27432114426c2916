// One pass of a stable sort of updates by target: a rank sort within each block, then multiway merges by binary
// search. Each thread counts the updates that precede its own.
//
// WAYS: how many sorted runs of `length` it merges. With 0, it finds the updates, and sorts each block's.
#include "updates.cuh"

INLINE void sort_block(const IndexArrays& arrays, Update* out, const Updates& updates) {
  __shared__ Index targets[THREADS];
  const Index n = thread_index();
  const int own = threadIdx.x;
  const Update update = n < updates.count ? updates.find(arrays, n) : Update{0, NO_TARGET};
  targets[own] = update.target;
  __syncthreads();
  int rank = 0;
#pragma unroll 8
  for (int i = 0; i < THREADS; ++i) {
    rank += targets[i] < update.target || (targets[i] == update.target && i < own);
  }
  if (n < updates.count) out[n - own + rank] = update;
}

template <int N>
INLINE void merge(const Update* in, Update* out, Index count, Index length) {
  const Index n = thread_index();
  if (n >= count) return;
  const Update update = in[n];
  const Index run = n / length, first = run / N * N, runs = (count - 1) / length + 1;
  // A binary search in each run, all in step so that their loads overlap. In its own, it finds itself.
  auto before = splat<N>(Index(0));
  for (Index step = length; step; step /= 2) {
#pragma unroll
    for (int way = 0; way < N; ++way) {
      const Index start = first + way < runs ? (first + way) * length : count, probe = before[way] + step - 1;
      const bool exists = probe < min(length, count - start);
      const Index at = exists ? start + probe : n, target = in[at].target;
      if (target < update.target || (target == update.target && at < n)) before[way] += step;
    }
  }
  Index rank = first * length;
#pragma unroll
  for (int way = 0; way < N; ++way) rank += before[way];
  out[rank] = update;
}

KERNEL(THREADS)
sort_updates(const IndexArrays arrays, const Update* in, Update* out, const Updates updates, const Index length) {
  pdl_wait();
  if constexpr (WAYS == 0) sort_block(arrays, out, updates);
  else merge<WAYS ? WAYS : 1>(in, out, updates.count, length);
}
