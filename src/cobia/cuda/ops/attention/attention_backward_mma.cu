// Attention's gradient on tensor cores, for 16-bit operands whose rows are dense and aligned.
//
// A warp owns 16 rows or keys, and keeps their gradients in registers. The other side streams through two
// buffers. The launch by rows comes first, and leaves each row's delta in `parts` for the launch by keys.
//
// DEPTH, WIDTH: the head sizes. OTHERS: the length of a buffer. CUTS: how many blocks share out the columns.
#include "attention_backward.cuh"
#include "attention_fragments.cuh"

constexpr int OWNED = THREADS / 32 * 16;

// A block's columns of a gradient. Tiles are padded with zeros to CUTS times as many.
constexpr int DEEP = (DEPTH + 16 * CUTS - 1) / (16 * CUTS) * 16, WIDE = (WIDTH + 16 * CUTS - 1) / (16 * CUTS) * 16;

// Starts to copy a tile. `row_at` gives a row's address, or null for zeros. `anywhere` is a valid address.
template <int COLUMNS, int COUNT, int PITCH, class Rows>
INLINE void start_rows(T (&tile)[COUNT][PITCH], Rows row_at, const T* anywhere) {
  constexpr int PIECES = PITCH / 8 - 1;
#pragma unroll
  for (int i = 0; i < COUNT * PIECES; i += THREADS) {
    const unsigned row = (i + threadIdx.x) / PIECES, column = (i + threadIdx.x) % PIECES * 8;
    if (i + THREADS > COUNT * PIECES && row >= COUNT) break;
    const T* source = row_at(int(row));
    const bool real = source && (8 * PIECES == COLUMNS || column < COLUMNS);
    cp_async_16(&tile[row][column], real ? source + column : anywhere, real);
  }
}

// Some of a side. Rows have 16 bytes to spare, which puts any eight neighbours in different banks.
template <int COUNT>
struct Tile {
  T deep[COUNT][DEEP * CUTS + 8], wide[COUNT][WIDE * CUTS + 8];

  INLINE void start(const Pass<OWNED>& pass, bool of_keys, Index first) {
    start_rows<DEPTH>(deep, [&](int i) { return pass.deep(of_keys, first + i); }, pass.q);
    start_rows<WIDTH>(wide, [&](int i) { return pass.wide(of_keys, first + i); }, pass.q);
  }
};

struct Shared {
  Tile<OWNED> own;
  Tile<OTHERS> others[2];
  Row rows[2][OTHERS];  // If the others are rows.
};

// The dots of a warp's 16 of `own` with all of `others`.
template <int COLUMNS, int PITCH>
INLINE void take_dots(float (&dots)[OTHERS / 8][4], const T (*own)[PITCH], const T (*others)[PITCH]) {
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 16;
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 16) {
    unsigned left[4];
    ldmatrix_x4<false>(left, &own[first + lane % 16][column + lane / 16 * 8]);
    add_dots(dots, left, others, column);
  }
}

// Writes the lane's columns of row `r` of its two. The sums start at column `first` of COLUMNS.
template <int COLUMNS, int N>
INLINE void emit(T* row, int first, const float (&sums)[N][4], int r, float factor) {
#pragma unroll
  for (int c = 0; c < N; ++c) {
    const float pair[2] = {sums[c][2 * r] * factor, sums[c][2 * r + 1] * factor};
    if (first + 8 * c < COLUMNS) store<2>(row + first + 8 * c + threadIdx.x % 4 * 2, pair);
  }
}

