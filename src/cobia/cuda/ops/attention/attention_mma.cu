// Attention on tensor cores, for 16-bit operands whose rows are dense and aligned.
//
// A warp keeps 16 rows of queries and of results in registers. Tiles of keys and values stream through a ring
// of STAGES buffers. With many rows, each warp has its own and reads the whole tile. With few, as in
// decoding, KEY_WARPS warps have the same rows and share out each tile.
//
// DEPTH: the keys' head size. WIDTH: the block's columns of the values. WARP_KEYS: a warp's keys in a tile.
#include "attention.cuh"
#include "attention_fragments.cuh"

constexpr int ROWS = THREADS / 32 / KEY_WARPS * 16, KEYS = KEY_WARPS * WARP_KEYS;
constexpr int DEPTH_STEPS = (DEPTH + 15) / 16, WIDTH_STEPS = (WIDTH + 15) / 16;

// Rows have 16 bytes to spare, which puts any eight neighbours in different banks.
struct Tile {
  T keys[KEYS][DEPTH_STEPS * 16 + 8], values[KEYS][WIDTH_STEPS * 16 + 8];
};

// What a warp has at the end, if others must be added to it.
struct Share {
  float sums[16][WIDTH_STEPS * 16 + 8];
  Norm norms[16];
};

// Starts to copy `count` rows of COLUMNS elements. The rest of the tile becomes zeros.
template <int COLUMNS, int PITCH>
INLINE void start_rows(T (&tile)[KEYS][PITCH], const T* source, Index stride, Index count) {
  constexpr int PIECES = PITCH / 8 - 1, STEP = THREADS / PIECES;
  const int first = threadIdx.x / PIECES, column = threadIdx.x % PIECES * 8;
  if (THREADS % PIECES && first >= STEP) return;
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
  const Block<ROWS, WIDTH, KEYS>& block;
  const int lane = threadIdx.x % 32, column = lane % 4 * 2;
  const int row = threadIdx.x / 32 / KEY_WARPS * 16 + lane / 4;
  unsigned queries[DEPTH_STEPS][4];
  Span seen[2];
  Index mask_rows[2];
  Norm norms[2];  // Until `finish`, a lane's totals cover only its own columns.
  float sums[WIDTH_STEPS * 2][4] = {};

  INLINE Warp(const Block<ROWS, WIDTH, KEYS>& block) : block(block) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const T* query = block.q + block.offset(row + 8 * r, block.p.q) + column;
#pragma unroll
      for (int d = 0; d < DEPTH_STEPS * 2; ++d) {
        queries[d / 2][d % 2 * 2 + r] = 8 * d < DEPTH ? fetch<2>(query + 8 * d).pairs[0] : 0;
      }
      seen[r] = block.seen_by(row + 8 * r);
      mask_rows[r] = block.offset(row + 8 * r, block.p.mask);
      norms[r] = Norm::empty();
    }
  }

  // Takes in the keys from `first` on, which start at row `at` of the tile.
  INLINE void attend(const Tile& tile, int at, Index first, float scale) {
    const Index end = first + WARP_KEYS;
    if (__all_sync(~0u, first >= seen[1].end || end <= seen[0].first)) return;

    float scores[WARP_KEYS / 8][4] = {};
#pragma unroll
    for (int d = 0; d < DEPTH_STEPS; ++d) add_dots(scores, queries[d], tile.keys + at, 16 * d);
    // Fused with the subtraction of its peak, this product would leave a huge score a huge remainder.
    each_score(scores, [&](float& score, int, int) { score = __fmul_rn(score, scale); });
    if (MASKED || __any_sync(~0u, first < seen[1].first || end > seen[0].end)) {
      each_score(scores, [&](float& score, int r, int key) {
        score = block.masked(score, first + key, seen[r], mask_rows[r]);
      });
    }
    weigh(scores);
    add_weighted(sums, scores, tile.values + at);
  }

  // Turns scores into weights, and brings what went before to the same peak.
  INLINE void weigh(float (&scores)[WARP_KEYS / 8][4]) {
    float peaks[2] = {-infinity<float>(), -infinity<float>()};
    each_score(scores, [&](float& score, int r, int) { peaks[r] = max(peaks[r], score); });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      peaks[r] = max(peaks[r], __shfl_xor_sync(~0u, peaks[r], 1));
      const float factor = norms[r].raise(max(peaks[r], __shfl_xor_sync(~0u, peaks[r], 2)));
#pragma unroll
      for (int c = 0; c < WIDTH_STEPS * 4; ++c) sums[c / 2][2 * r + c % 2] *= factor;
    }
    each_score(scores, [&](float& score, int r, int) {
      score = weight_of(score, shift_for(norms[r].peak));
      norms[r].total += score;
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

  // Calls `take(row, part)` with the lane's columns of each of its live rows.
  template <class Take>
  INLINE void finish(Take take) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      norms[r].total += __shfl_xor_sync(~0u, norms[r].total, 1);
      norms[r].total += __shfl_xor_sync(~0u, norms[r].total, 2);
      if (!block.is_live(row + 8 * r)) continue;
      Part<WIDTH / 4> part = {norms[r]};
#pragma unroll
      for (int c = 0; c < WIDTH / 4; ++c) part.sums[c] = sums[c / 2][2 * r + c % 2];
      take(row + 8 * r, part);
    }
  }
};

