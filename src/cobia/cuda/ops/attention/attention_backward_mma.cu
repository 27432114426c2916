// FlashAttention-2's backward pass on tensor cores, for operands whose rows are dense and aligned.
//
// A warp owns 16 rows or keys, and keeps their gradients in registers. The inner side is double-buffered with cp.async.
// A launch has blocks that own rows (OWNS_ROWS), keys (OWNS_KEYS) or both. In two launches, that by rows comes first,
// and leaves each row's delta in `partials`. In one, a matrix's blocks run together and so share its operands in L2,
// but each works out the deltas for itself.
//
// QK_DIM, V_DIM: the head sizes. INNER_TILE: the length of a buffer. BLOCKS: how many a multiprocessor should hold.
// APART: whether dK and dV have blocks of their own, since the registers of one cannot hold both.
#include "attention_backward.cuh"
#include "attention_dropout.cuh"
#include "attention_gemm.cuh"
#include "attention_mask.cuh"
#include "attention_softmax.cuh"

constexpr int OUTER_TILE = THREADS / 32 * 16, SHORT_TILE = short_tile(INNER_TILE), RUN = 16 / sizeof(T);

// How a matrix's work is cut into blocks: first those that own keys, and then the others.
// Where the keys are too few to fill the GPU, blocks split the rows, and attention_backward_sum.cu adds up their sums.
struct Schedule {
  Index key_blocks, row_blocks, sums_at;
  Divisor splits;
};

template <bool OF_KEYS, int COUNT, class Block>
INLINE typename Side<COUNT>::Held start_side(Side<COUNT>& side, const Block& block, Index first) {
  if (OF_KEYS) return side.start_keys(block, first, block.length);
  return {side.qk.start_rows(block, block.q, block.p.q, first),
          side.vo.start_rows(block, block.dout, block.g.dout, first)};
}

// What a row's P and dS subtract.
struct RowShifts {
  Shift score;
  float delta;

  INLINE static RowShifts of(RowStats stats) { return {Shift::of(stats.lse_high, 1, stats.lse_low), stats.delta}; }
};

// Those of an inner tile of rows, laid out so that a lane reads two rows at once.
struct InnerShifts {
  alignas(8) float base[INNER_TILE], rest[INNER_TILE], delta[INNER_TILE];

  INLINE void set(int row, RowShifts own) {
    base[row] = own.score.base, rest[row] = own.score.rest, delta[row] = own.delta;
  }
  INLINE RowShifts get(int fragment, int i) const {
    const int pair = 8 * fragment + lane_column();
    return {{load<2>(base + pair)[i % 2], load<2>(rest + pair)[i % 2]}, load<2>(delta + pair)[i % 2]};
  }
};

template <bool BY_KEYS>
struct Shared {
  Side<OUTER_TILE> outer;
  Side<INNER_TILE> inner[2];
  InnerShifts shifts[2];
  MaskTile<BY_KEYS ? INNER_TILE : OUTER_TILE, BY_KEYS ? OUTER_TILE : INNER_TILE> masks[2];
};

// A warp that makes dQ or dK if FOR_QK, and dV if FOR_V.
template <bool BY_KEYS, bool FOR_QK, bool FOR_V>
struct Warp {
  const BackwardBlock<OUTER_TILE, BY_KEYS>& block;
  const Dropout dropout;
  const float scale;
  const int first_own = warp_index() * 16, team_own = first_own / TEAM_ROWS * TEAM_ROWS;
  const Index outer = block.first_outer + first_own + lane() / 4;
  const Span top = block.partners(block.first_outer + team_own);
  const Span bottom = block.partners(block.first_outer + team_own + TEAM_ROWS - 1);
  RowShifts own_shifts[2] = {};
  float dqk[fragments_for(QK_DIM)][4] = {}, dv[fragments_for(V_DIM)][4] = {};

