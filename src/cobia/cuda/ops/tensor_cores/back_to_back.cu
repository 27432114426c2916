// Two products back to back on Hopper: epilogue(middle(x w1) w2), with the hidden values never leaving registers.
// It has the shape of FlashAttention, with a program in place of softmax. A warpgroup takes 64 rows of x through 64
// hidden columns at a time: the first product's accumulators, rounded, are the second's left operand.
//
// The warpgroups share the weights, which stream through a pipeline. They take turns at the tensor cores, so that
// the program of one overlaps the products of another: FlashAttention-3's ping-pong schedule.
//
// T: the operands' dtype. DEPTH, WIDTH: the columns of x and of the result, rounded up.
// W1_ALONG_K, W2_ALONG_K: whether the summed dimension is the contiguous one.
#include "pipeline.cuh"

constexpr int HIDDEN = 64, DEPTH_PANELS = (DEPTH + 63) / 64, TILE_M = 64 * CONSUMERS;

using PanelX = Panel<64, true>;
using PanelW1 = Panel<HIDDEN, W1_ALONG_K>;
using PanelW2 = Panel<WIDTH, W2_ALONG_K>;
constexpr int X_BYTES = DEPTH_PANELS * PanelX::BYTES, STAGE_BYTES = DEPTH_PANELS * PanelW1::BYTES + PanelW2::BYTES;

struct Params {
  Extent extent;
  Index hidden;
};

// Generated. Its inputs are the same in all rows.
template <class Accessor>
INLINE void middle(const Accessor& accessor);

// A warp's 16 x 64 hidden values, from the accumulators of one product to the left operand of the next.
struct MiddleAccessor {
  static constexpr int WIDTH = HIDDEN / 2;
  const Operands& operands;
  const Chunk& chunk;
  const ColumnInputs<HIDDEN>& columns;
  const Pack<float, WIDTH>& result;
  unsigned (&fragments)[HIDDEN / 16][4];

  template <int I, class Input>
  INLINE Pack<Wide<Input>, WIDTH> load() const { return columns.unpack<I, Input>(); }

  template <int, class>
  INLINE void store(const Pack<float, WIDTH>& pack) const {
    Vector<T, WIDTH> rounded;
    rounded.set(pack.values);
    // Past the last column w2 is zero, but the program may have made an infinity there.
#pragma unroll
    for (int i = 0; i < WIDTH; i += 2)
      fragments[i / 8][i / 2 % 4] = !RAGGED || chunk.has_column(column_of(i)) ? rounded.pairs[i / 2] : 0;
  }
};

struct Shared {
  char* start = aligned_shared();

  INLINE PanelX x(int warpgroup, int panel) const { return {shared_address(start) + warpgroup * X_BYTES + panel * PanelX::BYTES}; }
  INLINE PanelW1 w1(int stage, int panel) const { return {x(CONSUMERS, 0).address + stage * STAGE_BYTES + panel * PanelW1::BYTES}; }
  INLINE PanelW2 w2(int stage) const { return {w1(stage, DEPTH_PANELS).address}; }
  INLINE char* staging(int warp) const { return start + CONSUMERS * X_BYTES + STAGES * STAGE_BYTES + warp * STAGING_BYTES; }
  INLINE Pipeline<1> rows(int warpgroup) const { return {shared_address(staging(4 * CONSUMERS)) + 16 * warpgroup}; }
  INLINE Pipeline<STAGES> weights() const { return {rows(CONSUMERS).barriers}; }
  INLINE Turns<CONSUMERS> turns(int warpgroup = 0) const { return {weights().barriers + 16 * STAGES, warpgroup}; }
};

INLINE void produce_weights(const Params& p, const Shared& shared, const TensorMap& w1, const TensorMap& w2) {
  auto weights = shared.weights();
  for (Index row = blockIdx.x * TILE_M; row < p.extent.rows; row += gridDim.x * TILE_M) {
#pragma unroll 1
    for (Index column = 0; column < p.hidden; column += HIDDEN, ++weights.position) {
      weights.producer_acquire(STAGE_BYTES);
#pragma unroll
      for (int i = 0; i < DEPTH_PANELS; ++i) shared.w1(weights.stage(), i).load(w1, weights.full(), column, 64 * i, 0);
      shared.w2(weights.stage()).load(w2, weights.full(), 0, column, 0);
    }
  }
}

