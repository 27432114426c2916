// FlashAttention-2's forward pass on tensor cores, for 16-bit operands whose rows are dense and aligned.
//
// A warp keeps 16 rows of Q and O in registers. Tiles of K and V stream through a cp.async pipeline of STAGES
// buffers. With many rows, each warp has its own and reads the whole tile. With few, as in decoding, KEY_WARPS
// warps have the same rows and split each tile.
//
// QK_DIM: the keys' head size. V_DIM: the block's columns of the values. WARP_KEYS: a warp's keys in a tile.
#include "attention.cuh"
#include "attention_dropout.cuh"
#include "attention_fragments.cuh"

constexpr int ROWS = THREADS / 32 / KEY_WARPS * 16, KEYS = KEY_WARPS * WARP_KEYS;
constexpr int QK_STEPS = (QK_DIM + 15) / 16, V_STEPS = (V_DIM + 15) / 16;

// Rows are padded by 16 bytes, so that ldmatrix has no bank conflicts.
struct Tile {
  T keys[KEYS][QK_STEPS * 16 + 8], values[KEYS][V_STEPS * 16 + 8];
};

// A warp's partial output, when warps split the keys.
struct WarpPartial {
  float sums[16][V_STEPS * 16 + 8];
  SoftmaxState states[16];
};

// Starts to copy `count` rows of COLUMNS elements. The rest of the tile becomes zeros.
template <int COLUMNS, int PITCH>
INLINE void load_tile_async(T (&tile)[KEYS][PITCH], const T* source, Index stride, Index count) {
  constexpr int CHUNKS = PITCH / 8 - 1, STEP = THREADS / CHUNKS;
  const int first = threadIdx.x / CHUNKS, column = threadIdx.x % CHUNKS * 8;
  if (THREADS % CHUNKS && first >= STEP) return;
  const bool is_padding = COLUMNS % 16 && column >= COLUMNS;
  source += int64(first) * stride + column;
#pragma unroll
  for (int i = 0; i < KEYS; i += STEP, source += int64(STEP) * stride) {
    if (i + STEP > KEYS && first + i >= KEYS) break;
    cp_async_16(&tile[first + i][column], source, first + i < count && !is_padding);
  }
}

// A warp's 16 rows. A lane has two of them, 8 apart, and two neighbours of every 8 columns.
struct Warp {
  const Block<ROWS, V_DIM, KEYS>& block;
  const Dropout dropout;
  const int lane = threadIdx.x % 32, column = lane % 4 * 2;
  const int row = threadIdx.x / 32 / KEY_WARPS * 16 + lane / 4;
  unsigned queries[QK_STEPS][4];
  Span visible[2];
  Index mask_rows[2];
  SoftmaxState states[2];  // Until `finish`, a lane's row sums cover only its own columns.
  float sums[V_STEPS * 2][4] = {};

  INLINE Warp(const Block<ROWS, V_DIM, KEYS>& block, const DropoutParams& drop) : block(block), dropout(block, drop) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const T* query = block.q + block.offset(row + 8 * r, block.p.q) + column;
#pragma unroll
      for (int d = 0; d < QK_STEPS * 2; ++d) {
        queries[d / 2][d % 2 * 2 + r] = 8 * d < QK_DIM ? fetch<2>(query + 8 * d).pairs[0] : 0;
      }
      visible[r] = block.visible_keys(row + 8 * r);
      mask_rows[r] = block.offset(row + 8 * r, block.p.mask);
      states[r] = SoftmaxState::empty();
    }
  }

  // Attends to the keys from `first` on, which start at row `at` of the tile.
  INLINE void attend(const Tile& tile, int at, Index first, float scale) {
    const Index end = first + WARP_KEYS;
    if (__all_sync(~0u, first >= visible[1].end || end <= visible[0].first)) return;

    float scores[WARP_KEYS / 8][4] = {};
#pragma unroll
    for (int d = 0; d < QK_STEPS; ++d) gemm_nt(scores, queries[d], tile.keys + at, 16 * d);
    // Fused with the subtraction of the row max, this product would leave a huge score a huge remainder.
    each_score(scores, [&](float& score, int, int) { score = __fmul_rn(score, scale); });
    if (MASKED || __any_sync(~0u, first < visible[1].first || end > visible[0].end)) {
      each_score(scores, [&](float& score, int r, int key) {
        score = block.masked(score, first + key, visible[r], mask_rows[r]);
      });
    }
    online_softmax(scores);
    FragmentMask<WARP_KEYS, false>(dropout, row - lane / 4, first).apply(scores);
    gemm_nn(sums, scores, tile.values + at);
  }

  // Turns scores into unnormalised probabilities, and rescales the accumulators to the new row max.
  INLINE void online_softmax(float (&scores)[WARP_KEYS / 8][4]) {
    float tile_max[2] = {-infinity<float>(), -infinity<float>()};
    each_score(scores, [&](float& score, int r, int) { tile_max[r] = max(tile_max[r], score); });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      tile_max[r] = max(tile_max[r], __shfl_xor_sync(~0u, tile_max[r], 1));
      const float factor = states[r].update_max(max(tile_max[r], __shfl_xor_sync(~0u, tile_max[r], 2)));
#pragma unroll
      for (int c = 0; c < V_STEPS * 4; ++c) sums[c / 2][2 * r + c % 2] *= factor;
    }
    each_score(scores, [&](float& score, int r, int) {
      score = exp_shifted(score, safe_max(states[r].row_max));
      states[r].row_sum += score;
    });
  }

  // Calls `visit(score, which of the lane's rows, key)`.
  template <class Visit>
  INLINE void each_score(float (&scores)[WARP_KEYS / 8][4], Visit visit) const {
#pragma unroll
    for (int i = 0; i < WARP_KEYS / 2; ++i) {
      visit(scores[i / 4][i % 4], i % 4 / 2, i / 4 * 8 + column + i % 2);
    }
  }

  // Calls `take(row, partial)` with the lane's columns of each of its live rows.
  template <class Take>
  INLINE void finish(Take take) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      states[r].row_sum += __shfl_xor_sync(~0u, states[r].row_sum, 1);
      states[r].row_sum += __shfl_xor_sync(~0u, states[r].row_sum, 2);
      if (!block.is_live(row + 8 * r)) continue;
      Partial<V_DIM / 4> partial = {states[r]};