  // Takes COUNT of the inner side, from the tile that starts at `first`.
  template <int COUNT>
  INLINE void accumulate(const Shared<BY_KEYS>& shared, int stage, Index first, MaskEffect mask, bool has_bases) {
    constexpr int DOTS = COUNT / 8;
    const Span inner = {first, first + COUNT};
    const bool adds = mask.shows_any && block.has(block.first_outer + team_own) && inner.meets({top.first, bottom.end});
    if (!adds && (BY_KEYS || !FOR_MASK)) return;

    const Side<INNER_TILE>& tile = shared.inner[stage];
    const auto shifts = [&](int j, int i) { return BY_KEYS ? shared.shifts[stage].get(j, i) : own_shifts[i / 2]; };
    float probs[DOTS][4], ds[DOTS][4];
    gemm_nt(probs, shared.outer.qk, team_own, tile.qk);
    if constexpr (FOR_QK) gemm_nt(ds, shared.outer.vo, team_own, tile.vo);
    const Index own = block.first_outer + first_own;
    const FragmentMask<COUNT, BY_KEYS> kept(dropout, BY_KEYS ? first : own, BY_KEYS ? own : first);

    Gemm::wait<FOR_QK>(probs);
    if (block.has(own)) {  // Else the warp is there only to make up its team.
      const bool scales_late = !has_bases && !(ADDITIVE && mask.changes_any) && scale > 0;
      if (!scales_late) scale_scores(probs, scale);
      if (mask.changes_any) {
        shared.masks[stage].template apply<BY_KEYS>(probs, BY_KEYS ? 0 : first_own, BY_KEYS ? first_own : 0);
      }
      if (has_bases) each_element<DOTS>([&](int j, int i, int, int) { probs[j][i] -= shifts(j, i).score.base; });
      if (!Span{bottom.first, top.end}.covers(inner)) {
        hide_outside(probs, {block.partners(outer), block.partners(outer + 8)}, first);
      }
      each_element<DOTS>([&](int j, int i, int, int) {
        probs[j][i] = shifts(j, i).score.exponential(probs[j][i], scales_late ? scale : 1);
      });
    }
    if constexpr (FOR_QK) {
      Gemm::wait<0>(ds);
      kept.apply(ds, dropout.scale);
      each_element<DOTS>([&](int j, int i, int r, int column) {
        ds[j][i] = probs[j][i] * (ds[j][i] - shifts(j, i).delta);
        block.store_dmask(outer + 8 * r, first + lane_column() + column, ds[j][i]);
      });
    }
    kept.apply(probs);
    Weights<DOTS> for_qk(FOR_QK ? ds : probs), for_v(probs);
    if constexpr (FOR_QK) gemm_nn(dqk, for_qk, tile.qk);
    if constexpr (FOR_V) gemm_nn(dv, for_v, tile.vo);
    if constexpr (FOR_QK && PLANES == 1) Gemm::wait<0>(dqk, for_qk);
    if constexpr (FOR_V && PLANES == 1) Gemm::wait<0>(dv, for_v);
  }

  INLINE void store_gradients(const Schedule& s, Index split) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool exists = block.has(outer + 8 * r);
      const Index i = exists ? outer + 8 * r : 0;
      if (BY_KEYS && s.splits.value > 1) {
        const Index row = (block.matrix * block.p.keys + i) * s.splits.value + split;
        float* sums = block.partials + s.sums_at + row * (QK_DIM + V_DIM);
        if constexpr (FOR_QK) store_row<QK_DIM>(sums, exists, dqk, r, scale);
        if constexpr (FOR_V) store_row<V_DIM>(sums + QK_DIM, exists, dv, r, dropout.scale);
      } else {
        if constexpr (FOR_QK) store_row<QK_DIM>(block.dqk_row(i), exists, dqk, r, scale);
        if constexpr (FOR_V) store_row<V_DIM>(block.dv_row(i), exists, dv, r, dropout.scale);
      }
    }
  }
};

