// FlashAttention-2's backward pass without tensor cores, for any dtype, head sizes and strides.
//
// BY_KEYS: whether its blocks own keys. TEAM_ROWS: the rows or keys of each team of threads.
// A block has PANELS x 32 columns of the gradients.
#include "attention_backward.cuh"
#include "attention_dropout.cuh"
#include "attention_panels.cuh"

constexpr int EACH = INNER_TILE / TEAM, STATS_ROWS = BY_KEYS ? INNER_TILE : ROWS;
using Sums = Real[TEAM_ROWS][PANELS][2];

KERNEL(THREADS) attention_backward(const Operands operands, const Gradients gradients, const Params p,
                                   const GradientStrides g, const Real scale, const DropoutParams drop) {
  pdl_wait();
  __shared__ Panels panels;
  __shared__ RowStats rows[STATS_ROWS];
  __shared__ TileMask<STATS_ROWS, BY_KEYS ? ROWS : INNER_TILE> kept;
  const Matrix matrix(operands, p);
  const BackwardBlock<ROWS, BY_KEYS> block(matrix, gradients, g, matrix.row_tile, p.row_tiles);
  const Dropout dropout(block, drop);
  const int member = threadIdx.x % TEAM, outer = threadIdx.x / TEAM * TEAM_ROWS;
  const Index first_column = block.column_tile * PANELS * PANEL;
  const Span inner = block.inner();

  const auto load_row_stats = [&](Index first) {
    static_assert(STATS_ROWS % 8 == 0 && STATS_ROWS <= THREADS / 4);
    const int i = threadIdx.x / 4;
    if (i < STATS_ROWS) {
      const Real delta = block.delta_of<1, 4>(first + i, p.v_dim);
      if (threadIdx.x % 4 == 0) rows[i] = block.row_stats(first + i, delta);
    }
  };
  if (!BY_KEYS) load_row_stats(block.first_outer);

  // Copies a panel of one side's qk or vo operand.
  const auto stage_side = [&](auto& panel, bool of_keys, bool is_qk, Index first, Index column) {
    const Strides& strides = is_qk ? (of_keys ? p.k : p.q) : (of_keys ? p.v : g.dout);
    const auto row_at = [&](int i) { return is_qk ? block.qk(of_keys, first + i) : block.vo(of_keys, first + i); };
    stage(panel, row_at, column, is_qk ? p.qk_dim : p.v_dim, strides.column);
  };

  Sums dqk_sums = {}, dv_sums = {};
  for (Index first = inner.first; first < inner.end; first += INNER_TILE) {
    const auto compute_dots = [&](Real(&dots)[TEAM_ROWS][EACH], bool is_qk) {
      for (Index column = 0; column < (is_qk ? p.qk_dim : p.v_dim); column += PANEL) {
        __syncthreads();
        stage_side(panels.left, BY_KEYS, is_qk, block.first_outer, column);
        stage_side(panels.right, !BY_KEYS, is_qk, first, column);
        __syncthreads();
        gemm_nt(dots, panels);
      }
    };
    const auto accumulate = [&](Sums& sums, const Real(&factors)[TEAM_ROWS][EACH], bool is_qk) {
      __syncwarp();  // Only a team reads its rows of the weights.
#pragma unroll
      for (int i = 0; i < TEAM_ROWS * EACH; ++i) {
        panels.weights[outer + i / EACH][member + i % EACH * TEAM] = factors[i / EACH][i % EACH];
      }
#pragma unroll
      for (int c = 0; c < PANELS; ++c) {
        __syncthreads();
        stage_side(panels.right, !BY_KEYS, is_qk, first, first_column + c * PANEL);
        __syncthreads();
        gemm_nn(sums, c, panels);
      }
    };

    // The barriers of the products lie between this and any read of the rows.
    if (BY_KEYS) load_row_stats(first);
    kept.draw(dropout, BY_KEYS ? first : block.first_outer, BY_KEYS ? block.first_outer : first);
    Real probs[TEAM_ROWS][EACH] = {}, ds[TEAM_ROWS][EACH] = {};
    compute_dots(probs, true);
    compute_dots(ds, false);
#pragma unroll
    for (int i = 0; i < TEAM_ROWS * EACH; ++i) {
      const int r = i / EACH, j = i % EACH, other = member + j * TEAM;
      const int tile_row = BY_KEYS ? other : outer + r, tile_key = BY_KEYS ? outer + r : other;
      const Index row = BY_KEYS ? first + other : block.first_outer + outer + r;
      const Index key = BY_KEYS ? block.first_outer + outer + r : first + other;
      const Span visible = block.is_live(row) ? block.visible_keys(row) : Span{0, 0};
      const Real score = block.masked(probs[r][j] * scale, key, visible, block.offset(row, p.mask));
      probs[r][j] = exp_shifted(score - rows[tile_row].lse_high, rows[tile_row].lse_low);
      ds[r][j] = probs[r][j] * (kept.apply(ds[r][j] * dropout.scale, tile_row, tile_key) - rows[tile_row].delta);
      probs[r][j] = kept.apply(probs[r][j], tile_row, tile_key);
      block.store_dmask(row, key, ds[r][j]);
    }
    accumulate(dqk_sums, ds, true);
    if (BY_KEYS) accumulate(dv_sums, probs, false);
  }

#pragma unroll
  for (int r = 0; r < TEAM_ROWS; ++r) {
    const Index i = block.first_outer + outer + r;
    if (!block.has(i)) break;
    T *dqk = block.dqk_row(i), *dv = BY_KEYS ? block.dv_row(i) : nullptr;
#pragma unroll
    for (int c = 0; c < 2 * PANELS; ++c) {
      const Index column = first_column + c / 2 * PANEL + 2 * member + c % 2;
      const Index step = BY_KEYS ? g.dk.column : g.dq.column;
      if (column < p.qk_dim) dqk[column * step] = narrow<T>(dqk_sums[r][c / 2][c % 2] * scale);
      if (BY_KEYS && column < p.v_dim) dv[column * g.dv.column] = narrow<T>(dv_sums[r][c / 2][c % 2] * dropout.scale);
    }
  }
}
