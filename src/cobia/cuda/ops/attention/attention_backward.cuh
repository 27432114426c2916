// What the kernels of attention's gradient share. As in FlashAttention-2, they recompute P from the log-sum-exp.
//
// With P = exp(S - log-sum-exp), and for each row delta = dO . O:
//
//   dS = P * (dO V.T - delta)    dQ = scale dS K    dK = scale dS.T Q    dV = P.T dO
//
// Dropout's scaled mask multiplies dO V.T, and the P in dV. Delta stays as it is, since O has the mask in it.
//
// Unlike FlashAttention-2, dQ has a launch of its own, so that no sum needs atomics. The two launches mirror each
// other. There are two sides, the rows and the keys, each with a `qk` operand (Q or K) and a `vo` one (dO or V).
// A block owns a tile of one side, the outer, and loops over the other, the inner.
//
// BY_KEYS: whether it owns keys. FOR_MASK: whether it also writes dS, which is the mask's gradient.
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

// What a row's P and dS need. The log-sum-exp is lse_high + lse_low.
struct alignas(8) RowStats {
  Real lse_high, delta, lse_low;
  Index mask_row;
  Span visible;
};

// A block that owns COUNT rows or keys.
template <int COUNT>
struct BackwardBlock : Matrix, Gradients {
  const GradientStrides& g;
  Index first_outer;

  INLINE BackwardBlock(const Operands& operands, const Gradients& gradients, const Params& p, const GradientStrides& g)
      : Matrix(operands, p), Gradients(gradients), g(g) {
    first_outer = (BY_KEYS ? row_tile : p.row_tiles.value - 1 - row_tile) * COUNT;  // Longest blocks first.
    dout += dot(at, g.dout.batch);
    dq += dot(at, g.dq.batch);
    dk += dot(at, g.dk.batch);
    dv += dot(at, g.dv.batch);
    dmask += dot(at, g.dmask.batch);
  }

  // Where an operand's `i`th row starts. Null for what must read as zeros: keys beyond the length may be NaN.
  INLINE const T* qk(bool of_keys, Index i) const {
    return of_keys ? i < length ? k + i * p.k.row : nullptr : is_live(i) ? q + offset(i, p.q) : nullptr;
  }
  INLINE const T* vo(bool of_keys, Index i) const {
    return of_keys ? i < length ? v + i * p.v.row : nullptr : is_live(i) ? dout + offset(i, g.dout) : nullptr;
  }

  // Where the gradients of the `i`th of the outer side go.
  INLINE bool has(Index i) const { return i < (BY_KEYS ? p.keys : p.rows); }
  INLINE T* dqk_row(Index i) const { return BY_KEYS ? dk + i * g.dk.row : dq + offset(i, g.dq); }
  INLINE T* dv_row(Index i) const { return dv + i * g.dv.row; }

  // The range of the inner loop: what the block's tile sees, or is seen by.
  INLINE Span inner() const {
    if (FOR_MASK) return {0, p.keys};
    if (!BY_KEYS) return keys_of(first_outer, first_outer + COUNT - 1);
    if (first_outer >= length) return {0, 0};
    if (!p.causal) return {0, p.rows};
    const int64 query = int64(first_outer) - (p.bottom_right ? length - p.queries : 0);
    const auto row_of = [&](int64 i) { return Index(i < 0 ? 0 : i < p.queries ? i : p.queries) * p.group.value; };
    return {row_of(query), row_of(query + COUNT - 1 + p.window)};
  }

  // A row past the end sees no key.
  INLINE RowStats row_stats(Index row, Real delta) const {
    const Real* saved = statistics + offset(row, p.statistics);
    const Span visible = is_live(row) ? visible_keys(row) : Span{0, 0};
    return {saved[0], delta, STATISTICS > 1 ? saved[1] : 0, offset(row, p.mask), visible};
  }

  // A row's delta, from four neighbouring lanes that each take every fourth run of RUN columns.
  template <int RUN>
  INLINE Real delta_of(Index row) const {
    const T *result = out + offset(row, p.out), *cotangent = dout + offset(row, g.dout);
    Real sum = 0;
    for (Index column = threadIdx.x % 4 * RUN; column < p.v_dim; column += 4 * RUN) {
      const auto a = load<RUN>(result + column * p.out.column), b = load<RUN>(cotangent + column * g.dout.column);
#pragma unroll
      for (int i = 0; i < RUN; ++i) sum += a[i] * b[i];
    }
    sum += __shfl_xor_sync(~0u, sum, 1);
    return sum + __shfl_xor_sync(~0u, sum, 2);
  }

  // Turns a scaled and masked score into P, and dP = dO . V into dS.
  INLINE void softmax_backward(Real& score, Real& ds, const RowStats& row) const {
    score = STATISTICS > 1 ? exp_shifted(score - row.lse_high, row.lse_low) : exp_shifted(score, row.lse_high);
    ds = score * (ds - row.delta);
  }

  INLINE void store_dmask(Index row, Index key, Real ds) const {
    if (FOR_MASK && column_tile == 0 && is_live(row) && key < p.keys) {
      dmask[offset(row, g.dmask) + key * g.dmask.column] = ds;
    }
  }
};
