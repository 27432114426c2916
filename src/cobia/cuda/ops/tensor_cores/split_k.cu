// The second half of split-K: sums the splits' products in their order, and runs the epilogue. A warp has one chunk.
//
// `partials` is (splits, matrices, rows, pitch). HALVES: as in tiles.cuh.
#include "epilogue.cuh"

struct Params {
  Extent extent;
  Divisor chunks[3];  // Matrices, and their chunks down and across.
  Index splits, split_stride, pitch;
};

INLINE Pack<float, 2 * RUN> sum_splits(const float* partials, const Params& p, const Index (&offsets)[2]) {
  auto sums = splat<2 * RUN>(0.0f);
#pragma unroll 4
  for (Index split = 0; split < p.splits; ++split, partials += p.split_stride) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto run = fetch<RUN>(partials + offsets[half]);
#pragma unroll
      for (int i = 0; i < RUN; ++i) sums[half * RUN + i] += run.get(i);
    }
  }
  return sums;
}

KERNEL(THREADS) split_k(const float* partials, const Operands epilogue, const Params p) {
  pdl_wait();
  const auto at = unravel(Index(blockIdx.x) * (THREADS / 32) + Index(threadIdx.x) / 32, p.chunks);
  if (at[0] >= p.chunks[0].value) return;
  const Place place(p.extent, at[0], at[1] * CHUNK_ROWS, at[2] * CHUNK_COLUMNS);
  Fetched fetched;
  program(FetchAccessor{epilogue, place, &fetched});

  const Index offsets[] = {place.rows[0] * p.pitch + place.at[0][COLUMN], place.rows[1] * p.pitch + place.at[1][COLUMN]};
  ChunkAccessor accessor{epilogue, place, fetched, sum_splits(partials, p, offsets)};
  if constexpr (HALVES) accessor.second_result = sum_splits(partials + p.extent.columns, p, offsets);
  program(accessor);
}
