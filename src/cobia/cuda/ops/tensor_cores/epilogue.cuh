// Any program as the epilogue of a product on tensor cores.
//
// mma and wgmma leave a thread two columns in every eight, which would make its loads and stores 4 bytes wide. So a
// warp takes 16 x 32 results at a time, a chunk, and transposes it within each quad of lanes through shared memory.
// Each thread then has eight neighbouring columns of two rows.
//
// An element's coordinates are its row, unravelled into ROW_RANK, and then its column.
// PER_COLUMN[OPERANDS]: whether an operand is the same in all rows, like a bias.
// ACCESS is SUMMED for an output that gets the sums of each chunk's 16 rows. UNROLL: how many chunks' code to repeat.
#pragma once
#include "program.cuh"

constexpr int CHUNK_ROWS = 16, CHUNK_COLUMNS = 32, RUN = 8;
constexpr int COLUMN = ROW_RANK;
constexpr int STAGING_BYTES = 4 * 33 * 16;  // Of a warp: four fragments, each padded against bank conflicts.

struct Extent {
  Index rows, columns;  // Of one matrix.
  Divisor row_sizes[ROW_RANK];
};

// The part of a chunk that one thread has. What lies outside the matrix is read from its edge, and never written.
struct Place {
  Index rows[2];                  // Of its two runs, counting through all matrices.
  Pack<Index, COORD_RANK> at[2];
  bool is_inside[2];
  Index columns_left, chunk_row;

  INLINE Place(const Extent& extent, Index matrix, Index first_row, Index first_column) {
    const int lane = threadIdx.x % 32;
    const Index column = first_column + lane % 4 * RUN;
    columns_left = extent.columns - column;
    chunk_row = first_row < extent.rows ? first_row / CHUNK_ROWS : -1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Index row = first_row + half * 8 + lane / 4;
      is_inside[half] = row < extent.rows && columns_left > 0;
      rows[half] = matrix * extent.rows + min(row, extent.rows - 1);
      Index rest = rows[half];
#pragma unroll
      for (int d = COLUMN - 1; d > 0; --d) at[half][d] = extent.row_sizes[d].divmod(rest);
      at[half][0] = rest;
      at[half][COLUMN] = columns_left > 0 ? column : 0;
    }
  }

  template <int I, class T>
  INLINE T* address(const Operands& operands, int half) const {
    T* data = static_cast<T*>(operands.data[I]);
    Index offset = at[half][COLUMN] * (ACCESS[I] == VECTOR ? 1 : operands.strides[I][COLUMN]);
#pragma unroll
    for (int d = 0; d < (PER_COLUMN[I] ? 0 : COLUMN); ++d) offset += at[half][d] * operands.strides[I][d];
    return data + offset;
  }
};

// A thread's runs of each input, as they lie in memory. Only what the program reads takes registers.
struct Fetched {
  struct alignas(16) Bytes {
    unsigned words[2 * RUN];
  } runs[OPERANDS][2];

  template <class T>
  INLINE void put(int operand, int half, const Vector<T, RUN>& run) { memcpy(&runs[operand][half], &run, sizeof run); }
  template <class T>
  INLINE Vector<T, RUN> get(int operand, int half) const {
    Vector<T, RUN> run;
    memcpy(&run, &runs[operand][half], sizeof run);
    return run;
  }
};

// Runs the program for its loads alone: nothing is stored, so the compiler drops the arithmetic.
// With `fetched` they go there. Without, those of whole matrices go as far as L2.
struct FetchAccessor {
  static constexpr int WIDTH = 1;
  const Operands& operands;
  Place place;
  Fetched* fetched;
  Pack<float, 1> result{}, second_result{};

  template <int I, class T>
  INLINE Pack<Wide<T>, 1> load() const {
#pragma unroll
    for (int half = 0; half < (PER_COLUMN[I] ? 1 : 2); ++half) {
      const T* source = place.address<I, T>(operands, half);
      if (!fetched) {
        if (ACCESS[I] == VECTOR && !PER_COLUMN[I]) prefetch_l2(source);
      } else if constexpr (ACCESS[I] == VECTOR) {
        fetched->put(I, half, fetch<RUN>(source));
      } else {
        const Index step = ACCESS[I] == SPLAT ? 0 : operands.strides[I][COLUMN];
        Pack<T, RUN> run;
#pragma unroll
        for (int i = 0; i < RUN; ++i) run[i] = source[i < place.columns_left ? i * step : 0];
        fetched->put(I, half, bit_cast<Vector<T, RUN>>(run));
      }
    }
    return {};
  }
  template <int I, class T>
  INLINE void store(const Pack<Wide<T>, 1>&) const {}
};

