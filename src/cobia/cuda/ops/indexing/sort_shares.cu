// One pass of a stable sort of shares by their targets. Each thread counts the shares that precede its own.
//
// WAYS: how many sorted runs of `length` it merges. With 0, it finds the shares, and sorts each block's.
#include "shares.cuh"

INLINE void sort_block(const IndexArrays& arrays, Share* out, const Shares& shares) {
  __shared__ Index targets[THREADS];
  const Index n = thread_index();
  const int own = threadIdx.x;
  const Share share = n < shares.count ? shares.find(arrays, n) : Share{0, NOWHERE};
  targets[own] = share.target;
  __syncthreads();
  int rank = 0;
#pragma unroll 8
  for (int i = 0; i < THREADS; ++i) {
    rank += targets[i] < share.target || (targets[i] == share.target && i < own);
  }
  if (n < shares.count) out[n - own + rank] = share;
}

template <int N>
INLINE void merge(const Share* in, Share* out, Index count, Index length) {
  const Index n = thread_index();
  if (n >= count) return;
  const Share share = in[n];
  const Index run = n / length, first = run / N * N, runs = (count - 1) / length + 1;
  // A binary search in each run, all in step so that their loads overlap. In its own, it finds itself.
  auto before = splat<N>(Index(0));
  for (Index step = length; step; step /= 2) {
#pragma unroll
    for (int way = 0; way < N; ++way) {
      const Index start = first + way < runs ? (first + way) * length : count, probe = before[way] + step - 1;
      const bool exists = probe < min(length, count - start);
      const Index at = exists ? start + probe : n, target = in[at].target;
      if (target < share.target || (target == share.target && at < n)) before[way] += step;
    }
  }
  Index rank = first * length;
#pragma unroll
  for (int way = 0; way < N; ++way) rank += before[way];
  out[rank] = share;
}

KERNEL(THREADS)
sort_shares(const IndexArrays arrays, const Share* in, Share* out, const Shares shares, const Index length) {
  pdl_wait();
  if constexpr (WAYS == 0) sort_block(arrays, out, shares);
  else merge<WAYS ? WAYS : 1>(in, out, shares.count, length);
}
