// What the attention kernels share: a block's queries and keys, the masks, and where results go.
//
// The query heads that share a key head (grouped-query attention) are packed into one matrix, whose rows are
// (query, head) with the heads innermost. A block takes some of its rows and some columns of the values. Along the
// grid's y, blocks split the keys (split-KV, as in Flash-Decoding) and leave partials for attention_combine.cu, unless
// they are CLUSTERED and merge them through distributed shared memory.
//
// T, Mask, Length: dtypes. MASKED, HAS_LENGTHS: whether there are a mask and key lengths. RANK: of the batch.
// GROUPED: whether a matrix may have several heads.
// STATISTICS: how many numbers hold a row's log-sum-exp, if a gradient wants it.
// DROPOUT: whether probabilities are dropped. `state` is then the generator's.
#pragma once
#include "online_softmax.cuh"
#include "philox.cuh"

struct Strides {
  Index batch[RANK], head, row, column;
};

// The order of the blocks. Within a band of matrices, whose operands fit in L2, each has its first tile before any has
// its second. Under a causal mask the longest blocks then start first, and the short ones fill the gaps at the end.
struct Bands {
  Divisor blocks, width, last_width;
  Index full;

  // Returns which of its matrix's tiles a block has, and leaves the matrix in `block`.
  INLINE Index tile_of(Index& block) const {
    Index band = block, tile = blocks.divmod(band);
    block = band * width.value + (band < full ? width.divmod(tile) : last_width.divmod(tile));
    return tile;
  }
};

struct alignas(8) Params {
  Index queries, keys, rows, qk_dim, v_dim;
  Index causal, bottom_right, window;
  Index partial_size, mask_is_aligned;
  Index row_tiles;
  Divisor group, column_tiles, batch[RANK];
  Bands bands;
  Strides q, k, v, mask, lengths, out, statistics;
};

struct Operands {
  const T *q, *k, *v;
  const Mask* mask;
  const Length* lengths;
  const uint64* state;
  T* out;
  Real *statistics, *partials;
};

struct Span {
  Index first, end;

  INLINE bool has(Index key) const { return first <= key && key < end; }
  INLINE bool covers(Span other) const { return first <= other.first && other.end <= end; }
  INLINE bool meets(Span other) const { return first < other.end && other.first < end; }

  // One of so many parts. Parts are whole tiles, so a short span leaves some empty.
  template <int TILE>
  INLINE Span part(Index number, unsigned parts) const {
    const unsigned tiles = (end - first + TILE - 1) / TILE;
    const Index each = (tiles + parts - 1) / parts, skipped = min(each * number, Index(tiles));
    return {first + skipped * TILE, min(first + min(skipped + each, Index(tiles)) * TILE, end)};
  }
};

INLINE Real apply_mask(bool allowed, Real score) { return allowed ? score : -infinity<Real>(); }
template <class Bias>
INLINE Real apply_mask(Bias bias, Real score) { return score + widen(bias); }

// A block's matrix, at which its operands start, and which of its tiles the block has.
struct Matrix : Operands {
  const Params& p;
  Index matrix, row_tile, column_tile, length, first_row = 0;
  Pack<Index, RANK> at;

  INLINE Matrix(const Operands& operands, const Params& p) : Operands(operands), p(p), matrix(blockIdx.x) {
    row_tile = p.bands.tile_of(matrix);
    column_tile = p.column_tiles.divmod(row_tile);
    at = unravel(matrix, p.batch);
    const int64 given = HAS_LENGTHS ? int64(lengths[dot(at, p.lengths.batch)]) : int64(p.keys);
    length = given < 0 ? 0 : given < p.keys ? Index(given) : p.keys;
    q += dot(at, p.q.batch);
    k += dot(at, p.k.batch);
    v += dot(at, p.v.batch);
    mask += dot(at, p.mask.batch);
    out += dot(at, p.out.batch);
    statistics += dot(at, p.statistics.batch);
  }

  // Rows count from `first_row`. Those past the end repeat the last, so that reads need no check.
  INLINE bool is_live(Index row) const { return first_row + row < p.rows; }
  INLINE Index clamped(Index row) const { return min(first_row + row, p.rows - 1); }

  INLINE Index offset(Index row, const Strides& strides) const {
    Index query = clamped(row);
    const Index head = GROUPED ? p.group.divmod(query) : 0;
    return head * strides.head + query * strides.row;
  }

  INLINE Span visible_keys(Index row) const {
    if (!p.causal) return {0, length};
    const Index query = GROUPED ? p.group.divide(clamped(row)) : clamped(row);
    const Index next = query + 1 + (p.bottom_right ? length - p.queries : 0);
    const Index end = min(max(next, Index(0)), length);
    return {min(max(next, p.window) - p.window, end), end};
  }

  // The keys that a tile of rows loops over. Dropout draws, and masks are copied, in aligned runs of up to 16 keys.
  INLINE Span keys_of(Index top, Index bottom) const {
    return {visible_keys(top).first & ~Index(DROPOUT || MASKED ? 15 : 0), visible_keys(bottom).end};
  }

  // A score under the masks. `visible` and `mask_row` are its row's.
  INLINE Real masked(Real score, Index key, Span visible, Index mask_row) const {
    if (!visible.has(key)) return -infinity<Real>();
    return MASKED ? apply_mask(mask[mask_row + key * p.mask.column], score) : score;
  }
};

// A block makes ROWS x COLUMNS results from KEYS keys at a time.
template <int ROWS, int COLUMNS, int KEYS>
struct Block : Matrix {
  Index first_column;

  INLINE Block(const Operands& operands, const Params& p) : Matrix(operands, p) {
    first_row = (p.row_tiles - 1 - row_tile) * ROWS;  // Under a causal mask the longest blocks start first.
    first_column = column_tile * COLUMNS;
    v += first_column * p.v.column;
  }

  // The block's split of the keys that its rows see.
  INLINE Span keys() const { return keys_of(0, ROWS - 1).template part<KEYS>(blockIdx.y, gridDim.y); }

  INLINE bool leaves_partials() const { return !CLUSTERED && gridDim.y > 1; }

  INLINE Real* partial(int row) const {
    return partials + ((matrix * p.rows + clamped(row)) * Index(gridDim.y) + Index(blockIdx.y)) * p.partial_size;
  }

  INLINE void store_state(int row, SoftmaxState state) const {
    if (!leaves_partials()) state.template save<STATISTICS>(statistics + offset(row, p.statistics));
    else *reinterpret_cast<SoftmaxState*>(partial(row)) = state;
  }

  // Writes some of a live row: runs of RUN neighbours, which start at `column` and every STEP after it.
  // A run must be side by side and aligned in `out`.
  template <int RUN, int STEP = 0, int N>
  INLINE void store_output(int row, int column, const Partial<N>& own) const {
    const Index first = first_column + column, left = p.v_dim - first;
    if (first == 0) store_state(row, own.state);
    const auto result = own.result();
#pragma unroll
    for (int i = 0; i < N / RUN; ++i) {
      const Index at = first + i * STEP;
      if (i * STEP >= left) break;
      if (!leaves_partials()) store<RUN>(out + offset(row, p.out) + at * p.out.column, &result[i * RUN]);
      else store<RUN>(partial(row) + SUMS_AT + at, &own.sums[i * RUN]);
    }
  }
};
