// A tile of `attn_mask` in shared memory, which travels with the tiles of the operands.
//
// A tile that hides all its keys is skipped, and one that changes no score is not applied. So padding saves work, and
// only the tiles at its edge pay for the mask.
//
// MASK_BY_KEY: whether all rows of a matrix have the same mask.
#pragma once
#include "attention.cuh"
#include "attention_fragments.cuh"

constexpr bool ADDITIVE = MASKED && !is_same<Mask, bool>;

struct MaskEffect {
  bool shows_any, changes_any;
};

template <int ROWS, int KEYS>
struct MaskTile {
  static constexpr int RUN = 16 / sizeof(Mask), RUNS = KEYS / RUN;  // A row is padded by a run, against bank conflicts.
  static constexpr int TURNS = (KEYS + THREADS - 1) / THREADS;
  alignas(16) Mask values[MASKED && !MASK_BY_KEY ? ROWS : 1][KEYS + RUN];

  // A copy is made as a `Tile`'s is. A single row waits in registers, and so need not be aligned.
  using Held = Pack<Mask, TURNS>;

  INLINE Held start(const Matrix& block, Index first_row, Index first_key) {
    const Params& p = block.p;
    const auto element = [&](int row, int key) {
      return block.mask[block.offset(first_row + row, p.mask) + min(first_key + key, p.keys - 1) * p.mask.column];
    };
    Held held = {};
    if (!MASKED) return held;
    if (MASK_BY_KEY) {
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) held[turn] = element(0, turn * THREADS + threadIdx.x % KEYS);
    } else if (p.mask_is_aligned) {
#pragma unroll
      for (unsigned i = 0; i < ROWS * RUNS; i += THREADS) {
        const int row = (i + threadIdx.x) / RUNS, key = (i + threadIdx.x) % RUNS * RUN;
        if (i + THREADS > ROWS * RUNS && row >= ROWS) break;
        const Index place = block.offset(first_row + row, p.mask) + min(first_key + key, p.keys - RUN);
        cp_async_16(&values[row][key], block.mask + place, true);
      }
    } else {
      static_assert(THREADS % KEYS == 0 || KEYS % THREADS == 0);
      constexpr int STEP = (THREADS + KEYS - 1) / KEYS;
      constexpr int BATCH = ROWS / STEP < 32 ? ROWS / STEP : 32;  // Of loads in flight.
      static_assert(ROWS % (BATCH * STEP) == 0);
#pragma unroll 1
      for (int turn = 0; turn < TURNS * ROWS / (BATCH * STEP); ++turn) {
        const int row = turn / TURNS * BATCH * STEP + threadIdx.x / KEYS;
        const int key = turn % TURNS * THREADS + threadIdx.x % KEYS;
        Mask batch[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) batch[i] = element(row + i * STEP, key);
#pragma unroll
        for (int i = 0; i < BATCH; ++i) values[row + i * STEP][key] = batch[i];
      }
    }
    return held;
  }

  INLINE void finish(const Held& held) {
#pragma unroll
    for (int turn = 0; turn < (MASK_BY_KEY ? TURNS : 0); ++turn) {
      if (turn * THREADS + threadIdx.x < KEYS) values[0][turn * THREADS + threadIdx.x] = held[turn];
    }
  }

  // Of a tile that has arrived. The whole block must call it.
  INLINE MaskEffect effect() const {
    if (!MASKED) return {true, false};
    // Words whose elements all hide their keys, or all change nothing.
    constexpr unsigned MINUS_INFINITY = is_same<Mask, float16> ? 0xfc00fc00 : is_16_bit<Mask> ? 0xff80ff80 : 0xff800000;
    constexpr unsigned HIDDEN = ADDITIVE ? MINUS_INFINITY : 0, NEUTRAL = ADDITIVE ? 0 : 0x01010101;
    constexpr int COUNT = (MASK_BY_KEY ? 1 : ROWS) * RUNS, READERS = MASK_BY_KEY ? 32 : THREADS;
    unsigned shown = 0, changed = 0;
#pragma unroll
    for (unsigned i = 0; i < COUNT; i += READERS) {
      const unsigned run = (i + threadIdx.x % READERS) % COUNT;
      const auto words = fetch<4>(reinterpret_cast<const unsigned*>(&values[run / RUNS][run % RUNS * RUN]));
#pragma unroll
      for (const unsigned word : words.values) shown |= word ^ HIDDEN, changed |= word ^ NEUTRAL;
    }
    if (MASK_BY_KEY) return {bool(__any_sync(~0u, shown != 0)), bool(__any_sync(~0u, changed != 0))};
    return {bool(__syncthreads_or(shown != 0)), bool(__syncthreads_or(changed != 0))};
  }

  // To a warp's scaled scores, which start at this row and key. If TRANSPOSED, their rows are the keys.
  template <bool TRANSPOSED, int N>
  INLINE void apply(float (&scores)[N][4], int first_row, int first_key) const {
    each_element<N>([&](int j, int i, int r, int column) {
      const int outer = lane() / 4 + 8 * r, inner = lane_column() + column;
      const Mask* row = values[MASK_BY_KEY ? 0 : first_row + (TRANSPOSED ? inner : outer)] + first_key;
      if constexpr (TRANSPOSED) scores[j][i] = apply_mask(row[outer], scores[j][i]);
      else scores[j][i] = apply_mask(fetch<2>(row + lane_column() + 8 * j).get(i % 2), scores[j][i]);
    });
  }
};

// Hides the scores outside `visible`, which is for each of the lane's rows. Their columns start at `first`.
template <int N>
INLINE void hide_outside(float (&scores)[N][4], const Span (&visible)[2], Index first) {
  const Index own = first + lane_column();
  each_element<N>([&](int j, int i, int r, int column) {
    scores[j][i] = apply_mask(Span{visible[r].first - own, visible[r].end - own}.has(column), scores[j][i]);
  });
}