// The sum over the warp's eight quads of the element that has the number of this lane's quad.
// Each of three exchanges halves the elements that a lane answers for: a reduce-scatter by recursive halving.
INLINE float sum_over_quads(Pack<float, RUN> run) {
#pragma unroll
  for (int kept = RUN / 2; kept; kept /= 2) {
    const bool upper = threadIdx.x & 4 * kept;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const float mine = upper ? run[i + kept] : run[i], theirs = upper ? run[i] : run[i + kept];
      run[i] = mine + __shfl_xor_sync(~0u, theirs, 4 * kept);
    }
  }
  return run[0];
}

struct ChunkAccessor {
  static constexpr int WIDTH = 2 * RUN;
  const Operands& operands;
  Place place;
  const Fetched& fetched;
  Pack<float, WIDTH> result, second_result;

  template <int I, class T>
  INLINE Pack<Wide<T>, WIDTH> load() const {
    Pack<Wide<T>, WIDTH> pack;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) pack[i] = fetched.get<T>(I, PER_COLUMN[I] ? 0 : i / RUN).get(i % RUN);
    return pack;
  }

  template <int I, class T>
  INLINE void store(const Pack<Wide<T>, WIDTH>& pack) const {
    if constexpr (ACCESS[I] == SUMMED) {
      Pack<float, RUN> pairs;
#pragma unroll
      for (int i = 0; i < RUN; ++i) pairs[i] = (place.is_inside[0] ? pack[i] : 0) + (place.is_inside[1] ? pack[RUN + i] : 0);
      const float sum = sum_over_quads(pairs);
      const int i = threadIdx.x % 32 / 4;
      float* sums = static_cast<float*>(operands.data[I]) + place.chunk_row * operands.strides[I][0];
      if (place.chunk_row >= 0 && i < place.columns_left) sums[place.at[0][COLUMN] + i] = sum;
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        T* destination = place.address<I, T>(operands, half);
        if constexpr (ACCESS[I] == VECTOR) {
          Vector<T, RUN> run;
          run.set(&pack[half * RUN]);
          if (place.is_inside[half]) *reinterpret_cast<Vector<T, RUN>*>(destination) = run;
        } else {
#pragma unroll
          for (int i = 0; i < RUN; ++i) {
            if (place.is_inside[half] && i < place.columns_left)
              destination[i * operands.strides[I][COLUMN]] = narrow<T>(pack[half * RUN + i]);
          }
        }
      }
    }
  }
};

// A warp's share of a tile: BLOCKS of 16 rows that start ROW_STEP apart, each with N columns of accumulators.
template <int BLOCKS, int N, int ROW_STEP, bool TWO_HALVES = false>
struct WarpEpilogue {
  static constexpr int CHUNKS = BLOCKS * N / CHUNK_COLUMNS / (TWO_HALVES ? 2 : 1);
  using Accumulators = float[BLOCKS][N / 2];
  const Operands& operands;
  const Extent& extent;
  Index matrix, first_row, first_column;

  // Before the main loop. It gives the inputs of the first chunk, and brings the others' as far as L2.
  INLINE Fetched prefetch() const {
    Fetched first;
    program(FetchAccessor{operands, place(0), &first});
#pragma unroll 1
    for (int chunk = 1; chunk < CHUNKS; ++chunk) program(FetchAccessor{operands, place(chunk), nullptr});
    return first;
  }

  INLINE void run(const Accumulators& accumulators, Fetched next, void* staging) const {
#pragma unroll UNROLL
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const Fetched fetched = next;
      if (chunk + 1 < CHUNKS) program(FetchAccessor{operands, place(chunk + 1), &next});
      ChunkAccessor accessor{operands, place(chunk), fetched};
      accessor.result = transposed<0>(accumulators, chunk, static_cast<float4*>(staging));
      if constexpr (TWO_HALVES) accessor.second_result = transposed<N / 4>(accumulators, chunk, static_cast<float4*>(staging));
      program(accessor);
    }
  }

  INLINE Place place(int chunk) const {
    return {extent, matrix, first_row + chunk % BLOCKS * ROW_STEP, first_column + chunk / BLOCKS * CHUNK_COLUMNS};
  }

  // Lane t of a quad gets fragment t from all four.
  template <int FIRST>
  static INLINE Pack<float, 2 * RUN> transposed(const Accumulators& accumulators, int chunk, float4* staging) {
    const int lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll
    for (int each = 0; each < CHUNKS; ++each) {  // Registers have no run-time index.
      if (each != chunk) continue;
#pragma unroll
      for (int fragment = 0; fragment < 4; ++fragment) {
        const float* c = &accumulators[each % BLOCKS][FIRST + each / BLOCKS * 16 + fragment * 4];
        staging[fragment * 33 + lane] = {c[0], c[1], c[2], c[3]};
      }
    }
    __syncwarp();
    Pack<float, 2 * RUN> runs;
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const float4 c = staging[lane % 4 * 33 + lane / 4 * 4 + t];
      runs[2 * t] = c.x, runs[2 * t + 1] = c.y, runs[RUN + 2 * t] = c.z, runs[RUN + 2 * t + 1] = c.w;
    }
    return runs;
  }
};
