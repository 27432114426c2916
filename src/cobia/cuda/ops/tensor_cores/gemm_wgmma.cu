// Hopper's GEMM and implicit-GEMM convolution: persistent and warp-specialized, as CUTLASS's are. One thread feeds a
// pipeline by TMA, and warpgroups multiply from it by wgmma.
//
// A team of warpgroups shares the rows of a tile, which is CUTLASS's cooperative schedule. Several TEAMS take turns at
// the tensor cores, so that the epilogue of one overlaps the main loop of the next: its ping-pong schedule.
//
// T: the operands' dtype. A_ALONG_K, B_ALONG_K: whether the summed dimension is the contiguous one.
// CLUSTER_M, CLUSTER_N: so many blocks have neighbouring tiles, and share `b` or `a` by multicast. One of them is 1.
#include "pipeline.cuh"
#include "tiles.cuh"

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int TEAM_WARPGROUPS = CONSUMERS / TEAMS, WARPGROUP_ROWS = TILE_M / TEAM_WARPGROUPS;
constexpr int BLOCKS = WARPGROUP_ROWS / 64;

using PanelA = Panel<TILE_M, A_ALONG_K>;
using PanelB = Panel<TILE_COLUMNS, B_ALONG_K>;  // With HALVES, a second one follows it.
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * PanelA::LINE;

struct Params {
  Scheduler scheduler;  // Of clusters' tiles.
  Windows windows;
  Extent extent;
  Index a_batches, b_batches;   // 0 for an operand that the whole batch or all taps share, and else 1.
  Index last_row, last_column;  // Where the last tiles start.
  Index step_bytes;             // Fewer than a stage has, if all the rows of `a` do not fill a tile.
};

// An order in which the teams use the tensor cores, like CUTLASS's OrderedSequenceBarrier.
struct Turns {
  unsigned barriers;
  int team = 0;
  unsigned taken = 0;

  INLINE void init(int warps) const {
    for (int each = 0; each < TEAMS; ++each) Mbarrier{barriers + 8 * each}.init(warps);
  }
  INLINE void take() {
    if (TEAMS > 1) Mbarrier{barriers + 8 * team}.wait((taken++ + (team == 0)) % 2);
  }
  INLINE void pass() const {
    if (TEAMS > 1 && lane() == 0) Mbarrier{barriers + 8 * ((team + 1) % TEAMS)}.arrive();
  }
};

struct Shared {
  char* start = aligned_shared();

  INLINE PanelA a(int stage) const { return {shared_address(start) + stage * STAGE_BYTES}; }
  INLINE PanelB b(int stage, int half = 0) const { return {a(stage).address + PanelA::BYTES + half * PanelB::BYTES}; }
  INLINE char* staging(int warp) const { return start + STAGES * STAGE_BYTES + warp * STAGING_BYTES; }
  INLINE Turns turns(int team = 0) const { return {shared_address(staging(4 * CONSUMERS)), team}; }
  INLINE Pipeline<STAGES, CLUSTER> pipeline() const { return {turns().barriers + 8 * TEAMS}; }
};

INLINE int block_m() { return blockIdx.x % CLUSTER_M; }
INLINE int block_n() { return blockIdx.x % CLUSTER_N; }

// TMA is slow to fill in zeros, so the last tiles overlap their neighbours and not the edge. Both store the same.
INLINE Index first_row(const Params& p, const Tile& tile) {
  return min((tile.m * CLUSTER_M + block_m()) * TILE_M, p.last_row);
}
INLINE Index first_column(const Params& p, const Tile& tile) {
  return min((tile.n * CLUSTER_N + block_n()) * TILE_COLUMNS, p.last_column);
}

