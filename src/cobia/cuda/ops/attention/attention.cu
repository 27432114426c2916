// Attention for any dtype, head sizes and strides.
//
// OWN: the rows of each team of threads. A block has PANELS x 32 columns of the values.
#include "attention.cuh"
#include "attention_panels.cuh"

constexpr int KEYS = OTHERS;

KERNEL(THREADS) attention(const Operands operands, const Params p, const Real scale) {
  pdl_wait();
  __shared__ Panels panels;
  const Block<ROWS, PANELS * PANEL, KEYS> block(operands, p);
  const int member = threadIdx.x % TEAM, row = threadIdx.x / TEAM * OWN;
  const Span keys = block.keys();

  Norm norms[OWN];  // Each member keeps the total of its own keys.
  Real sums[OWN][PANELS][2] = {};
#pragma unroll
  for (int r = 0; r < OWN; ++r) norms[r] = Norm::empty();

  for (Index first = keys.first; first < keys.end; first += KEYS) {
    const Index count = keys.end - first;
    const auto query_at = [&](int i) { return block.q + block.offset(i, p.q); };
    const auto key_at = [&](int i) { return i < count ? block.k + (first + i) * p.k.row : nullptr; };
    const auto value_at = [&](int i) { return i < count ? block.v + (first + i) * p.v.row : nullptr; };

    Real scores[OWN][KEYS / TEAM] = {};
    for (Index depth = 0; depth < p.depth; depth += PANEL) {
      __syncthreads();
      stage(panels.left, query_at, depth, p.depth, p.q.column);
      stage(panels.right, key_at, depth, p.depth, p.k.column);
      __syncthreads();
      add_dots(scores, panels);
    }

#pragma unroll
    for (int r = 0; r < OWN; ++r) {
      const Span seen = block.seen_by(row + r);
      const Index mask_row = block.offset(row + r, p.mask);
      Real peak = -infinity<Real>();
#pragma unroll
      for (int j = 0; j < KEYS / TEAM; ++j) {
        scores[r][j] = block.masked(scores[r][j] * scale, first + member + j * TEAM, seen, mask_row);
        peak = max(peak, scores[r][j]);
      }
      const Real factor = norms[r].raise(across_team(peak, [](Real a, Real b) { return max(a, b); }));
#pragma unroll
      for (int c = 0; c < 2 * PANELS; ++c) sums[r][c / 2][c % 2] *= factor;
#pragma unroll
      for (int j = 0; j < KEYS / TEAM; ++j) {
        const Real weight = weight_of(scores[r][j], shift_for(norms[r].peak));
        panels.weights[row + r][member + j * TEAM] = weight;
        norms[r].total += weight;
      }
    }

#pragma unroll
    for (int c = 0; c < PANELS; ++c) {
      __syncthreads();
      stage(panels.right, value_at, c * PANEL, p.width - block.first_column, p.v.column);
      __syncthreads();
      add_weighted(sums, c, panels);
    }
  }

#pragma unroll
  for (int r = 0; r < OWN; ++r) {
    norms[r].total = across_team(norms[r].total, [](Real a, Real b) { return a + b; });
    if (!block.is_live(row + r)) continue;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Part<PANELS> part = {norms[r]};
#pragma unroll
      for (int c = 0; c < PANELS; ++c) part.sums[c] = sums[r][c][i];
      block.emit<1, PANEL>(row + r, 2 * member + i, part);
    }
  }
}
