// The second half of split-K: sums the splits' products in a fixed order, and runs the epilogue.
//
// TEAM: the warps that share a chunk, each with every so many of the splits. A block has one team, or teams of one.
// `partials` has each split's matrices, as FRAGMENTS. HALVES: as in tiles.cuh.
#include "epilogue.cuh"

constexpr int N = (HALVES ? 2 : 1) * CHUNK_COLUMNS, WIDTH = CHUNK_COLUMNS / 2;

struct Params {
  Extent extent, product;  // The latter has both halves.
  Divisor chunks[3];  // Matrices, and their chunks down and across.
  Index splits, split_stride;
};

KERNEL(THREADS) split_k(const float* partials, const Operands operands, const Params p) {
  pdl_wait();
  const int warp = threadIdx.x / 32;
  const int team = warp / TEAM, member = warp % TEAM;
  const auto at = unravel(Index(blockIdx.x) * (THREADS / 32 / TEAM) + team, p.chunks);
  if (at[0] >= p.chunks[0].value) return;
  const Chunk chunk{operands, p.extent, at[0], at[1] * CHUNK_ROWS, at[2] * CHUNK_COLUMNS};
  WarpEpilogue<1, N, 0> epilogue{chunk, static_cast<char*>(dynamic_shared()) + team * STAGING_BYTES};
  if (!member) epilogue.prefetch();

  float sums[1][N / 2] = {};
  partials += Chunk{operands, p.product, chunk.matrix, chunk.first_row, chunk.first_column}.fragment();
#pragma unroll 4
  for (Index split = member; split < p.splits; split += TEAM) {
#pragma unroll
    for (int i = 0; i < N / 2; i += 4) {
      const int column = i % WIDTH * 2;
      const Index skipped = i / WIDTH * p.extent.columns + (chunk.has_column(column) ? column : 0);
      const auto fragment = load<4>(partials + split * p.split_stride + skipped * CHUNK_ROWS);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[0][i + j] += fragment[j];
    }
  }
  if constexpr (TEAM > 1) {
    __shared__ float shares[TEAM][N / 2][32];
#pragma unroll
    for (int i = 0; i < N / 2; ++i) shares[member][i][lane()] = sums[0][i];
    __syncthreads();
    if (member) return;
#pragma unroll
    for (int i = N / 2; i < TEAM * N / 2; ++i) sums[0][i % (N / 2)] += shares[i / (N / 2)][i % (N / 2)][lane()];
  }
  epilogue.run(sums);
}
