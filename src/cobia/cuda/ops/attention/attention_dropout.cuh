// Dropout of the probabilities. No mask is stored: each kernel draws the part that its tile needs.
//
// A Philox counter decides 8 neighbouring keys of one query, by 16 bits each. FlashAttention-2 gives a counter to a
// lane's fragment, but our rows interleave the heads of a group, and the launch by keys has its fragments transposed.
// So the threads of a tile split its counters, and pass each other the decisions. None is drawn twice or left unused.
#pragma once
#include "attention.cuh"

struct alignas(8) DropoutParams {
  Real scale;
  int threshold;
};

struct Dropout {
  const Matrix& block;
  const uint64 seed, draws;
  const unsigned threshold;
  const Real scale;  // It is applied to sums, since a scaled probability could overflow 16 bits.

  INLINE Dropout(const Matrix& block, const DropoutParams& d)
      : block(block), seed(DROPOUT ? block.state[0] : 0), draws(DROPOUT ? block.state[1] : 0),
        threshold(d.threshold), scale(DROPOUT ? d.scale : 1) {}

  // Bit i says whether the row keeps `key + i`. `key` is a multiple of 8.
  INLINE unsigned draw(Index row, Index key) const {
    const Params& p = block.p;
    Index query = block.clamped(row);
    const Index head = GROUPED ? p.group.divmod(query) : 0;
    const Index number = block.matrix * p.rows + head * p.queries + query;
    const auto words = philox(seed, uint64(number) * uint64((p.keys + 7) >> 3) + uint64(key >> 3), draws);
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) bits |= unsigned((words[i / 2] >> i % 2 * 16 & 0xffff) >= threshold) << i;
    return bits;
  }
};

// The mask of a block's tile, in shared memory.
template <int ROWS, int KEYS>
struct TileMask {
  uint8 bits[ROWS][KEYS / 8];

  // A barrier must lie between this and the last tile's reads.
  INLINE void draw(const Dropout& dropout, Index first_row, Index first_key) {
    if constexpr (DROPOUT) {
      for (int i = threadIdx.x; i < ROWS * KEYS / 8; i += THREADS) {
        const int row = i / (KEYS / 8), run = i % (KEYS / 8);
        bits[row][run] = dropout.draw(first_row + row, first_key + 8 * run);
      }
      __syncthreads();
    }
  }

  INLINE Real apply(Real value, int row, int key) const {
    return !DROPOUT || bits[row][key / 8] >> key % 8 & 1 ? value : 0;
  }
};

// The mask of a warp's fragments of 16 rows by N keys or, if TRANSPOSED, of 16 keys by N rows.
//
// A lane's elements come in runs of RUN that have one counter. SHARERS lanes need the same counters, and take turns.
template <int N, bool TRANSPOSED>
struct FragmentMask {
  static constexpr int RUN = TRANSPOSED ? 1 : 2, SHARERS = 8 / RUN;
  static_assert(N % 16 == 0 && (N <= 64 || !DROPOUT), "a lane's turns must fit in a word");
  unsigned bits[SHARERS];  // From each sharer, a byte a turn. The lane's own bits come first in each.

  INLINE FragmentMask(const Dropout& dropout, Index first_row, Index first_key) {
    if constexpr (DROPOUT) {
      const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4, own = TRANSPOSED ? quad : member;
      unsigned drawn = 0;
#pragma unroll
      for (int turn = 0; turn < N / 16; ++turn) {
        const int i = own * RUN, outer = i % 4 / 2 * 8, inner = 16 * turn + i / 4 * 8;  // Of element 8 * turn + i.
        const int row = TRANSPOSED ? inner + 2 * member + i % 2 : outer + quad;
        drawn |= dropout.draw(first_row + row, first_key + (TRANSPOSED ? outer : inner)) << 8 * turn;
      }
#pragma unroll
      for (int s = 0; s < SHARERS; ++s) {
        bits[s] = __shfl_sync(~0u, drawn, TRANSPOSED ? 4 * s + member : 4 * quad + s) >> own * RUN;
      }
    }
  }

  // Zeroes what is dropped, and multiplies the rest by `factor`.
  INLINE void apply(float (&values)[N / 8][4], float factor = 1) const {
    if constexpr (DROPOUT) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        float& value = values[i / 4][i % 4];
        value = bits[i % 8 / RUN] & 1u << (i / 8 * 8 + i % RUN) ? value * factor : 0;
      }
    }
  }
};
