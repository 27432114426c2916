// FlashAttention-2's forward pass on tensor cores, for operands whose rows are dense and aligned.
//
// A warp keeps 16 rows of O in registers. Tiles of K and V stream through a cp.async pipeline of STAGES buffers. With
// many rows, each warp has its own and reads the whole tile. With few, as in decoding, KEY_WARPS warps have the same
// rows and split each tile. A multiprocessor holds BLOCKS blocks, so that the softmax of one overlaps another's GEMMs.
//
// QK_DIM: the keys' head size. V_DIM: the block's columns of the values. WARP_KEYS: a warp's keys in a tile.
#include "attention.cuh"
#include "attention_dropout.cuh"
#include "attention_gemm.cuh"
#include "attention_mask.cuh"
#include "attention_softmax.cuh"

constexpr int ROWS = THREADS / 32 / KEY_WARPS * 16, KEYS = KEY_WARPS * WARP_KEYS;
constexpr int SUMS = fragments_for(V_DIM), SHORT_TILE = KEY_WARPS == 1 ? short_tile(KEYS) : WARP_KEYS;

struct Shared {
  Tile<ROWS, QK_DIM> queries;
  Side<KEYS> keys[STAGES];
  MaskTile<ROWS, KEYS> masks[STAGES];
};

// A warp's partial output, when warps split the keys.
struct WarpPartial {
  float sums[16][SUMS * 8 + 8];
  SoftmaxState states[16];
};

// The blocks that merge their partials: a power of two of them along the grid's y if CLUSTERED, and else just this one.
struct Cluster {
  const int size = CLUSTERED ? gridDim.y : 1, bits = CLUSTERED ? __popc(size - 1) : 0;
  const int rank = CLUSTERED ? blockIdx.y : 0;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  INLINE void publish() const { CLUSTERED ? cluster_sync_memory() : __syncthreads(); }
  INLINE const WarpPartial* in(int block, const WarpPartial* own) const {
    return CLUSTERED ? in_block(own, block) : own;
  }
  // A block's shared memory must outlive the others' reads.
  INLINE void leave() const {
    if (CLUSTERED) cluster_sync();
  }
#else
  static_assert(!CLUSTERED);
  INLINE void publish() const { __syncthreads(); }
  INLINE const WarpPartial* in(int, const WarpPartial* own) const { return own; }
  INLINE void leave() const {}
#endif
};

struct Warp {
  const Block<ROWS, V_DIM, KEYS>& block;
  const Dropout dropout;
  const float scale;
  // A positive scale keeps the scores' order, so unless a mask is added to them it can wait for the exponent.
  const bool scales_late = !ADDITIVE && scale > 0;
  const float late_scale = scales_late ? scale : 1;
  const int warp = warp_index(), first_row = warp / KEY_WARPS * 16, first_key = warp % KEY_WARPS * WARP_KEYS;
  const int team_row = first_row / TEAM_ROWS * TEAM_ROWS, row = first_row + lane() / 4;
  const Span top = block.visible_keys(team_row), bottom = block.visible_keys(team_row + TEAM_ROWS - 1);
  // Until `finish`, a lane's row sums cover only its own columns.
  SoftmaxState states[2] = {SoftmaxState::empty(), SoftmaxState::empty()};
  float sums[SUMS][4] = {};

  // Attends to its COUNT keys of the tile that starts at `first`.
  template <int COUNT>
  INLINE void attend(const Shared& shared, int stage, Index first, MaskEffect mask) {
    const Span keys = {first + first_key, first + first_key + COUNT};
    if (!mask.shows_any || !block.is_live(team_row) || !keys.meets({top.first, bottom.end})) return;

    float scores[COUNT / 8][4];
    gemm_nt(scores, shared.queries, team_row, shared.keys[stage].qk, first_key);
    const FragmentMask<COUNT, false> kept(dropout, first_row, keys.first);
    Gemm::wait<0>(scores);
    if (block.is_live(first_row)) {  // Else the warp is there only to make up its team.
      if (!scales_late) scale_scores(scores, scale);
      if (mask.changes_any) shared.masks[stage].apply<false>(scores, first_row, first_key);
      if (!Span{bottom.first, top.end}.covers(keys)) {
        hide_outside(scores, {block.visible_keys(row), block.visible_keys(row + 8)}, keys.first);
      }
      online_softmax(scores);
      kept.apply(scores);
    }
    Weights probs(scores);
    gemm_nn(sums, probs, shared.keys[stage].vo, first_key);
    Gemm::wait<0>(sums, probs);
  }