KERNEL(THREADS) attention_mma(const Operands operands, const Params p, const float scale) {
  pdl_wait();
  const Block<ROWS, WIDTH, KEYS> block(operands, p);
  Warp warp(block);
  const Span keys = block.keys();
  Tile* const ring = static_cast<Tile*>(dynamic_shared());

  const auto start_tile = [&](int stage, Index first) {
    if (first < keys.end) {
      start_rows<DEPTH>(ring[stage].keys, block.k + first * p.k.row, p.k.row, keys.end - first);
      start_rows<WIDTH>(ring[stage].values, block.v + first * p.v.row, p.v.row, keys.end - first);
    }
    cp_async_commit_group();
  };
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; ++stage) start_tile(stage, keys.first + stage * KEYS);

  const int at = threadIdx.x / 32 % KEY_WARPS * WARP_KEYS;
  int stage = 0, spare = STAGES - 1;
  for (Index first = keys.first; first < keys.end; first += KEYS) {
    cp_async_wait_group<STAGES - 2>();
    __syncthreads();  // This tile is here, and no warp still reads the last.
    start_tile(spare, first + (STAGES - 1) * KEYS);
    warp.attend(ring[stage], at, first + at, scale);
    spare = stage;
    stage = stage + 1 < STAGES ? stage + 1 : 0;
  }

  if constexpr (KEY_WARPS == 1) {
    warp.finish([&](int row, const Part<WIDTH / 4>& part) { block.emit<2, 8>(row, warp.column, part); });
  } else {
    Share* const shares = static_cast<Share*>(dynamic_shared());
    __syncthreads();
    warp.finish([&](int row, const Part<WIDTH / 4>& part) {
      Share& own = shares[threadIdx.x / 32];
#pragma unroll
      for (int c = 0; c < WIDTH / 8; ++c) {
        store<2>(own.sums[row % 16] + warp.column + 8 * c, &part.sums[2 * c]);
      }
      if (warp.column == 0) own.norms[row % 16] = part.norm;
    });
    __syncthreads();
    for (int i = threadIdx.x; i < ROWS * WIDTH / 2; i += THREADS) {
      const int row = i / (WIDTH / 2), column = i % (WIDTH / 2) * 2;
      if (!block.is_live(row)) break;
      Part<2> part;
#pragma unroll
      for (int w = 0; w < KEY_WARPS; ++w) {
        const Share& share = shares[row / 16 * KEY_WARPS + w];
        part.add(share.norms[row % 16], load<2>(&share.sums[row % 16][column]));
      }
      block.emit<2>(row, column, part);
    }
  }
}
