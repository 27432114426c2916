// The second half of split-K: sums the splits' products in their order, and runs the epilogue. A warp has one chunk.
//
// `partials` is (splits, matrices, rows, pitch). HALVES: as in tiles.cuh.
#include "epilogue.cuh"

constexpr int N = (HALVES ? 2 : 1) * CHUNK_COLUMNS, WIDTH = CHUNK_COLUMNS / 2;

struct Params {
  Extent extent;
  Divisor chunks[3];  // Matrices, and their chunks down and across.
  Index splits, split_stride, pitch;
};

KERNEL(THREADS) split_k(const float* partials, const Operands operands, const Params p) {
  pdl_wait();
  const int warp = threadIdx.x / 32;
  const auto at = unravel(Index(blockIdx.x) * (THREADS / 32) + warp, p.chunks);
  if (at[0] >= p.chunks[0].value) return;
  const Chunk chunk{operands, p.extent, at[0], at[1] * CHUNK_ROWS, at[2] * CHUNK_COLUMNS};
  WarpEpilogue<1, N, 0> epilogue{chunk, static_cast<char*>(dynamic_shared()) + warp * STAGING_BYTES};
  epilogue.start_loads(0);

  float sums[1][N / 2] = {};
  partials += (chunk.matrix * p.extent.rows + chunk.first_row) * p.pitch + chunk.first_column;
#pragma unroll 4
  for (Index split = 0; split < p.splits; ++split, partials += p.split_stride) {
#pragma unroll
    for (int i = 0; i < N / 2; i += 2) {
      const int row = row_of(i), column = column_of(i % WIDTH);
      const bool is_inside = chunk.has_row(row) && chunk.has_column(column);
      const float* source = partials + row * p.pitch + i / WIDTH * p.extent.columns + column;
      const auto pair = is_inside ? fetch<2>(source) : Vector<float, 2>{};
      sums[0][i] += pair.get(0), sums[0][i + 1] += pair.get(1);
    }
  }
  epilogue.run(sums);
}
