// What the kernels of interpolation share. They gather in both directions, so that neither needs atomics.
//
// A result's coordinates are (group, plane, spatial...), and then the channel if channels are innermost. A thread has
// VEC such channels, in PLANES planes, which share its weights.
// RANK: the spatial dimensions. BURST: 0, unless the blocks go through a contiguous source in order.
#pragma once
#include "filters.cuh"
#include "program.cuh"

using Acc = Wide<T>;
using Coordinates = Pack<Index, COORD_RANK>;
constexpr int LAST = RANK - 1;
constexpr bool INTERLEAVED = COORD_RANK > 2 + RANK;

struct Params {
  Axis axes[RANK];
  Index threads, planes;
  Divisor sizes[COORD_RANK];
  Index strides[COORD_RANK];  // The source's.
  Index elements;             // The source's.
  Divisor blocks_per_burst;
};

// Reads that are strewn among more writes cost DRAM some of its bandwidth. So now and then a block has L2 fetch
// BURST elements at once, some way ahead of the blocks that need them.
INLINE void prefetch(const T* x, const Params& p) {
  constexpr int AHEAD = 4, PIECE = 64 / sizeof(T);
  Index burst = blockIdx.x;
  if (p.blocks_per_burst.divmod(burst)) return;
  const Index start = (burst + AHEAD) * BURST, end = min(start + BURST, p.elements);
  for (Index i = start + Index(threadIdx.x) * PIECE; i < end; i += blockDim.x * PIECE) prefetch_l2(x + i);
}

// Its first plane and channel. Along the spatial dimensions they count threads.
INLINE Coordinates coordinates_of_thread(const Params& p) {
  Coordinates at = unravel(thread_index(), p.sizes);
  at[1] *= PLANES, at[COORD_RANK - 1] *= VEC;
  return at;
}

// Of the source's nth plane from a thread's first, or else its last, at the thread's channels.
INLINE Index plane_offset(const Params& p, const Coordinates& at, int n) {
  const Index channel = INTERLEAVED ? at[COORD_RANK - 1] * p.strides[COORD_RANK - 1] : 0;
  return at[0] * p.strides[0] + (n ? min(at[1] + n, p.planes - 1) : at[1]) * p.strides[1] + channel;
}
