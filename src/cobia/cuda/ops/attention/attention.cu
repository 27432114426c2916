// FlashAttention-2's forward pass without tensor cores, for any dtype, head sizes and strides.
//
// TEAM_ROWS: the rows of each team of threads. A block has PANELS x 32 columns of the values.
#include "attention.cuh"
#include "attention_dropout.cuh"
#include "attention_panels.cuh"
#include "lanes.cuh"

constexpr int KEYS = INNER_TILE;

KERNEL(THREADS) attention(const Operands operands, const Params p, const Real scale, const DropoutParams drop) {
  pdl_wait();
  __shared__ Panels panels;
  __shared__ TileMask<ROWS, KEYS> kept;
  const Block<ROWS, PANELS * PANEL, KEYS> block(operands, p);
  const Dropout dropout(block, drop);
  const int member = threadIdx.x % TEAM, row = threadIdx.x / TEAM * TEAM_ROWS;
  const Span keys = block.keys();

  SoftmaxState states[TEAM_ROWS];  // Each member keeps the sum over its own keys.
  Real sums[TEAM_ROWS][PANELS][2] = {};
#pragma unroll
  for (int r = 0; r < TEAM_ROWS; ++r) states[r] = SoftmaxState::empty();

  for (Index first = keys.first; first < keys.end; first += KEYS) {
    const Index count = keys.end - first;
    const auto query_at = [&](int i) { return block.q + block.offset(i, p.q); };
    const auto key_at = [&](int i) { return i < count ? block.k + (first + i) * p.k.row : nullptr; };
    const auto value_at = [&](int i) { return i < count ? block.v + (first + i) * p.v.row : nullptr; };

    kept.draw(dropout, 0, first);
    Real scores[TEAM_ROWS][KEYS / TEAM] = {};
    for (Index column = 0; column < p.qk_dim; column += PANEL) {
      __syncthreads();
      stage(panels.left, query_at, column, p.qk_dim, p.q.column);
      stage(panels.right, key_at, column, p.qk_dim, p.k.column);
      __syncthreads();
      gemm_nt(scores, panels);
    }

#pragma unroll
    for (int r = 0; r < TEAM_ROWS; ++r) {
      const Span visible = block.visible_keys(row + r);
      const Index mask_row = block.offset(row + r, p.mask);
      Real tile_max = -infinity<Real>();
#pragma unroll
      for (int j = 0; j < KEYS / TEAM; ++j) {
        scores[r][j] = block.masked(scores[r][j] * scale, first + member + j * TEAM, visible, mask_row);
        tile_max = max(tile_max, scores[r][j]);
      }
      const Real factor = states[r].update_max(reduce_lanes<TEAM>(tile_max, [](Real a, Real b) { return max(a, b); }));
#pragma unroll
      for (int c = 0; c < 2 * PANELS; ++c) sums[r][c / 2][c % 2] *= factor;
#pragma unroll
      for (int j = 0; j < KEYS / TEAM; ++j) {
        const Real weight = exp_shifted(scores[r][j], safe_max(states[r].row_max));
        panels.weights[row + r][member + j * TEAM] = kept.apply(weight, row + r, member + j * TEAM);
        states[r].row_sum += weight;
      }
    }

#pragma unroll
    for (int c = 0; c < PANELS; ++c) {
      __syncthreads();
      stage(panels.right, value_at, c * PANEL, p.v_dim - block.first_column, p.v.column);
      __syncthreads();
      gemm_nn(sums, c, panels);
    }
  }

#pragma unroll
  for (int r = 0; r < TEAM_ROWS; ++r) {
    states[r].row_sum = sum_lanes<TEAM>(states[r].row_sum);
    if (!block.is_live(row + r)) continue;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Partial<PANELS> partial = {states[r]};
#pragma unroll
      for (int c = 0; c < PANELS; ++c) partial.sums[c] = sums[r][c][i] * dropout.scale;
      block.store_output<1, PANEL>(row + r, 2 * member + i, partial);
    }
  }
}