  // Turns scores into unnormalised probabilities, and rescales the accumulators to the new row max.
  template <int SCORES>
  INLINE void online_softmax(float (&scores)[SCORES][4]) {
    float tile_max[2] = {-infinity<float>(), -infinity<float>()}, factors[2];
    Shift shifts[2];
    each_element<SCORES>([&](int j, int i, int r, int) { tile_max[r] = max(tile_max[r], scores[j][i]); });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      tile_max[r] = max(tile_max[r], __shfl_xor_sync(~0u, tile_max[r], 1));
      factors[r] = states[r].update_max(max(tile_max[r], __shfl_xor_sync(~0u, tile_max[r], 2)), late_scale);
      shifts[r] = Shift::of(safe_max(states[r].row_max), late_scale);
    }
    each_element<SUMS>([&](int j, int i, int r, int) { sums[j][i] *= factors[r]; });
    if (!is_16_bit<T> || __any_sync(~0u, shifts[0].base != 0 || shifts[1].base != 0)) {
      each_element<SCORES>([&](int j, int i, int r, int) { scores[j][i] -= shifts[r].base; });
    }
    each_element<SCORES>([&](int j, int i, int r, int) {
      scores[j][i] = shifts[r].exponential(scores[j][i], late_scale);
      states[r].row_sum += scores[j][i];
    });
  }

  // The state of one of the lane's rows, over all its columns.
  INLINE SoftmaxState finish(int r) const {
    const float sum = states[r].row_sum + __shfl_xor_sync(~0u, states[r].row_sum, 1);
    return {__fmul_rn(states[r].row_max, late_scale), sum + __shfl_xor_sync(~0u, sum, 2)};
  }

  INLINE void store_output() const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const SoftmaxState state = finish(r);
      const int own = row + 8 * r;
      const bool is_live = block.is_live(own);
      if (is_live && lane() % 4 == 0 && block.first_column == 0) block.store_state(own, state);
      if (!block.leaves_partials()) {
        const float factor = state.row_sum == 0 ? 0 : dropout.scale / state.row_sum;
        store_row<V_DIM>(block.out + block.offset(own, block.p.out) + block.first_column, is_live, sums, r, factor);
      } else {
        store_row<V_DIM>(block.partial(own) + SUMS_AT + block.first_column, is_live, sums, r, dropout.scale);
      }
    }
  }

  // Warps that have the same rows add up their partials through shared memory. In a cluster, the blocks share out the
  // results, and neighbouring lanes read one block each.
  INLINE void merge_and_store_output(WarpPartial* partials) const {
    __syncthreads();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const SoftmaxState state = finish(r);
      store_row<V_DIM>(partials[warp].sums[row % 16 + 8 * r], block.is_live(row + 8 * r), sums, r, dropout.scale);
      if (lane() % 4 == 0) partials[warp].states[row % 16 + 8 * r] = state;
    }
    const Cluster cluster;
    cluster.publish();

    const int peer = threadIdx.x & (cluster.size - 1), step = cluster.size * THREADS;
    const int quads = min(block.p.rows - block.first_row, Index(ROWS)) * V_DIM / 4;
    const WarpPartial* const others = cluster.in(peer, partials);
#pragma unroll 1
    for (int first = cluster.rank * THREADS + 32 * warp; first >> cluster.bits < quads; first += step) {
      const int own = (first + lane()) >> cluster.bits, quad = min(own, quads - 1);
      const int row = quad / (V_DIM / 4), column = quad % (V_DIM / 4) * 4;
      Partial<4> partial;
#pragma unroll
      for (int w = 0; w < KEY_WARPS; ++w) {
        const WarpPartial& other = others[row / 16 * KEY_WARPS + w];
        partial.add(other.states[row % 16], load<4>(&other.sums[row % 16][column]));
      }
      partial.all_reduce(cluster.size);
      if (peer == 0 && own < quads) block.store_output<4>(row, column, partial);
    }
    cluster.leave();
  }
};

KERNEL(THREADS, BLOCKS)
attention_mma(const Operands operands, const Params p, const float scale, const DropoutParams drop) {
  pdl_wait();
  Shared& shared = *static_cast<Shared*>(Gemm::shared());
  const Block<ROWS, V_DIM, KEYS> block(operands, p);
  const Span keys = block.keys();

  // Fills a stage, and does other work while the loads are in flight.
  const auto prefetch_tile = [&](int stage, Index first, auto meanwhile) {
    const bool exists = first < keys.end;
    Side<KEYS>::Held held;
    MaskTile<ROWS, KEYS>::Held held_mask;
    if (exists) {
      held = shared.keys[stage].start_keys(block, first, keys.end);
      held_mask = shared.masks[stage].start(block, 0, first);
    }
    cp_async_commit_group();
    meanwhile();
    if (exists) shared.keys[stage].finish(held), shared.masks[stage].finish(held_mask);
  };
  if (keys.first < keys.end) {
    const auto queries = shared.queries.start_rows(block, block.q, p.q, 0);
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; ++stage) prefetch_tile(stage, keys.first + stage * KEYS, [] {});
    shared.queries.finish(queries);
  }

  Warp warp{block, {block, drop}, scale};
  int stage = 0, write_stage = STAGES - 1;
#pragma unroll 1
  for (Index first = keys.first; first < keys.end; first += KEYS) {
    cp_async_wait_group<STAGES - 2>();
    Gemm::publish();
    __syncthreads();  // This tile has arrived, and no warp still reads the last.
    prefetch_tile(write_stage, first + (STAGES - 1) * KEYS, [&] {
      const MaskEffect mask = shared.masks[stage].effect();
      if (SHORT_TILE < WARP_KEYS && keys.end - first <= SHORT_TILE) warp.attend<SHORT_TILE>(shared, stage, first, mask);
      else warp.attend<WARP_KEYS>(shared, stage, first, mask);
    });
    write_stage = stage;
    stage = stage + 1 < STAGES ? stage + 1 : 0;
  }

  if constexpr (KEY_WARPS == 1) warp.store_output();
  else warp.merge_and_store_output(static_cast<WarpPartial*>(Gemm::shared()));
}