INLINE void produce(const Params& p, const Shared& shared, const TensorMap& a, const TensorMap& b) {
  auto pipeline = shared.pipeline();
  for (Index number = blockIdx.x / CLUSTER; number < p.scheduler.count; number += gridDim.x / CLUSTER) {
    const Tile tile = p.scheduler.tile(number);
    const int share = block_n() * (TILE_M / CLUSTER_N);
    const auto corner = p.windows.corner(first_row(p, tile) + share);
#pragma unroll 1
    for (Index i = tile.first_step; i < tile.end_step; ++i, ++pipeline.position) {
      const Step step = p.windows.step(tile, i);
      const PanelA panel = shared.a(pipeline.stage());
      pipeline.producer_acquire(p.step_bytes);
      if constexpr (GATHERS_A)
        tma_load_im2col<CLUSTER_N>(panel.address + share * panel.LINE, a, pipeline.full(), step.k, corner, step.tap);
      else
        panel.load<CLUSTER_N>(a, pipeline.full(), first_row(p, tile), step.k, step.matrix * p.a_batches, block_n());
      if constexpr (GATHERS_B) {
        const int line = block_m() * (TILE_K / CLUSTER_M);
        const auto window = p.windows.corner(step.k + line);
#pragma unroll
        for (int column = 0; column < TILE_N; column += 64) {
          const unsigned box = shared.b(pipeline.stage()).address + (column + line) * PanelB::LINE;
          tma_load_im2col<CLUSTER_M>(box, b, pipeline.full(), first_column(p, tile) + column, window, step.tap);
        }
      } else {
#pragma unroll
        for (int half = 0; half <= HALVES; ++half) {
          const Index column = first_column(p, tile) + half * p.extent.columns, matrix = step.matrix * p.b_batches;
          shared.b(pipeline.stage(), half).load<CLUSTER_M>(b, pipeline.full(), column, step.k, matrix, block_m());
        }
      }
    }
  }
  pipeline.producer_tail();
}

INLINE void consume(const Params& p, const Shared& shared, const Operands& operands, const TensorMaps& maps, int warp) {
  const int team = warp / 4 / TEAM_WARPGROUPS, row = warp / 4 % TEAM_WARPGROUPS * WARPGROUP_ROWS;
  auto pipeline = shared.pipeline();
  auto turns = shared.turns(team);
  TmaStores stores{maps, shared.staging(warp)};
  unsigned tiles = 0;  // Of all teams.
  for (Index number = blockIdx.x / CLUSTER; number < p.scheduler.count; number += gridDim.x / CLUSTER, ++tiles) {
    const Tile tile = p.scheduler.tile(number);
    const int steps = tile.end_step - tile.first_step;
    if (tiles % TEAMS != team) {
      pipeline.position += steps;
      continue;
    }
    const Index top = first_row(p, tile) + row + warp % 4 * 16;
    const Chunk first{operands, p.extent, tile.matrix, top, first_column(p, tile)};
    WarpEpilogue<BLOCKS, TILE_N, 64, TmaStores> epilogue{first, shared.staging(warp), &stores};
    epilogue.prefetch();

    float accumulators[BLOCKS][TILE_N / 2];
    turns.take();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++pipeline.position) {
      const PanelA a = shared.a(pipeline.stage());
      const PanelB b = shared.b(pipeline.stage());
      pipeline.consumer_wait();
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < STEP_K; k += 16) {
#pragma unroll
        for (int i = 0; i < BLOCKS; ++i)
          wgmma<T>(accumulators[i], a.descriptor(row + 64 * i, k), b.descriptor(0, k), step || k);
      }
      wgmma_commit_group();
      if (step == steps - 1) turns.pass();
      wgmma_wait_group<1>();  // One step stays in flight, and the one before it is done with its stage.
      if (step) pipeline.previous().consumer_release();
    }
    wgmma_wait_group<0>();
    pipeline.previous().consumer_release();
#pragma unroll
    for (int i = 0; i < BLOCKS; ++i) fence_registers(accumulators[i]);
    epilogue.run(accumulators);
  }
  stores.finish();
}

KERNEL(THREADS, 1) gemm_wgmma(const T* a, const T* b, const Operands operands, const Params p,
                              const __grid_constant__ TensorMaps maps) {
  const Shared shared;
  const int warp = warp_index();
  if (warp == 0 && elect_one()) {
    maps.prefetch();
    shared.pipeline().init(4 * TEAM_WARPGROUPS);
    shared.turns().init(4 * TEAM_WARPGROUPS);
    fence_barrier_init();
  }
  CLUSTER > 1 ? cluster_sync() : __syncthreads();
  pdl_wait();  // Nothing above touches an operand, so it overlaps the kernel before.

  if (warp / 4 == CONSUMERS) {
    become_producer();
    if (warp % 4 == 0 && elect_one()) produce(p, shared, maps.all[0], maps.all[1]);
  } else {
    become_consumer();
    consume(p, shared, operands, maps, warp);
  }
}
