// Rows of an operand in shared memory, laid out so that both ldmatrix and wgmma read them with no bank conflicts.
#pragma once
#include "common.cuh"

constexpr int CHUNK = 16 / sizeof(T);  // The elements that one copy moves.

// A row is cut into lines of 128 bytes, or of 64 where that wastes less, and a panel has one line of each row. The
// chunks of a line are permuted by its row: TMA's 128-byte or 64-byte swizzle.
template <int ROWS_, int COLUMNS>
struct Tile {
  static constexpr int ROWS = ROWS_, BYTES = COLUMNS * sizeof(T);
  static constexpr int LINE = (BYTES + 63) / 64 % 2 ? 64 : 128, PANELS = (BYTES + LINE - 1) / LINE;
  alignas(16) char bytes[PANELS * ROWS * LINE];

  // A lane's place in the first panel.
  INLINE static unsigned place(unsigned row, unsigned byte) {
    return row * LINE + (byte ^ (row * (LINE / 8) & (LINE - 16)));
  }

  // That place, moved down by a multiple of 8 rows, and along by bytes that have no bit in common with its own.
  INLINE const char* at(unsigned place, int row, int byte) const {
    return bytes + (place ^ byte % LINE) + (byte / LINE * ROWS + row) * LINE;
  }

  // Starts to copy `count` rows, each from `source + offset_of(row)`. The rest of the tile becomes zeros.
  template <class Offsets>
  INLINE void load_async(const T* source, Index count, Offsets offset_of) {
    constexpr int LANES = LINE / 16, STEP = THREADS / LANES;
    static_assert(STEP % 8 == 0);
    const int first = threadIdx.x / LANES, byte = threadIdx.x % LANES * 16;
    char* const own = bytes + place(first, byte);
#pragma unroll
    for (int i = 0; i < ROWS; i += STEP) {
      if (i + STEP > ROWS && first + i >= ROWS) break;
      const T* row = source + (offset_of(first + i) + byte / int(sizeof(T)));
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        const bool has_column = (panel + 1) * LINE <= BYTES || panel * LINE + byte < BYTES;
        cp_async_16(own + (panel * ROWS + i) * LINE, row + panel * LANES * CHUNK, first + i < count && has_column);
      }
    }
  }

  INLINE void load_strided_async(const T* source, Index count, Index stride) {
    load_async(source, count, [&](int row) { return int64(row) * stride; });
  }
};