INLINE void produce_rows(const Params& p, const Shared& shared, const TensorMap& x, int warpgroup) {
  auto rows = shared.rows(warpgroup);
#pragma unroll 1
  for (Index row = blockIdx.x * TILE_M; row < p.extent.rows; row += gridDim.x * TILE_M, ++rows.position) {
    rows.producer_acquire(X_BYTES);
#pragma unroll
    for (int i = 0; i < DEPTH_PANELS; ++i) shared.x(warpgroup, i).load(x, rows.full(), row + 64 * warpgroup, 64 * i, 0);
  }
}

INLINE void consume(const Params& p, const Shared& shared, const Operands& operands, const TensorMaps& maps, int warp) {
  const int warpgroup = warp / 4;
  auto rows = shared.rows(warpgroup);
  auto weights = shared.weights();
  auto turns = shared.turns(warpgroup);
  for (Index row = blockIdx.x * TILE_M; row < p.extent.rows; row += gridDim.x * TILE_M, ++rows.position) {
    WarpEpilogue<1, WIDTH, 0, TmaStores> epilogue{{operands, p.extent, 0, row + warp * 16, 0}, shared.staging(warp), {maps}};
    epilogue.prefetch();

    float accumulators[1][WIDTH / 2];
    rows.consumer_wait();
    turns.take();  // A turn is the second product of one step and the first of the next.
#pragma unroll 1
    for (Index column = 0; column < p.hidden; column += HIDDEN, ++weights.position) {
      Pack<float, HIDDEN / 2> hidden;
      weights.consumer_wait();
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < DEPTH; k += 16) {
        const auto w1 = shared.w1(weights.stage(), k / 64).descriptor(0, k % 64);
        wgmma<T>(hidden.values, shared.x(warpgroup, k / 64).descriptor(0, k % 64), w1, k);
      }
      wgmma_commit_group();
      turns.pass();

      const Extent extent{0, RAGGED ? p.hidden : column + HIDDEN};
      const Chunk chunk{operands, extent, 0, 0, column};
      ColumnInputs<HIDDEN> columns;
      middle(each_input(operands, [&]<int I, class Input>() { columns.read<I, Input>(chunk); }));
      wgmma_wait_group<0>();
      fence_registers(hidden.values);
      if (column) weights.previous().consumer_release();
      if (column + HIDDEN >= p.hidden) rows.consumer_release();

      unsigned fragments[HIDDEN / 16][4];
      middle(MiddleAccessor{operands, chunk, columns, hidden, fragments});
      fence_registers(fragments);
      turns.take();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < HIDDEN / 16; ++i)
        wgmma<T>(accumulators[0], fragments[i], shared.w2(weights.stage()).descriptor(0, 16 * i), column || i);
      wgmma_commit_group();
    }
    turns.pass();
    wgmma_wait_group<0>();
    weights.previous().consumer_release();
    fence_registers(accumulators[0]);
    epilogue.run(accumulators);
  }
  TmaStores::finish();
}

KERNEL(THREADS, 1) back_to_back(const T* x, const T* w1, const T* w2, const Operands operands, const Params p,
                                const __grid_constant__ TensorMaps maps) {
  const Shared shared;
  if (threadIdx.x == 0) {
    maps.prefetch();
    shared.weights().init(4 * CONSUMERS);
    shared.turns().init(4);
    for (int i = 0; i < CONSUMERS; ++i) shared.rows(i).init(4);
    fence_barrier_init();
  }
  __syncthreads();
  pdl_wait();  // Nothing above touches an operand, so it overlaps the kernel before.

  if (const int warp = warp_index(); warp / 4 == CONSUMERS) {
    become_producer();
    // Each pipeline has a warp of its own, so that none waits for another's turn.
    if (warp % 4 == 3 && elect_one()) produce_weights(p, shared, maps.all[1], maps.all[2]);
    if (warp % 4 < CONSUMERS && elect_one()) produce_rows(p, shared, maps.all[0], warp % 4);
  } else {
    become_consumer();
    consume(p, shared, operands, maps, warp);
  }
}
