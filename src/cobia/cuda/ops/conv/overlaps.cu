// col2im, as a gather, which needs no atomics: each element of the image sums its terms from every patch that covers
// it. The patches are dense and channels-last. A result's coordinates are (n, spatial..., channel).
//
// T, RANK, CHANNELS, SIZE[RANK], STRIDE[RANK], DILATION[RANK]: the patches' dtype and shape.
// VEC: channels a thread.
#include "program.cuh"

struct Params {
  Index threads;
  Divisor sizes[COORD_RANK];
  Index patches[RANK], before[RANK];
  Index strides[1 + RANK];  // From patch to patch.
};

template <int D = 0>
INLINE void gather(const T* source, const Pack<Index, COORD_RANK>& at, const Params& p, Pack<T, VEC>& sums,
                   int tap = 0) {
  if constexpr (D == RANK) {
    const auto values = load<VEC>(source + tap * CHANNELS);
#pragma unroll
    for (int i = 0; i < VEC; ++i) sums[i] += values[i];
  } else {
    for (int t = 0; t < SIZE[D]; ++t) {
      const Index start = at[1 + D] + p.before[D] - t * DILATION[D], patch = start / STRIDE[D];
      if (start % STRIDE[D] || !within(patch, p.patches[D])) continue;
      gather<D + 1>(source + patch * p.strides[1 + D], at, p, sums, tap * SIZE[D] + t);
    }
  }
}

KERNEL(THREADS) overlaps(const T* __restrict__ patches, const Operands epilogue, const Params p) {
  pdl_wait();
  if (thread_index() >= p.threads) return;
  auto at = unravel(thread_index(), p.sizes);
  at[1 + RANK] *= VEC;
  auto sums = splat<VEC>(T(0));
  gather(patches + at[0] * p.strides[0] + at[1 + RANK], at, p, sums);
  apply_epilogue(epilogue, at, sums);
}
