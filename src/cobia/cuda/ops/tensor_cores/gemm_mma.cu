// The GEMM and implicit-GEMM convolution of GPUs without wgmma: mma m16n8k16, fed by ldmatrix from a multistage
// cp.async pipeline, as in CUTLASS's kernels for Ampere. A block has one tile.
//
// T: the operands' dtype. A_ALONG_K, B_ALONG_K: whether the summed dimension is the contiguous one.
// Each warp has 32 rows of the tile, and a share of its columns.
#include "epilogue.cuh"
#include "tiles.cuh"

constexpr int BLOCKS = 2, WARPS_M = TILE_M / (16 * BLOCKS);
constexpr int WARP_N = TILE_N / (THREADS / 32 / WARPS_M), WARP_COLUMNS = HALVES ? WARP_N / 2 : WARP_N;

struct Params {
  Scheduler scheduler;
  Windows windows;
  Extent extent;
  Index depth;                // Of one tap.
  Index image[RANK + 1];      // For a product, its rows.
  Index a_strides[RANK + 1];  // Likewise. For a transposed operand, from one k to the next.
  Index b_rows, b_stride, a_batch_stride, b_batch_stride;
};

// ROWS x TILE_K of an operand, in lines of 64 contiguous elements: a row, or one k of 64 rows. A line's eight runs
// are permuted by its number, the XOR swizzle, so that the eight lines of an ldmatrix lie in different banks.
template <int ROWS, bool ALONG_K>
struct Panel {
  static constexpr int RUNS = ROWS * 8 / THREADS;  // That one thread copies.
  T* data;

  INLINE T* at(int row, int k) const {
    const int line = ALONG_K ? row : row / 64 * 64 + k, run = (ALONG_K ? k : row % 64) / 8;
    return data + line * 64 + (run ^ line % 8) * 8;
  }

  // Where this thread's ith run starts.
  static INLINE int row(int i) { return ALONG_K ? line(i) : line(i) / 64 * 64 + threadIdx.x % 8 * 8; }
  static INLINE int k(int i) { return ALONG_K ? threadIdx.x % 8 * 8 : line(i) % 64; }
  static INLINE int line(int i) { return (i * THREADS + threadIdx.x) / 8; }

  // Of a matrix with so many rows and this depth, from (first_row, first_k) on.
  INLINE void copy(const T* matrix, Index stride, Index rows, Index depth, Index first_row, Index first_k) const {
#pragma unroll
    for (int i = 0; i < RUNS; ++i) {
      const Index m = first_row + row(i), n = first_k + k(i);
      const bool is_inside = m < rows && n < depth;
      cp_async_16(at(row(i), k(i)), matrix + (!is_inside ? 0 : ALONG_K ? m * stride + n : n * stride + m), is_inside);
    }
  }

  // 16 x 16 from (row, k) on, as four fragments. They go down and then across if DOWN, as mma wants its `a`.
  template <bool DOWN>
  INLINE void load(unsigned (&fragments)[4], int row, int k) const {
    const int fast = lane() / 8 % 2 * 8, slow = lane() / 16 * 8;
    row += DOWN ? fast : slow;
    k += DOWN ? slow : fast;
    ldmatrix_x4<!ALONG_K>(fragments, ALONG_K ? at(row + lane() % 8, k) : at(row, k + lane() % 8));
  }
};

using PanelA = Panel<TILE_M, A_ALONG_K>;
using PanelB = Panel<TILE_COLUMNS, B_ALONG_K>;

INLINE PanelA panel_a(int stage) { return {static_cast<T*>(dynamic_shared()) + stage * (TILE_M + TILE_N) * TILE_K}; }
INLINE PanelB panel_b(int stage, int half) { return {panel_a(stage).data + (TILE_M + half * TILE_COLUMNS) * TILE_K}; }

// One pixel from the window of each of the tile's rows, and zeros for padding.
INLINE void copy_pixels(PanelA panel, const T* a, const Params& p, const Pack<Index, RANK + 1>* corners,
                        const Step& step) {
#pragma unroll
  for (int i = 0; i < PanelA::RUNS; ++i) {
    Index offset = step.k + panel.k(i);
    bool is_inside = offset < p.depth;
#pragma unroll
    for (int d = 0; d <= RANK; ++d) {
      const Index at = corners[i][d] + step.tap[d];
      is_inside &= within(at, p.image[d]);
      offset += is_inside ? at * p.a_strides[d] : 0;
    }
    cp_async_16(panel.at(panel.row(i), panel.k(i)), a + (is_inside ? offset : 0), is_inside);
  }
}

KERNEL(THREADS) gemm_mma(const T* a, const T* b, const Operands operands, const Params p) {
  pdl_wait();
  const Tile tile = p.scheduler.tile(blockIdx.x);
  const Index first_row = tile.m * TILE_M, first_column = tile.n * TILE_COLUMNS;
  const int warp = threadIdx.x / 32, row = warp % WARPS_M * 16 * BLOCKS, column = warp / WARPS_M * WARP_COLUMNS;
  const int steps = tile.end_step - tile.first_step;

  Pack<Index, RANK + 1> corners[PanelA::RUNS];
#pragma unroll
  for (int i = 0; i < PanelA::RUNS; ++i) corners[i] = p.windows.corner(first_row + PanelA::row(i));

  const auto copy = [&](int number) {
    if (number < steps) {
      const Step step = p.windows.step(tile.first_step + number);
      const PanelA panel = panel_a(number % STAGES);
      if constexpr (RANK) copy_pixels(panel, a, p, corners, step);
      else panel.copy(a + tile.batch * p.a_batch_stride, p.a_strides[0], p.image[0], p.depth, first_row, step.k);
      const T* matrix = b + (RANK ? step.filter : tile.batch) * p.b_batch_stride;
#pragma unroll
      for (int half = 0; half <= HALVES; ++half) {
        const Index first = first_column + half * p.extent.columns;
        panel_b(number % STAGES, half).copy(matrix, p.b_stride, p.b_rows, p.depth, first, step.k);
      }
    }
    cp_async_commit_group();
  };

  float accumulators[BLOCKS][WARP_N / 2] = {};
#pragma unroll 1
  for (int step = 1 - STAGES; step < steps; ++step) {
    cp_async_wait_group<STAGES - 2>();
    __syncthreads();  // This step has landed, and all warps are done with the stage that is filled next.
    copy(step + STAGES - 1);
    if (step < 0) continue;
#pragma unroll
    for (int k = 0; k < STEP_K; k += 16) {
      unsigned left[BLOCKS][4], right[4];
#pragma unroll
      for (int i = 0; i < BLOCKS; ++i) panel_a(step % STAGES).load<true>(left[i], row + 16 * i, k);
#pragma unroll
      for (int n = 0; n < WARP_N; n += 16) {
        panel_b(step % STAGES, n / WARP_COLUMNS).load<false>(right, column + n % WARP_COLUMNS, k);
#pragma unroll
        for (int i = 0; i < 2 * BLOCKS; ++i) {
          auto& c = *reinterpret_cast<float(*)[4]>(&accumulators[i / 2][n / 2 + i % 2 * 4]);
          mma_m16n8k16<is_same<T, bfloat16>>(c, left[i / 2], right + i % 2 * 2);
        }
      }
    }
  }

  __syncthreads();  // The stages become the epilogue's.
  const Chunk first{operands, p.extent, tile.matrix, first_row + row, first_column + column};
  WarpEpilogue<BLOCKS, WARP_N, 16> epilogue{first, static_cast<char*>(dynamic_shared()) + warp * STAGING_BYTES};
  epilogue.prefetch();
  epilogue.run(accumulators);
}
