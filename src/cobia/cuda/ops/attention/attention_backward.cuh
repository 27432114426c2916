// What the kernels of attention's gradient share.
//
// With weights = exp(scores - log-sum-exp), and for each row delta = dout . out:
//
//   slopes = weights * (dout v.T - delta)    dq = scale slopes k    dk = scale slopes.T q    dv = weights.T dout
//
// Two launches each recompute the weights, so that no sum is shared between blocks. They mirror each other.
// There are two sides, each with a deep and a wide operand: the rows with q and dout, the keys with k and v.
// A block owns a tile of one side, and walks along the other.
//
// BY_KEYS: whether it owns keys. FOR_MASK: whether it also writes the slopes, which are the mask's gradient.
#pragma once
#include "attention.cuh"

struct Gradients {
  const T* dout;
  T *dq, *dk, *dv;
  Real* dmask;
};

struct alignas(8) GradientStrides {
  Strides dout, dq, dk, dv, dmask;
};

// What the weights and slopes of a row need. The log-sum-exp is peak + rest.
struct alignas(8) Row {
  Real peak, delta, rest;
  Index mask_row;
  Span seen;
};

// A block that owns COUNT rows or keys.
template <int COUNT>
struct Pass : Matrix, Gradients {
  const GradientStrides& g;
  Index first_own;

  INLINE Pass(const Operands& operands, const Gradients& gradients, const Params& p, const GradientStrides& g)
      : Matrix(operands, p), Gradients(gradients), g(g) {
    first_own = (BY_KEYS ? row_tile : p.row_tiles.value - 1 - row_tile) * COUNT;  // Longest jobs first.
    dout += dot(at, g.dout.batch);
    dq += dot(at, g.dq.batch);
    dk += dot(at, g.dk.batch);
    dv += dot(at, g.dv.batch);
    dmask += dot(at, g.dmask.batch);
  }

  // Where an operand's `i`th row starts. Null for what must read as zeros: keys beyond the length may be NaN.
  INLINE const T* deep(bool of_keys, Index i) const {
    return of_keys ? i < length ? k + i * p.k.row : nullptr : is_live(i) ? q + offset(i, p.q) : nullptr;
  }
  INLINE const T* wide(bool of_keys, Index i) const {
    return of_keys ? i < length ? v + i * p.v.row : nullptr : is_live(i) ? dout + offset(i, g.dout) : nullptr;
  }

  // Where the gradients of the `i`th of the block's own side go.
  INLINE bool has(Index i) const { return i < (BY_KEYS ? p.keys : p.rows); }
  INLINE T* deep_result(Index i) const { return BY_KEYS ? dk + i * g.dk.row : dq + offset(i, g.dq); }
  INLINE T* wide_result(Index i) const { return dv + i * g.dv.row; }

  // The part of the other side that the block's own meets.
  INLINE Span others() const {
    if (FOR_MASK) return {0, p.keys};
    if (!BY_KEYS) return {seen_by(first_own).first, seen_by(first_own + COUNT - 1).end};
    if (first_own >= length) return {0, 0};
    if (!p.causal) return {0, p.rows};
    const int64 query = int64(first_own) - (p.bottom_right ? length - p.queries : 0);
    const auto row_of = [&](int64 i) { return Index(i < 0 ? 0 : i < p.queries ? i : p.queries) * p.group.value; };
    return {row_of(query), row_of(query + COUNT - 1 + p.window)};
  }

  // A row past the end sees no key.
  INLINE Row describe(Index row, Real delta) const {
    const Real* saved = statistics + offset(row, p.statistics);
    const Span seen = is_live(row) ? seen_by(row) : Span{0, 0};
    return {saved[0], delta, STATISTICS > 1 ? saved[1] : 0, offset(row, p.mask), seen};
  }

  // A row's delta, from four neighbouring lanes that each take every fourth run of RUN columns.
  template <int RUN>
  INLINE Real delta_of(Index row) const {
    const T *result = out + offset(row, p.out), *cotangent = dout + offset(row, g.dout);
    Real sum = 0;
    for (Index column = threadIdx.x % 4 * RUN; column < p.width; column += 4 * RUN) {
      const auto a = load<RUN>(result + column * p.out.column), b = load<RUN>(cotangent + column * g.dout.column);
#pragma unroll
      for (int i = 0; i < RUN; ++i) sum += a[i] * b[i];
    }
    sum += __shfl_xor_sync(~0u, sum, 1);
    return sum + __shfl_xor_sync(~0u, sum, 2);
  }

  // Turns a scaled and masked score into its weight, and dout . v into its slope.
  INLINE void differentiate(Real& score, Real& slope, const Row& row) const {
    score = STATISTICS > 1 ? weight_of(score - row.peak, row.rest) : weight_of(score, row.peak);
    slope = score * (slope - row.delta);
  }

  INLINE void emit_slope(Index row, Index key, Real slope) const {
    if (FOR_MASK && column_tile == 0 && is_live(row) && key < p.keys) {
      dmask[offset(row, g.dmask) + key * g.dmask.column] = slope;
    }
  }
};
