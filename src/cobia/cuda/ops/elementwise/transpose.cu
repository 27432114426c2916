// Runs a program when some inputs are transposed relative to the output. A block takes a square tile of the last two
// coordinates and transposes those inputs through padded shared memory, so that reads and writes are coalesced.
//
// TILE: its side. VEC: elements in a run of the output. ACROSS[OPERANDS]: those in a run of a transposed input.
#include "program.cuh"

constexpr int ROW = COORD_RANK - 2, COLUMN = COORD_RANK - 1;

struct Params {
  Index rows, columns;
  Divisor tiles[COORD_RANK];
};

struct Tile {
  static constexpr int WIDTH = TILE * TILE / THREADS;
  const Operands& operands;
  const Params& p;
  Pack<Index, COORD_RANK> corner;

  // Calls visit(slot, line, place) for each of the thread's runs of N, which start at `place` in a line.
  template <int N, class Visit>
  INLINE static void for_each_run(Visit visit) {
#pragma unroll
    for (int slot = 0; slot < WIDTH; slot += N) {
      const int n = slot * THREADS + int(threadIdx.x) * N;
      visit(slot, n / TILE, n % TILE);
    }
  }

  // Beyond the edge it gives the last run inside, so that loads need no branch.
  INLINE Pack<Index, COORD_RANK> locate(int row, int column, int height, int width) const {
    auto at = corner;
    at[ROW] = min(at[ROW] + row, p.rows - height);
    at[COLUMN] = min(at[COLUMN] + column, p.columns - width);
    return at;
  }

  template <int I, class T>
  INLINE Pack<Wide<T>, WIDTH> load() const {
    Pack<Wide<T>, WIDTH> pack;
    if constexpr (ACCESS[I] == TRANSPOSED) {
      constexpr int N = ACROSS[I];
      __shared__ Wide<T> transposed[TILE][TILE + 1];  // The odd pitch avoids bank conflicts.
      for_each_run<N>([&](int, int column, int row) {
        const Index offset = dot(locate(row, column, N, 1), operands.strides[I]);
        const auto vector = fetch<N>(static_cast<const T*>(operands.data[I]) + offset);
#pragma unroll
        for (int i = 0; i < N; ++i) transposed[column][row + i] = vector.get(i);
      });
      __syncthreads();
      for_each_run<VEC>([&](int slot, int row, int column) {
#pragma unroll
        for (int i = 0; i < VEC; ++i) pack[slot + i] = transposed[column + i][row];
      });
    } else {
      for_each_run<VEC>([&](int slot, int row, int column) {
        operands.read<I, T, VEC>(locate(row, column, 1, VEC), pack.values + slot);
      });
    }
    return pack;
  }

  template <int I, class T>
  INLINE void store(const Pack<Wide<T>, WIDTH>& pack) const {
    for_each_run<VEC>([&](int slot, int row, int column) {
      if (corner[ROW] + row < p.rows && corner[COLUMN] + column < p.columns) {
        operands.write<I, T, VEC>(locate(row, column, 1, VEC), pack.values + slot);
      }
    });
  }
};

KERNEL(THREADS) transpose(const Operands operands, const Params p) {
  pdl_wait();
  auto corner = unravel(Index(blockIdx.x), p.tiles);
  corner[ROW] *= TILE;
  corner[COLUMN] *= TILE;
  program(Tile{operands, p, corner});
}
