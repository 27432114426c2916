// Adds up, in a fixed order, the sums of dK and dV that blocks left for each split of the rows.
//
// T: the gradients' dtype. RANK: how many coordinates a key has. A thread takes four columns of one gradient.
#include "common.cuh"

struct Params {
  Index count, splits, qk_dim;
  Divisor quads, sizes[RANK];
  Index dk_strides[RANK], dv_strides[RANK];
};

KERNEL(THREADS) attention_backward_sum(const float* __restrict__ sums, T* dk, T* dv, const Params p) {
  pdl_wait();
  Index key = thread_index();
  if (key >= p.count) return;
  const Index column = p.quads.divmod(key) * 4;

  Pack<float, 4> total = {};
#pragma unroll 8
  for (Index split = 0; split < p.splits; ++split) {
    const auto part = load<4>(sums + (key * p.splits + split) * p.quads.value * 4 + column);
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i] += part[i];
  }
  const auto at = unravel(key, p.sizes);
  if (column < p.qk_dim) store(dk + dot(at, p.dk_strides) + column, total);
  else store(dv + dot(at, p.dv_strides) + column - p.qk_dim, total);
}
