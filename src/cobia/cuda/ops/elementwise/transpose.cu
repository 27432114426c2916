// Runs a program when some inputs are transposed relative to the output. A block takes a tile of the last two
// coordinates, and those inputs pass through shared memory, so that both reads and writes are coalesced.
//
// TILE[2]: its rows and columns. A transposed input is contiguous down a column, and the output along a row.
// JOINED: the side, 0 or 1, that also counts through the LEADING coordinates, so that small planes fill their tiles.
// VEC: elements in a run of the output. ACROSS[OPERANDS]: those in a run of a transposed input.
#include "program.cuh"

constexpr int ROWS = TILE[0], COLUMNS = TILE[1];

struct Params {
  Index extents[2];
  Divisor tiles;               // Along the side that is not joined.
  Divisor sizes[LEADING + 1];  // The leading coordinates', then the joined side's.
};

// A tile in the output's order. Its 16-byte chunks are swizzled, so that threads RUN rows apart use different banks.
template <class T, int RUN>
struct alignas(16) SharedTile {
  static constexpr int CHUNK = 16 / sizeof(T), CHUNKS = COLUMNS / CHUNK < 8 ? COLUMNS / CHUNK : 8;
  T values[ROWS][COLUMNS];

  INLINE T* at(int row, int column) { return &values[row][column ^ (row / RUN % CHUNKS * CHUNK)]; }
};

struct Tile {
  static constexpr int WIDTH = ROWS * COLUMNS / THREADS;
  const Operands& operands;
  const Params& p;
  Index corner[2];

  // A thread's runs of the output lie in one column.
  INLINE static int own_column() { return threadIdx.x * VEC % COLUMNS; }
  INLINE static int row_of(int slot) { return threadIdx.x * VEC / COLUMNS + slot * THREADS / COLUMNS; }

  INLINE Pack<Index, COORD_RANK> coordinates(Index row, Index column) const {
    const Index sides[2] = {row, column};
    const auto joined = unravel(sides[JOINED], p.sizes);
    Pack<Index, COORD_RANK> at;
#pragma unroll
    for (int d = 0; d < LEADING; ++d) at[d] = joined[d];
    at[LEADING + JOINED] = joined[LEADING];
    at[LEADING + 1 - JOINED] = sides[1 - JOINED];
    return at;
  }

  // Beyond the edge it gives the last run inside, so that loads need no branch.
  INLINE Pack<Index, COORD_RANK> locate(int row, int column, int height, int width) const {
    return coordinates(min(corner[0] + row, p.extents[0] - height), min(corner[1] + column, p.extents[1] - width));
  }

  // A thread loads N rows of M neighbouring columns, and transposes them in its registers.
  template <int I, class T, int N>
  INLINE void fill(SharedTile<T, N>& tile) const {
    constexpr int CHUNK = SharedTile<T, N>::CHUNK, M = WIDTH / N < CHUNK ? WIDTH / N : CHUNK;
    constexpr int PATCHES = WIDTH / (N * M), DOWN = ROWS / N;
    const auto row = [](int patch) { return int((threadIdx.x + patch * THREADS) % DOWN * N); };
    const auto column = [](int patch) { return int((threadIdx.x + patch * THREADS) / DOWN * M); };
    Vector<T, N, false> runs[PATCHES][M];
#pragma unroll
    for (int patch = 0; patch < PATCHES; ++patch) {
#pragma unroll
      for (int j = 0; j < M; ++j) {
        const Index offset = dot(locate(row(patch), column(patch) + j, N, 1), operands.strides[I]);
        runs[patch][j] = bit_cast<Vector<T, N, false>>(fetch<N>(static_cast<const T*>(operands.data[I]) + offset));
      }
    }
#pragma unroll
    for (int patch = 0; patch < PATCHES; ++patch) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        Vector<T, M, false> run;
#pragma unroll
        for (int j = 0; j < M; ++j) run.values[j] = runs[patch][j].values[i];
        *reinterpret_cast<Vector<T, M>*>(tile.at(row(patch) + i, column(patch))) = bit_cast<Vector<T, M>>(run);
      }
    }
  }

  template <int I, class T>
  INLINE Pack<Wide<T>, WIDTH> load() const {
    Pack<Wide<T>, WIDTH> pack;
    if constexpr (ACCESS[I] == TRANSPOSED) {
      __shared__ SharedTile<T, ACROSS[I]> tile;
      constexpr int N = VEC < tile.CHUNK ? VEC : tile.CHUNK;
      fill<I>(tile);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < WIDTH; i += N) {
        read_run<VECTOR, N>(tile.at(row_of(i - i % VEC), own_column() + i % VEC), 1, pack.values + i);
      }
    } else {
#pragma unroll
      for (int i = 0; i < WIDTH; i += VEC) operands.read<I, T, VEC>(locate(row_of(i), own_column(), 1, VEC), pack.values + i);
    }
    return pack;
  }

  template <int I, class T>
  INLINE void store(const Pack<Wide<T>, WIDTH>& pack) const {
    if (corner[1] + own_column() >= p.extents[1]) return;
#pragma unroll
    for (int i = 0; i < WIDTH; i += VEC) {
      if (corner[0] + row_of(i) >= p.extents[0]) return;
      operands.write<I, T, VEC>(coordinates(corner[0] + row_of(i), corner[1] + own_column()), pack.values + i);
    }
  }
};

KERNEL(THREADS) transpose(const Operands operands, const Params p) {
  pdl_wait();
  Index along = blockIdx.x;
  const Index across = p.tiles.divmod(along);
  program(Tile{operands, p, {(JOINED ? across : along) * ROWS, (JOINED ? along : across) * COLUMNS}});
}
