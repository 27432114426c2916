// Attention's gradient for any dtype, head sizes and strides.
//
// OWN: the rows or keys of each team of threads. A block has PANELS x 32 columns of the gradients.
#include "attention_backward.cuh"
#include "attention_panels.cuh"

constexpr int EACH = OTHERS / TEAM, DESCRIBED = BY_KEYS ? OTHERS : ROWS;
using Sums = Real[OWN][PANELS][2];

KERNEL(THREADS) attention_backward(const Operands operands, const Gradients gradients, const Params p,
                                   const GradientStrides g, const Real scale) {
  pdl_wait();
  __shared__ Panels panels;
  __shared__ Row rows[DESCRIBED];
  const Pass<ROWS> pass(operands, gradients, p, g);
  const int member = threadIdx.x % TEAM, own = threadIdx.x / TEAM * OWN;
  const Index first_column = pass.column_tile * PANELS * PANEL;
  const Span others = pass.others();

  const auto describe_rows = [&](Index first) {
    static_assert(DESCRIBED % 8 == 0 && DESCRIBED <= THREADS / 4);
    const int i = threadIdx.x / 4;
    if (i < DESCRIBED) {
      const Real delta = pass.delta_of<1>(first + i);
      if (threadIdx.x % 4 == 0) rows[i] = pass.describe(first + i, delta);
    }
  };
  if (!BY_KEYS) describe_rows(pass.first_own);

  // Copies a panel of one side's deep or wide operand.
  const auto stage_side = [&](auto& panel, bool of_keys, bool deep, Index first, Index column) {
    const Strides& strides = deep ? (of_keys ? p.k : p.q) : (of_keys ? p.v : g.dout);
    const auto row_at = [&](int i) { return deep ? pass.deep(of_keys, first + i) : pass.wide(of_keys, first + i); };
    stage(panel, row_at, column, deep ? p.depth : p.width, strides.column);
  };

  Sums deep_sums = {}, wide_sums = {};
  for (Index first = others.first; first < others.end; first += OTHERS) {
    const auto take_dots = [&](Real(&dots)[OWN][EACH], bool deep) {
      for (Index column = 0; column < (deep ? p.depth : p.width); column += PANEL) {
        __syncthreads();
        stage_side(panels.left, BY_KEYS, deep, pass.first_own, column);
        stage_side(panels.right, !BY_KEYS, deep, first, column);
        __syncthreads();
        add_dots(dots, panels);
      }
    };
    const auto accumulate = [&](Sums& sums, const Real(&factors)[OWN][EACH], bool deep) {
      __syncwarp();  // Only a team reads its rows of the weights.
#pragma unroll
      for (int i = 0; i < OWN * EACH; ++i) {
        panels.weights[own + i / EACH][member + i % EACH * TEAM] = factors[i / EACH][i % EACH];
      }
#pragma unroll
      for (int c = 0; c < PANELS; ++c) {
        __syncthreads();
        stage_side(panels.right, !BY_KEYS, deep, first, first_column + c * PANEL);
        __syncthreads();
        add_weighted(sums, c, panels);
      }
    };

    // The barriers of the products lie between this and any read of the rows.
    if (BY_KEYS) describe_rows(first);
    Real weights[OWN][EACH] = {}, slopes[OWN][EACH] = {};
    take_dots(weights, true);
    take_dots(slopes, false);
#pragma unroll
    for (int i = 0; i < OWN * EACH; ++i) {
      const int r = i / EACH, j = i % EACH, other = member + j * TEAM;
      const Row& row = rows[BY_KEYS ? other : own + r];
      const Index key = BY_KEYS ? pass.first_own + own + r : first + other;
      weights[r][j] = pass.masked(weights[r][j] * scale, key, row.seen, row.mask_row);
      pass.differentiate(weights[r][j], slopes[r][j], row);
      pass.emit_slope(pass.first_own + own + r, key, slopes[r][j]);
    }
    accumulate(deep_sums, slopes, true);
    if (BY_KEYS) accumulate(wide_sums, weights, false);
  }

#pragma unroll
  for (int r = 0; r < OWN; ++r) {
    const Index i = pass.first_own + own + r;
    if (!pass.has(i)) break;
    T *deep = pass.deep_result(i), *wide = BY_KEYS ? pass.wide_result(i) : nullptr;
#pragma unroll
    for (int c = 0; c < 2 * PANELS; ++c) {
      const Index column = first_column + c / 2 * PANEL + 2 * member + c % 2;
      const Index step = BY_KEYS ? g.dk.column : g.dq.column;
      if (column < p.depth) deep[column * step] = narrow<T>(deep_sums[r][c / 2][c % 2] * scale);
      if (BY_KEYS && column < p.width) wide[column * g.dv.column] = narrow<T>(wide_sums[r][c / 2][c % 2]);
    }
  }
}
