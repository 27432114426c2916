// What the kernels of attention's gradient share. As in FlashAttention-2, they recompute P from the log-sum-exp.
//
// With P = exp(S - log-sum-exp), and for each row delta = dO . O:
//
//   dS = P * (dO V.T - delta)    dQ = scale dS K    dK = scale dS.T Q    dV = P.T dO
//
// Dropout's scaled mask multiplies dO V.T, and the P in dV. Delta stays as it is, since O has the mask in it.
//
// Unlike FlashAttention-2, dQ has blocks of its own, so that no sum needs atomics. The two kinds of block mirror each
// other. There are two sides, the rows and the keys, each with a `qk` operand (Q or K) and a `vo` one (dO or V).
// A block owns a tile of one side, the outer, and loops over the other, the inner.
//
// FOR_MASK: whether the blocks that own rows also write dS, which is the mask's gradient.
#pragma once
#include "attention.cuh"
#include "lanes.cuh"

struct Gradients {
  const T* dout;
  T *dq, *dk, *dv;
  Real* dmask;
};

struct alignas(8) GradientStrides {
  Strides dout, dq, dk, dv, dmask;
};

// What a row's P and dS need. The log-sum-exp is lse_high + lse_low.
struct RowStats {
  Real lse_high, lse_low, delta;
};

// A block that owns COUNT rows or, if BY_KEYS, keys.
template <int COUNT, bool BY_KEYS>
struct BackwardBlock : Matrix, Gradients {
  const GradientStrides& g;
  Index first_outer;

  // It has the `tile`th of `tiles`, in an order that starts the longest blocks first.
  INLINE BackwardBlock(const Matrix& matrix, const Gradients& gradients, const GradientStrides& g, Index tile,
                       Index tiles)
      : Matrix(matrix), Gradients(gradients), g(g), first_outer((BY_KEYS ? tile : tiles - 1 - tile) * COUNT) {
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

  // What one of the outer side sees, or is seen by. The masks aside, neither end ever falls as `i` rises.
  INLINE Span partners(Index i) const {
    if (!BY_KEYS) return visible_keys(i);
    if (i >= length) return {p.rows, p.rows};
    if (!p.causal) return {0, p.rows};
    const int64 query = int64(i) - (p.bottom_right ? length - p.queries : 0);
    const auto row_of = [&](int64 i) { return Index(i < 0 ? 0 : i < p.queries ? i : p.queries) * p.group.value; };
    return {row_of(query), row_of(query + p.window)};
  }

  // The range of the inner loop.
  INLINE Span inner() const {
    if (BY_KEYS) return {partners(first_outer).first, partners(first_outer + COUNT - 1).end};
    return FOR_MASK ? Span{0, p.keys} : keys_of(first_outer, first_outer + COUNT - 1);
  }

  INLINE RowStats row_stats(Index row, Real delta) const {
    const Real* saved = statistics + offset(row, p.statistics);
    return {saved[0], STATISTICS > 1 ? saved[1] : 0, delta};
  }

  // A row's delta, from LANES neighbouring lanes that take runs of RUN of its `columns` in turn.
  template <int RUN, int LANES>
  INLINE Real delta_of(Index row, Index columns) const {
    const T *result = out + offset(row, p.out), *cotangent = dout + offset(row, g.dout);
    const Index result_step = RUN > 1 ? 1 : p.out.column, cotangent_step = RUN > 1 ? 1 : g.dout.column;
    Real sum = 0;
#pragma unroll 4
    for (Index first = 0; first < columns; first += LANES * RUN) {
      // Clamped and not skipped, so that the loads of several turns are in flight together.
      const Index own = first + threadIdx.x % LANES * RUN, column = min(own, columns - RUN);
      const auto a = load<RUN>(result + column * result_step), b = load<RUN>(cotangent + column * cotangent_step);
      Real dot = 0;
#pragma unroll
      for (int i = 0; i < RUN; ++i) dot += a[i] * b[i];
      sum += own < columns ? dot : 0;
    }
    return sum_lanes<LANES>(sum);
  }

  INLINE void store_dmask(Index row, Index key, Real ds) const {
    if (FOR_MASK && !BY_KEYS && column_tile == 0 && is_live(row) && key < p.keys) {
      dmask[offset(row, g.dmask) + key * g.dmask.column] = ds;
    }
  }
};
