// Two products back to back on Hopper: epilogue(middle(x w1) w2), with the hidden values never leaving registers.
// It has the shape of FlashAttention, with a program in place of softmax. A warpgroup takes 64 rows of x through 64
// hidden columns a step: the first product's accumulators, rounded, are the second's left operand.
//
// While the program runs on one step's columns, the next step's first product and the last step's second are in
// flight: FlashAttention-3's intra-warpgroup pipelining. The warpgroups share the weights, which stream in.
//
// T: the operands' dtype. DEPTH, WIDTH: the columns of x and of the result, rounded up.
// W1_ALONG_K, W2_ALONG_K: whether the summed dimension is the contiguous one.
// RAGGED: the steps go past the last hidden column.
#include "pipeline.cuh"

constexpr int HIDDEN = 64, DEPTH_PANELS = (DEPTH + 63) / 64, TILE_M = 64 * CONSUMERS;

using PanelX = Panel<64, true>;
using PanelW1 = Panel<HIDDEN, W1_ALONG_K>;
using PanelW2 = Panel<WIDTH, W2_ALONG_K>;
constexpr int X_BYTES = DEPTH_PANELS * PanelX::BYTES, W1_BYTES = DEPTH_PANELS * PanelW1::BYTES;

struct Params {
  Extent extent;
  Index hidden, steps;  // The latter is even.
};

// Generated. Its inputs are the same in all rows.
template <class Accessor>
INLINE void middle(const Accessor& accessor);

using Hidden = Pack<float, HIDDEN / 2>;
using Fragments = unsigned[HIDDEN / 16][4];

// A warp's 16 x 64 hidden values, from the accumulators of one product to the left operand of the next.
struct MiddleAccessor {
  static constexpr int WIDTH = HIDDEN / 2;
  const Operands& operands;
  const Chunk& chunk;
  const ColumnInputs<HIDDEN>& columns;
  const Hidden& result;
  Fragments& fragments;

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
  static constexpr int W1_AT = CONSUMERS * X_BYTES, W2_AT = W1_AT + STAGES * W1_BYTES;
  static constexpr int STAGING_AT = W2_AT + STAGES * PanelW2::BYTES;
  static constexpr int BARRIERS_AT = STAGING_AT + 4 * CONSUMERS * STAGING_BYTES;
  unsigned start = shared_address(aligned_shared());

  INLINE PanelX x(int warpgroup, int panel) const { return {start + warpgroup * X_BYTES + panel * PanelX::BYTES}; }
  INLINE PanelW1 w1(int stage, int panel) const { return {start + W1_AT + stage * W1_BYTES + panel * PanelW1::BYTES}; }
  INLINE PanelW2 w2(int stage) const { return {start + W2_AT + stage * PanelW2::BYTES}; }
  INLINE char* staging(int warp) const { return aligned_shared() + STAGING_AT + warp * STAGING_BYTES; }
  INLINE Pipeline<1> rows(int warpgroup) const { return {start + BARRIERS_AT + 16 * warpgroup}; }
  INLINE Pipeline<STAGES> weights(int product) const { return {rows(CONSUMERS).barriers + 16 * STAGES * product}; }
};

// Calls load(stage, full, row, step) once for each of so many steps of the block's tiles.
template <class Stages, class Load>
INLINE void feed(const Params& p, Stages pipeline, int bytes, Index steps, Load load) {
#pragma unroll 1
  for (Index row = blockIdx.x * TILE_M; row < p.extent.rows; row += gridDim.x * TILE_M) {
#pragma unroll 1
    for (Index step = 0; step < steps; ++step, ++pipeline.position) {
      pipeline.producer_acquire(bytes);
      load(pipeline.stage(), pipeline.full(), row, step);
    }
  }
}

// Each pipeline has a warp of its own, so that none waits behind another.
INLINE void produce(const Params& p, const Shared& shared, const TensorMaps& maps, int warp) {
  static_assert(CONSUMERS == 2);
  const TensorMap &x = maps.all[0], &w1 = maps.all[1], &w2 = maps.all[2];
  if (warp < CONSUMERS) {
    feed(p, shared.rows(warp), X_BYTES, 1, [&](int, Mbarrier full, Index row, Index) {
      for (int i = 0; i < DEPTH_PANELS; ++i) shared.x(warp, i).load(x, full, row + 64 * warp, 64 * i, 0);
    });
  } else if (warp == CONSUMERS) {
    feed(p, shared.weights(0), W1_BYTES, p.steps, [&](int stage, Mbarrier full, Index, Index step) {
      for (int i = 0; i < DEPTH_PANELS; ++i) shared.w1(stage, i).load(w1, full, step * HIDDEN, 64 * i, 0);
    });
  } else {
    feed(p, shared.weights(1), PanelW2::BYTES, p.steps, [&](int stage, Mbarrier full, Index, Index step) {
      shared.w2(stage).load(w2, full, 0, step * HIDDEN, 0);
    });
  }
}

