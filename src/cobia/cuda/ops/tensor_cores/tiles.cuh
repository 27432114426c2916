// How a product is cut into tiles, for every main loop. A convolution is a product too, an implicit GEMM: each row of
// `a` is one window of the image, and the summed dimension runs over the taps and then the channels.
// GATHERS_B: it is a filter gradient instead. Then each k of `b` is one window, and each of the batch one tap.
//
// RANK: a convolution's spatial dimensions, or 0. TILE_M, TILE_N: the results that one tile has.
// STEP_K: how much of the depth a step multiplies. It is less than TILE_K where that spares multiplying zeros.
// HALVES: the epilogue takes column j of the product together with column j + columns. Half of a tile is from each.
#pragma once
#include "common.cuh"

constexpr int TILE_K = 64;  // That a step loads: 128 bytes, which is the width of the swizzle.
constexpr bool GATHERS_A = RANK && !GATHERS_B;
constexpr int TILE_COLUMNS = HALVES ? TILE_N / 2 : TILE_N;

struct Tile {
  Index m, n;  // Its place among the tiles.
  Index batch;
  Index matrix;  // Of the result. Under split-K, each split has a batch of them.
  Index first_step, end_step;
};

// Tiles are numbered along bands of a few columns, so that those that run together share their operands in L2.
// This is CUTLASS's rasterization, or Triton's grouped ordering.
struct Scheduler {
  Index count;
  Divisor per_matrix, batch, per_band, band, last_band;
  Index full_bands;
  Index steps, steps_per_split;

  INLINE Tile tile(Index number) const {
    Index band_number = per_matrix.divmod(number);
    const Index matrix = number, in_batch = batch.divmod(number);
    Index m = per_band.divmod(band_number);
    const Index n = band_number * band.value + (band_number < full_bands ? band.divmod(m) : last_band.divmod(m));
    const Index first = number * steps_per_split;
    return {m, n, in_batch, matrix, first, min(first + steps_per_split, steps)};
  }
};

struct Step {
  Pack<Index, RANK + 1> tap;  // How far from a window's corner it is, in each dimension.
  Index k;                    // The first channel.
  Index matrix;               // Of each factor that is not gathered.
};

struct Windows {
  Divisor rows[RANK + 1];  // The images, and their windows in each dimension.
  Index strides[RANK + 1], lower[RANK + 1];
  Divisor steps[RANK + 1];  // The taps in each dimension, and the steps of one.
  Index dilations[RANK + 1], filter_strides[RANK + 1], first_filter;

  // The image of a row, and the pixel at its window's corner.
  INLINE Pack<Index, RANK + 1> corner(Index row) const {
    auto at = unravel(row, rows);
#pragma unroll
    for (int d = 1; d <= RANK; ++d) at[d] = at[d] * strides[d] + lower[d];
    return at;
  }

  INLINE Step step(const Tile& tile, Index number) const {
    if constexpr (!RANK) {
      const Index k = steps[0].divmod(number) * STEP_K;
      return {{}, k, tile.batch + number};
    }
    const auto at = unravel(GATHERS_B ? tile.batch * steps[RANK].value : number, steps);
    Step step{{}, (GATHERS_B ? number : at[RANK]) * STEP_K, first_filter};
#pragma unroll
    for (int d = 1; d <= RANK; ++d) {
      step.tap[d] = at[d - 1] * dilations[d];
      step.matrix += at[d - 1] * filter_strides[d];
    }
    return step;
  }
};
