// FlashAttention-2's backward pass on tensor cores, for 16-bit operands whose rows are dense and aligned.
//
// A warp owns 16 rows or keys, and keeps their gradients in registers. The inner side is double-buffered with
// cp.async. The launch by rows comes first, and leaves each row's delta in `partials` for the launch by keys.
//
// QK_DIM, V_DIM: the head sizes. INNER_TILE: the length of a buffer. COLUMN_SPLITS: how many blocks split the columns.
#include "attention_backward.cuh"
#include "attention_dropout.cuh"
#include "attention_fragments.cuh"

constexpr int OUTER_TILE = THREADS / 32 * 16;

// A block's columns of a gradient. Tiles are padded with zeros to COLUMN_SPLITS times as many.
constexpr int QK_COLUMNS = (QK_DIM + 16 * COLUMN_SPLITS - 1) / (16 * COLUMN_SPLITS) * 16;
constexpr int V_COLUMNS = (V_DIM + 16 * COLUMN_SPLITS - 1) / (16 * COLUMN_SPLITS) * 16;

// Starts to copy a tile. `row_at` gives a row's address, or null for zeros. `fallback` is a valid address.
template <int COLUMNS, int COUNT, int PITCH, class Rows>
INLINE void load_tile_async(T (&tile)[COUNT][PITCH], Rows row_at, const T* fallback) {
  constexpr int CHUNKS = PITCH / 8 - 1;
#pragma unroll
  for (int i = 0; i < COUNT * CHUNKS; i += THREADS) {
    const unsigned row = (i + threadIdx.x) / CHUNKS, column = (i + threadIdx.x) % CHUNKS * 8;
    if (i + THREADS > COUNT * CHUNKS && row >= COUNT) break;
    const T* source = row_at(int(row));
    const bool valid = source && (8 * CHUNKS == COLUMNS || column < COLUMNS);
    cp_async_16(&tile[row][column], valid ? source + column : fallback, valid);
  }
}

// A tile of one side. Rows are padded by 16 bytes, so that ldmatrix has no bank conflicts.
template <int COUNT>
struct Tile {
  T qk[COUNT][QK_COLUMNS * COLUMN_SPLITS + 8], vo[COUNT][V_COLUMNS * COLUMN_SPLITS + 8];

  INLINE void start(const BackwardBlock<OUTER_TILE>& block, bool of_keys, Index first) {
    load_tile_async<QK_DIM>(qk, [&](int i) { return block.qk(of_keys, first + i); }, block.q);
    load_tile_async<V_DIM>(vo, [&](int i) { return block.vo(of_keys, first + i); }, block.q);
  }
};

struct Shared {
  Tile<OUTER_TILE> outer;
  Tile<INNER_TILE> inner[2];
  RowStats rows[2][INNER_TILE];  // If the inner side is the rows.
};

// The dots of a warp's 16 of `outer` with all of `inner`.
template <int COLUMNS, int PITCH>
INLINE void compute_dots(float (&dots)[INNER_TILE / 8][4], const T (*outer)[PITCH], const T (*inner)[PITCH]) {
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 16;
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 16) {
    unsigned left[4];
    ldmatrix_x4<false>(left, &outer[first + lane % 16][column + lane / 16 * 8]);
    gemm_nt(dots, left, inner, column);
  }
}

// Writes the lane's columns of row `r` of its two. The sums start at column `first` of COLUMNS.
template <int COLUMNS, int N>
INLINE void store_output(T* row, int first, const float (&sums)[N][4], int r, float factor) {
#pragma unroll
  for (int c = 0; c < N; ++c) {
    const float pair[2] = {sums[c][2 * r] * factor, sums[c][2 * r + 1] * factor};
    if (first + 8 * c < COLUMNS) store<2>(row + first + 8 * c + threadIdx.x % 4 * 2, pair);
  }
}

