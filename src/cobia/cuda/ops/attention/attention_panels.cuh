// SIMT GEMMs of tiles that pass through shared memory in panels of 32 columns.
//
// A team of 16 threads has TEAM_ROWS rows of the left operand. The right one has 64, which its members split.
#pragma once
#include "online_softmax.cuh"

constexpr int TEAM = 16, ROWS = THREADS / TEAM * TEAM_ROWS, INNER_TILE = 64, PANEL = 32;
constexpr int VEC = 16 / sizeof(Real);  // Rows are padded by so much, against bank conflicts.

struct alignas(16) Panels {
  Real left[ROWS][PANEL + VEC], right[INNER_TILE][PANEL + VEC], weights[ROWS][INNER_TILE + VEC];
};

// Copies a panel. `row_at` gives a row's address, or null; that and columns from `columns` on give zeros.
template <int COUNT, class Rows>
INLINE void stage(Real (&panel)[COUNT][PANEL + VEC], Rows row_at, Index first, Index columns, Index stride) {
  constexpr int STEP = THREADS / PANEL;
  const int column = threadIdx.x % PANEL, row = threadIdx.x / PANEL;
  Real values[COUNT / STEP];
#pragma unroll
  for (int i = 0; i < COUNT / STEP; ++i) {
    const T* source = row_at(row + i * STEP);
    values[i] = source && first + column < columns ? widen(source[(first + column) * stride]) : 0;
  }
#pragma unroll
  for (int i = 0; i < COUNT / STEP; ++i) panel[row + i * STEP][column] = values[i];
}

// Adds to `dots` those of the team's rows with the member's rows of the right panel.
INLINE void gemm_nt(Real (&dots)[TEAM_ROWS][INNER_TILE / TEAM], const Panels& panels) {
  const int member = threadIdx.x % TEAM, row = threadIdx.x / TEAM * TEAM_ROWS;
#pragma unroll 2
  for (int d = 0; d < PANEL; d += VEC) {
#pragma unroll
    for (int j = 0; j < INNER_TILE / TEAM; ++j) {
      const auto right = load<VEC>(&panels.right[member + j * TEAM][d]);
#pragma unroll
      for (int r = 0; r < TEAM_ROWS; ++r) {
        const auto left = load<VEC>(&panels.left[row + r][d]);
#pragma unroll
        for (int i = 0; i < VEC; ++i) dots[r][j] += left[i] * right[i];
      }
    }
  }
}

// Adds to panel `c` of `sums` the member's two columns of the team's weights times the right panel.
INLINE void gemm_nn(Real (&sums)[TEAM_ROWS][PANELS][2], int c, const Panels& panels) {
  const int member = threadIdx.x % TEAM, row = threadIdx.x / TEAM * TEAM_ROWS;
  Real tile_sums[TEAM_ROWS][2] = {};  // Summed apart, so that a long row loses fewer digits.
#pragma unroll 2
  for (int j = 0; j < INNER_TILE; j += VEC) {
#pragma unroll
    for (int r = 0; r < TEAM_ROWS; ++r) {
      const auto weight = load<VEC>(&panels.weights[row + r][j]);
#pragma unroll
      for (int i = 0; i < VEC; ++i) {
        const auto value = load<2>(&panels.right[j + i][2 * member]);
        tile_sums[r][0] += weight[i] * value[0];
        tile_sums[r][1] += weight[i] * value[1];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * TEAM_ROWS; ++i) sums[i / 2][c][i % 2] += tile_sums[i / 2][i % 2];
}