KERNEL(THREADS) attention_backward_mma(const Operands operands, const Gradients gradients, const Params p,
                                       const GradientStrides g, const float scale) {
  pdl_wait();
  Shared& shared = *static_cast<Shared*>(dynamic_shared());
  const Pass<OWNED> pass(operands, gradients, p, g);
  const Span others = pass.others();
  const int lane = threadIdx.x % 32, cut = CUTS > 1 ? int(pass.column_tile) : 0;
  const Index warp_own = pass.first_own + Index(threadIdx.x / 32 * 16), own = warp_own + lane / 4;
  float* const deltas = pass.parts + pass.matrix * p.rows;

  if (others.first < others.end) {
    shared.own.start(pass, BY_KEYS, pass.first_own);
    shared.others[0].start(pass, !BY_KEYS, others.first);
  }
  cp_async_commit_group();

  const bool describes = BY_KEYS && threadIdx.x < OTHERS;
  const auto describe_other = [&](Index first) {
    const Index row = first + Index(threadIdx.x);
    return pass.describe(row, deltas[pass.clamped(row)]);
  };
  if (describes) shared.rows[0][threadIdx.x] = describe_other(others.first);
  Row own_rows[2];
  if constexpr (!BY_KEYS) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      own_rows[r] = pass.describe(own + 8 * r, pass.delta_of<8>(own + 8 * r));
      if (cut == 0 && lane % 4 == 0 && pass.is_live(own + 8 * r)) deltas[own + 8 * r] = own_rows[r].delta;
    }
  }

  float deep_sums[DEEP / 8][4] = {}, wide_sums[WIDE / 8][4] = {};
  int stage = 0;
  for (Index first = others.first; first < others.end; first += OTHERS, stage ^= 1) {
    cp_async_wait_group<0>();
    __syncthreads();  // This tile is here, and no warp still reads the last.
    if (first + OTHERS < others.end) shared.others[stage ^ 1].start(pass, !BY_KEYS, first + OTHERS);
    cp_async_commit_group();
    Row next;  // It is stored after the products, which hide the wait for it.
    if (describes) next = describe_other(first + OTHERS);

    const Span mine = {warp_own, warp_own + 16}, theirs = {first, first + OTHERS};
    const Span rows = BY_KEYS ? theirs : mine, keys = BY_KEYS ? mine : theirs;
    const Span top = pass.seen_by(rows.first), bottom = pass.seen_by(rows.end - 1);
    if (FOR_MASK || (keys.first < bottom.end && keys.end > top.first)) {
      const Tile<OTHERS>& tile = shared.others[stage];
      float weights[OTHERS / 8][4] = {}, slopes[OTHERS / 8][4] = {};
      take_dots<DEPTH>(weights, shared.own.deep, tile.deep);
      take_dots<WIDTH>(slopes, shared.own.wide, tile.wide);

      // Calls `visit(weight, slope, row, own index, key)` for each of the lane's elements.
      const auto each = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < OTHERS / 2; ++i) {
          const int r = i % 4 / 2, other = i / 4 * 8 + lane % 4 * 2 + i % 2;
          const Row& row = BY_KEYS ? shared.rows[stage][other] : own_rows[r];
          visit(weights[i / 4][i % 4], slopes[i / 4][i % 4], row, own + 8 * r, BY_KEYS ? own + 8 * r : first + other);
        }
      };
      // Rounded as it was when the log-sum-exp was taken.
      each([&](float& score, float&, const Row&, Index, Index) { score = __fmul_rn(score, scale); });
      if (MASKED || rows.end > p.rows || keys.first < bottom.first || keys.end > top.end) {
        each([&](float& score, float&, const Row& row, Index, Index key) {
          score = pass.masked(score, key, row.seen, row.mask_row);
        });
      }
      each([&](float& score, float& slope, const Row& row, Index index, Index key) {
        pass.differentiate(score, slope, row);
        pass.emit_slope(index, key, slope);
      });

      add_weighted(deep_sums, slopes, tile.deep, cut * DEEP);
      if constexpr (BY_KEYS) add_weighted(wide_sums, weights, tile.wide, cut * WIDE);
    }
    if (describes) shared.rows[stage ^ 1][threadIdx.x] = next;
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (!pass.has(own + 8 * r)) break;
    emit<DEPTH>(pass.deep_result(own + 8 * r), cut * DEEP, deep_sums, r, scale);
    if constexpr (BY_KEYS) emit<WIDTH>(pass.wide_result(own + 8 * r), cut * WIDE, wide_sums, r, 1);
  }
}