template <bool BY_KEYS, bool FOR_QK, bool FOR_V>
INLINE void run_block(const BackwardBlock<OUTER_TILE, BY_KEYS>& block, const Schedule& s, Index split, float scale,
                      const DropoutParams& drop) {
  auto& shared = *static_cast<Shared<BY_KEYS>*>(Gemm::shared());
  const Span inner = BY_KEYS ? block.inner().template part<INNER_TILE>(split, s.splits.value) : block.inner();
  float* const deltas = block.partials + block.matrix * block.p.rows;

  bool has_base = false;  // Whether a row does whose shifts this thread has worked out for the coming tile.

  // Fills a stage, and does other work while the loads are in flight.
  const auto prefetch_tile = [&](int stage, Index first, auto meanwhile) {
    constexpr int LANES = THREADS / INNER_TILE >= 4 ? 4 : THREADS / INNER_TILE >= 2 ? 2 : 1;  // For a row's stats.
    const int row = threadIdx.x / LANES;
    const bool exists = first < inner.end, loads_stats = BY_KEYS && exists;
    Side<INNER_TILE>::Held held;
    decltype(shared.masks[0].start(block, 0, 0)) held_mask;
    RowStats stats;
    if (exists) {
      held = start_side<!BY_KEYS>(shared.inner[stage], block, first);
      const Index own = block.first_outer;
      held_mask = shared.masks[stage].start(block, BY_KEYS ? first : own, BY_KEYS ? own : first);
    }
    cp_async_commit_group();
    if (loads_stats) stats = block.row_stats(first + row, OWNS_ROWS ? 0 : deltas[block.clamped(first + row)]);
    meanwhile();
    if (loads_stats && OWNS_ROWS && FOR_QK) stats.delta = block.template delta_of<RUN, LANES>(first + row, V_DIM);
    if (loads_stats && threadIdx.x % LANES == 0 && row < INNER_TILE) {
      const RowShifts shifts = RowShifts::of(stats);
      shared.shifts[stage].set(row, shifts);
      has_base = shifts.score.base != 0;
    }
    if (exists) shared.inner[stage].finish(held), shared.masks[stage].finish(held_mask);
  };

  Warp<BY_KEYS, FOR_QK, FOR_V> warp{block, {block, drop}, scale};
  Side<OUTER_TILE>::Held outer;
  if (inner.first < inner.end) outer = start_side<BY_KEYS>(shared.outer, block, block.first_outer);
  prefetch_tile(0, inner.first, [&] {
    if (inner.first < inner.end) shared.outer.finish(outer);
#pragma unroll
    for (int r = 0; r < (BY_KEYS ? 0 : 2); ++r) {
      const Index row = warp.outer + 8 * r;
      warp.own_shifts[r] = RowShifts::of(block.row_stats(row, block.template delta_of<RUN, 4>(row, V_DIM)));
      has_base |= warp.own_shifts[r].score.base != 0;
    }
#pragma unroll
    for (int r = 0; r < (OWNS_KEYS ? 0 : 2); ++r) {
      if (lane() % 4 == 0 && block.is_live(warp.outer + 8 * r)) deltas[warp.outer + 8 * r] = warp.own_shifts[r].delta;
    }
  });

  int stage = 0;
#pragma unroll 1
  for (Index first = inner.first; first < inner.end; first += INNER_TILE, stage ^= 1) {
    cp_async_wait_group<0>();
    Gemm::publish();
    // After this barrier the tile has arrived, and no warp still reads the last.
    const bool has_bases = __syncthreads_or(has_base) || !is_16_bit<T>;
    const MaskEffect mask = shared.masks[stage].effect();
    if (BY_KEYS && MASK_BY_KEY && !mask.shows_any) break;  // The block's keys are all padding.
    prefetch_tile(stage ^ 1, first + INNER_TILE, [&] {
      if (SHORT_TILE < INNER_TILE && inner.end - first <= SHORT_TILE)
        warp.template accumulate<SHORT_TILE>(shared, stage, first, mask, has_bases);
      else
        warp.template accumulate<INNER_TILE>(shared, stage, first, mask, has_bases);
    });
  }
  warp.store_gradients(s, split);
}

KERNEL(THREADS, BLOCKS)
attention_backward_mma(const Operands operands, const Gradients gradients, const Params p, const GradientStrides g,
                       const Schedule s, const float scale, const DropoutParams drop) {
  pdl_wait();
  const Matrix matrix(operands, p);
  Index tile = matrix.row_tile;
  if (OWNS_KEYS && (!OWNS_ROWS || tile < s.key_blocks)) {
    const Index split = s.splits.divmod(tile);
    const BackwardBlock<OUTER_TILE, true> block(matrix, gradients, g, tile >> APART, 0);
    if (!APART) run_block<true, true, true>(block, s, split, scale, drop);
    else if (tile % 2) run_block<true, false, true>(block, s, split, scale, drop);
    else run_block<true, true, false>(block, s, split, scale, drop);
  } else {
    run_block<false, true, false>({matrix, gradients, g, tile - s.key_blocks, s.row_blocks}, s, 0, scale, drop);
  }
}
