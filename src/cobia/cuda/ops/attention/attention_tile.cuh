// Rows of an operand in shared memory, laid out so that both ldmatrix and wgmma read them with no bank conflicts.
#pragma once
#include "attention.cuh"

constexpr int CHUNK = 16 / sizeof(T);  // The elements that one copy moves.

// A row is cut into lines of 128 bytes, or of 64 where that wastes less, and a panel has one line of each row. The
// chunks of a line are permuted by its row: TMA's 128-byte or 64-byte swizzle.
template <int ROWS_, int COLUMNS>
struct Tile {
  static constexpr int ROWS = ROWS_, BYTES = COLUMNS * sizeof(T);
  static constexpr int LINE = (BYTES + 63) / 64 % 2 ? 64 : 128, PANELS = (BYTES + LINE - 1) / LINE;
  static constexpr int LANES = LINE / 16, STEP = THREADS / LANES;  // That copy a line; the rows that a block copies at once.
  static_assert(STEP % 8 == 0);
  alignas(16) char bytes[PANELS * ROWS * LINE];

  // A lane's place in the first panel.
  INLINE static unsigned place(unsigned row, unsigned byte) {
    return row * LINE + (byte ^ (row * (LINE / 8) & (LINE - 16)));
  }

  // That place, moved down by a multiple of 8 rows, and along by bytes that have no bit in common with its own.
  INLINE const char* at(unsigned place, int row, int byte) const {
    return bytes + (place ^ byte % LINE) + (byte / LINE * ROWS + row) * LINE;
  }

  // Starts to copy `count` rows that are `stride` apart. The rest of the tile becomes zeros.
  INLINE void load_async(const T* source, Index count, Index stride) {
    const T* next = source + int64(threadIdx.x / LANES) * stride;
    gather_async(count, [&](int) {
      const T* row = next;
      next += int64(STEP) * stride;
      return row;
    });
  }

  // Likewise, from the addresses that `row_at` gives for the thread's rows in turn.
  template <class Rows>
  INLINE void gather_async(Index count, Rows row_at) {
    const int first = threadIdx.x / LANES, chunk = threadIdx.x % LANES;
    char* const own = bytes + place(first, 16 * chunk);
#pragma unroll
    for (int i = 0; i < ROWS; i += STEP) {
      if (i + STEP > ROWS && first + i >= ROWS) break;
      const T* source = row_at(first + i) + chunk * CHUNK;
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        const bool has_column = (panel + 1) * LINE <= BYTES || panel * LINE + 16 * chunk < BYTES;
        cp_async_16(own + (panel * ROWS + i) * LINE, source + panel * LANES * CHUNK, i < count - first && has_column);
      }
    }
  }

  // The rows of Q or dO from `first` on, which are evenly spaced unless they interleave several heads.
  INLINE void load_rows_async(const Matrix& block, const T* source, const Strides& strides, Index first) {
    const Index count = block.p.rows - block.first_row - first;
    if (GROUPED) gather_async(count, [&](int row) { return source + block.offset(first + row, strides); });
    else load_async(source + block.offset(first, strides), count, strides.row);
  }
};
