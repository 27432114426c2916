// Products on the ordinary cores, of tiles that pass through shared memory 32 columns at a time.
//
// A team of 16 threads has OWN rows of the left operand. The right one has 64, which its members share out.
#pragma once
#include "softmax_parts.cuh"

constexpr int TEAM = 16, ROWS = THREADS / TEAM * OWN, OTHERS = 64, PANEL = 32;
constexpr int VEC = 16 / sizeof(Real);  // Rows are padded by so much, which spreads them over the banks.

struct alignas(16) Panels {
  Real left[ROWS][PANEL + VEC], right[OTHERS][PANEL + VEC], weights[ROWS][OTHERS + VEC];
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

template <class Combine>
INLINE Real across_team(Real value, Combine combine) {
#pragma unroll
  for (int apart = 1; apart < TEAM; apart *= 2) value = combine(value, __shfl_xor_sync(~0u, value, apart));
  return value;
}

// Adds to `dots` those of the team's rows with the member's rows of the right panel.
INLINE void add_dots(Real (&dots)[OWN][OTHERS / TEAM], const Panels& panels) {
  const int member = threadIdx.x % TEAM, row = threadIdx.x / TEAM * OWN;
#pragma unroll 2
  for (int d = 0; d < PANEL; d += VEC) {
#pragma unroll
    for (int j = 0; j < OTHERS / TEAM; ++j) {
      const auto right = load<VEC>(&panels.right[member + j * TEAM][d]);
#pragma unroll
      for (int r = 0; r < OWN; ++r) {
        const auto left = load<VEC>(&panels.left[row + r][d]);
#pragma unroll
        for (int i = 0; i < VEC; ++i) dots[r][j] += left[i] * right[i];
      }
    }
  }
}

// Adds to panel `c` of `sums` the member's two columns of the team's weights times the right panel.
INLINE void add_weighted(Real (&sums)[OWN][PANELS][2], int c, const Panels& panels) {
  const int member = threadIdx.x % TEAM, row = threadIdx.x / TEAM * OWN;
  Real fresh[OWN][2] = {};  // Summed apart, so that a long row loses fewer digits.
#pragma unroll 2
  for (int j = 0; j < OTHERS; j += VEC) {
#pragma unroll
    for (int r = 0; r < OWN; ++r) {
      const auto weight = load<VEC>(&panels.weights[row + r][j]);
#pragma unroll
      for (int i = 0; i < VEC; ++i) {
        const auto value = load<2>(&panels.right[j + i][2 * member]);
        fresh[r][0] += weight[i] * value[0];
        fresh[r][1] += weight[i] * value[1];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * OWN; ++i) sums[i / 2][c][i % 2] += fresh[i / 2][i % 2];
}