KERNEL(THREADS) attention_backward_mma(const Operands operands, const Gradients gradients, const Params p,
                                       const GradientStrides g, const float scale, const DropoutParams drop) {
  pdl_wait();
  Shared& shared = *static_cast<Shared*>(dynamic_shared());
  const BackwardBlock<OUTER_TILE> block(operands, gradients, p, g);
  const Dropout dropout(block, drop);
  const Span inner = block.inner();
  const int lane = threadIdx.x % 32, split = COLUMN_SPLITS > 1 ? int(block.column_tile) : 0;
  const Index warp_first = block.first_outer + Index(threadIdx.x / 32 * 16), outer = warp_first + lane / 4;
  float* const deltas = block.partials + block.matrix * p.rows;

  if (inner.first < inner.end) {
    shared.outer.start(block, BY_KEYS, block.first_outer);
    shared.inner[0].start(block, !BY_KEYS, inner.first);
  }
  cp_async_commit_group();

  const bool loads_stats = BY_KEYS && threadIdx.x < INNER_TILE;
  const auto inner_stats = [&](Index first) {
    const Index row = first + Index(threadIdx.x);
    return block.row_stats(row, deltas[block.clamped(row)]);
  };
  if (loads_stats) shared.rows[0][threadIdx.x] = inner_stats(inner.first);
  RowStats outer_stats[2];
  if constexpr (!BY_KEYS) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      outer_stats[r] = block.row_stats(outer + 8 * r, block.delta_of<8>(outer + 8 * r));
      if (split == 0 && lane % 4 == 0 && block.is_live(outer + 8 * r)) deltas[outer + 8 * r] = outer_stats[r].delta;
    }
  }

  float dqk_sums[QK_COLUMNS / 8][4] = {}, dv_sums[V_COLUMNS / 8][4] = {};
  int stage = 0;
  for (Index first = inner.first; first < inner.end; first += INNER_TILE, stage ^= 1) {
    cp_async_wait_group<0>();
    __syncthreads();  // This tile has arrived, and no warp still reads the last.
    if (first + INNER_TILE < inner.end) shared.inner[stage ^ 1].start(block, !BY_KEYS, first + INNER_TILE);
    cp_async_commit_group();
    RowStats next;  // It is stored after the products, which hide its latency.
    if (loads_stats) next = inner_stats(first + INNER_TILE);

    const Span outer_span = {warp_first, warp_first + 16}, inner_span = {first, first + INNER_TILE};
    const Span rows = BY_KEYS ? inner_span : outer_span, keys = BY_KEYS ? outer_span : inner_span;
    const Span top = block.visible_keys(rows.first), bottom = block.visible_keys(rows.end - 1);
    if (FOR_MASK || (keys.first < bottom.end && keys.end > top.first)) {
      const Tile<INNER_TILE>& tile = shared.inner[stage];
      const FragmentMask<INNER_TILE, BY_KEYS> kept(dropout, rows.first, keys.first);
      float probs[INNER_TILE / 8][4] = {}, ds[INNER_TILE / 8][4] = {};
      compute_dots<QK_DIM>(probs, shared.outer.qk, tile.qk);
      compute_dots<V_DIM>(ds, shared.outer.vo, tile.vo);

      // Calls `visit(p, ds, row, outer index, key)` for each of the lane's elements.
      const auto each = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < INNER_TILE / 2; ++i) {
          const int r = i % 4 / 2, other = i / 4 * 8 + lane % 4 * 2 + i % 2;
          const RowStats& row = BY_KEYS ? shared.rows[stage][other] : outer_stats[r];
          visit(probs[i / 4][i % 4], ds[i / 4][i % 4], row, outer + 8 * r, BY_KEYS ? outer + 8 * r : first + other);
        }
      };
      // Rounded as it was when the log-sum-exp was taken.
      each([&](float& score, float&, const RowStats&, Index, Index) { score = __fmul_rn(score, scale); });
      if (MASKED || rows.end > p.rows || keys.first < bottom.first || keys.end > top.end) {
        each([&](float& score, float&, const RowStats& row, Index, Index key) {
          score = block.masked(score, key, row.visible, row.mask_row);
        });
      }
      kept.apply(ds, dropout.scale);
      each([&](float& score, float& ds, const RowStats& row, Index index, Index key) {
        block.softmax_backward(score, ds, row);
        block.store_dmask(index, key, ds);
      });

      gemm_nn(dqk_sums, ds, tile.qk, split * QK_COLUMNS);
      if constexpr (BY_KEYS) {
        kept.apply(probs);
        gemm_nn(dv_sums, probs, tile.vo, split * V_COLUMNS);
      }
    }
    if (loads_stats) shared.rows[stage ^ 1][threadIdx.x] = next;
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (!block.has(outer + 8 * r)) break;
    store_output<QK_DIM>(block.dqk_row(outer + 8 * r), split * QK_COLUMNS, dqk_sums, r, scale);
    if constexpr (BY_KEYS) {
      store_output<V_DIM>(block.dv_row(outer + 8 * r), split * V_COLUMNS, dv_sums, r, dropout.scale);
    }
  }
}