struct Consumer {
  const Params& p;
  const Operands& operands;
  Shared shared;
  int warpgroup;
  Pipeline<1> rows = shared.rows(warpgroup);
  Pipeline<STAGES> w1 = shared.weights(0), w2 = shared.weights(1);
  ColumnInputs<HIDDEN> columns;  // Of the next step to run the program.

  INLINE void first_product(Hidden& hidden) {
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) {
      const auto weights = shared.w1(w1.stage(), k / 64).descriptor(0, k % 64);
      wgmma<T>(hidden.values, shared.x(warpgroup, k / 64).descriptor(0, k % 64), weights, k);
    }
  }

  INLINE void second_product(float (&accumulators)[WIDTH / 2], const Fragments& fragments, bool accumulate) {
#pragma unroll
    for (int i = 0; i < HIDDEN / 16; ++i)
      wgmma<T>(accumulators, fragments[i], shared.w2(w2.stage()).descriptor(0, 16 * i), accumulate || i);
  }

  // Step `number` turns `hidden` into `fragments`. Meanwhile `next` is computed, and `last` is multiplied by w2.
  template <bool HAS_LAST, bool HAS_PROGRAM, bool HAS_NEXT>
  INLINE void step(Index number, float (&accumulators)[WIDTH / 2], Fragments& last, Hidden& hidden,
                   Fragments& fragments, Hidden& next) {
    if (HAS_NEXT) w1.consumer_wait();
    if (HAS_LAST) w2.consumer_wait();
    wgmma_fence();
    if (HAS_NEXT) first_product(next);
    if (HAS_LAST) second_product(accumulators, last, number > 1);
    wgmma_commit_group();

    const Extent extent{0, RAGGED ? p.hidden : (number + 2) * HIDDEN};  // The latter compiles the bounds away.
    const Chunk chunk{operands, extent, 0, 0, number * HIDDEN}, after{operands, extent, 0, 0, (number + 1) * HIDDEN};
    const auto inputs = columns;
    if (HAS_NEXT) middle(each_input(operands, [&]<int I, class Input>() { columns.read<I, Input>(after); }));
    if (HAS_PROGRAM) {
      fence_registers(hidden.values);
      middle(MiddleAccessor{operands, chunk, inputs, hidden, fragments});
      fence_registers(fragments);
    }

    wgmma_wait_group<0>();
    if (HAS_NEXT) {
      fence_registers(next.values);
      w1.consumer_release();
      ++w1.position;
    }
    if (HAS_LAST) {
      fence_registers(last);
      w2.consumer_release();
      ++w2.position;
    }
  }

  // Even and odd steps swap their registers' roles, so the loop has two.
  INLINE void multiply(float (&accumulators)[WIDTH / 2]) {
    Hidden even, odd;
    Fragments even_fragments, odd_fragments;
    rows.consumer_wait();
    step<false, false, true>(-1, accumulators, even_fragments, odd, odd_fragments, even);
    step<false, true, true>(0, accumulators, odd_fragments, even, even_fragments, odd);
#pragma unroll 1
    for (Index number = 1; number < p.steps - 1; number += 2) {
      step<true, true, true>(number, accumulators, even_fragments, odd, odd_fragments, even);
      step<true, true, true>(number + 1, accumulators, odd_fragments, even, even_fragments, odd);
    }
    rows.consumer_release();
    ++rows.position;
    step<true, true, false>(p.steps - 1, accumulators, even_fragments, odd, odd_fragments, even);
    step<true, false, false>(p.steps, accumulators, odd_fragments, even, even_fragments, odd);
    fence_registers(accumulators);
  }
};

INLINE void consume(const Params& p, const Shared& shared, const Operands& operands, const TensorMaps& maps, int warp) {
  Consumer consumer{p, operands, shared, warp / 4};
  TmaStores stores{maps, shared.staging(warp)};
  for (Index row = blockIdx.x * TILE_M; row < p.extent.rows; row += gridDim.x * TILE_M) {
    const Chunk first{operands, p.extent, 0, row + warp * 16, 0};
    WarpEpilogue<1, WIDTH, 0, TmaStores> epilogue{first, shared.staging(warp), &stores};
    epilogue.prefetch();
    float accumulators[1][WIDTH / 2];
    consumer.multiply(accumulators[0]);
    epilogue.run(accumulators);
  }
  stores.finish();
}

KERNEL(THREADS, 1) back_to_back(const T* x, const T* w1, const T* w2, const Operands operands, const Params p,
                                const __grid_constant__ TensorMaps maps) {
  const Shared shared;
  const int warp = warp_index();
  if (warp == 0 && elect_one()) {
    maps.prefetch();
    for (int i = 0; i < 2; ++i) shared.rows(i).init(4), shared.weights(i).init(4 * CONSUMERS);
    fence_barrier_init();
  }
  __syncthreads();
  pdl_wait();  // Nothing above touches an operand, so it overlaps the kernel before.

  if (warp / 4 == CONSUMERS) {
    become_producer();
    if (elect_one()) produce(p, shared, maps, warp % 4);
  } else {
    become_consumer();
    consume(p, shared, operands, maps, warp);
  }
}
