// What the reductions of batch, group and instance norm share.
//
// They see x as samples, channels and positions. To batch norm, the whole batch is one sample.
//
// T: the type of x and dy. GRADIENT: they sum for the backward pass. RANK: the dimensions of positions.
// OPERANDS, and X, DY, MEAN and so on: how many arrays there are, and where each is among them, or -1.
#pragma once
#include "common.cuh"

using Acc = Wide<T>;

struct Arrays {
  void* data[OPERANDS];
  Index strides[OPERANDS][2];  // By sample and by channel.
  Index steps[2][RANK];        // Of x and dy, by position.
  Divisor sizes[RANK];
  Index samples, channels, positions;

  template <int I, class V = Acc>
  INLINE V* at(Index sample, Index channel) const {
    return static_cast<V*>(data[I]) + (sample * strides[I][0] + channel * strides[I][1]);
  }
  template <int I>
  INLINE Index offset(Index position) const { return dot(unravel(position, sizes), steps[I]); }
};

// Welford's state, merged by Chan's parallel formula, so a large mean costs no digits.
struct Moments {
  Acc count, mean, m2;

  INLINE void merge(const Moments& other) {
    const Acc delta = other.mean - mean, shift = delta * (other.count / max(count + other.count, Acc(1)));
    m2 += other.m2 + delta * count * shift;
    mean += shift;
    count += other.count;
  }
};

// Of dy, and of dy times the normalised x.
struct alignas(8) Sums {
  Acc dy, dy_xhat;

  INLINE void merge(const Sums& other) {
    dy += other.dy;
    dy_xhat += other.dy_xhat;
  }
};

// Merges the rows of a matrix in shared memory into the first, in a fixed order. The whole block calls it.
template <class State>
INLINE void merge_rows(State* matrix, int rows, int columns) {
  __syncthreads();
  while (rows > 1) {
    const int kept = (rows + 1) / 2;
    for (int i = threadIdx.x; i < (rows - kept) * columns; i += THREADS) {
      matrix[i].merge(matrix[i + kept * columns]);
    }
    rows = kept;
    __syncthreads();
  }
}

INLINE auto empty_state() {
  if constexpr (GRADIENT) return Sums{};
  else return Moments{};
}
using State = decltype(empty_state());