#pragma unroll
      for (int c = 0; c < V_DIM / 4; ++c) partial.sums[c] = sums[c / 2][2 * r + c % 2] * dropout.scale;
      take(row + 8 * r, partial);
    }
  }
};

KERNEL(THREADS) attention_mma(const Operands operands, const Params p, const float scale, const DropoutParams drop) {
  pdl_wait();
  const Block<ROWS, V_DIM, KEYS> block(operands, p);
  Warp warp(block, drop);
  const Span keys = block.keys();
  Tile* const buffers = static_cast<Tile*>(dynamic_shared());

  const auto prefetch_tile = [&](int stage, Index first) {
    if (first < keys.end) {
      load_tile_async<QK_DIM>(buffers[stage].keys, block.k + first * p.k.row, p.k.row, keys.end - first);
      load_tile_async<V_DIM>(buffers[stage].values, block.v + first * p.v.row, p.v.row, keys.end - first);
    }
    cp_async_commit_group();
  };
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; ++stage) prefetch_tile(stage, keys.first + stage * KEYS);

  const int at = threadIdx.x / 32 % KEY_WARPS * WARP_KEYS;
  int stage = 0, write_stage = STAGES - 1;
  for (Index first = keys.first; first < keys.end; first += KEYS) {
    cp_async_wait_group<STAGES - 2>();
    __syncthreads();  // This tile has arrived, and no warp still reads the last.
    prefetch_tile(write_stage, first + (STAGES - 1) * KEYS);
    warp.attend(buffers[stage], at, first + at, scale);
    write_stage = stage;
    stage = stage + 1 < STAGES ? stage + 1 : 0;
  }

  if constexpr (KEY_WARPS == 1) {
    warp.finish([&](int row, const Partial<V_DIM / 4>& partial) {
      block.store_output<2, 8>(row, warp.column, partial);
    });
  } else {
    WarpPartial* const partials = static_cast<WarpPartial*>(dynamic_shared());
    __syncthreads();
    warp.finish([&](int row, const Partial<V_DIM / 4>& partial) {
      WarpPartial& own = partials[threadIdx.x / 32];
#pragma unroll
      for (int c = 0; c < V_DIM / 8; ++c) {
        store<2>(own.sums[row % 16] + warp.column + 8 * c, &partial.sums[2 * c]);
      }
      if (warp.column == 0) own.states[row % 16] = partial.state;
    });
    __syncthreads();
    for (int i = threadIdx.x; i < ROWS * V_DIM / 2; i += THREADS) {
      const int row = i / (V_DIM / 2), column = i % (V_DIM / 2) * 2;
      if (!block.is_live(row)) break;
      Partial<2> partial;
#pragma unroll
      for (int w = 0; w < KEY_WARPS; ++w) {
        const WarpPartial& other = partials[row / 16 * KEY_WARPS + w];
        partial.add(other.states[row % 16], load<2>(&other.sums[row % 16][column]));
      }
      block.store_output<2>(row, column, partial);
    }
  }
}
