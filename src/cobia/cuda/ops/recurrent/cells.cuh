// The cells of Elman RNNs, LSTMs and GRUs, and where a sequence lies in a layer's operands, which are contiguous.
//
// T: the dtype. CELL: its kind. HIDDEN: units. DIRECTIONS. LENGTHS: whether each sequence has its own.
#pragma once
#include "scalar.cuh"

using Acc = Wide<T>;
enum Cell { RELU, TANH, LSTM, GRU };
constexpr int GATES = CELL == LSTM ? 4 : CELL == GRU ? 3 : 1, KEPT = GATES + (GATES > 1);

// The sequence that a thread works for. Surplus threads repeat the last one, and store nothing.
struct Sequence {
  Index row, length, batch;
  int direction;
  bool valid;

  // A block has `count` sequences, from `first` on.
  INLINE Sequence(Index first, int count, int member, const int64* lengths, Index steps, Index batch)
      : row(min(first + member, batch - 1)), batch(batch), direction(blockIdx.z) {
    valid = member < count && first + member < batch;
    length = LENGTHS ? Index(max(min(lengths[row], int64(steps)), int64(0))) : steps;
  }
  // Its row in a state, and its row in a sequence at a step. Padding is visited last in either direction.
  INLINE Index state() const { return direction * batch + row; }
  INLINE Index at(Index step) const {
    const Index time = DIRECTIONS > 1 && direction && step < length ? length - 1 - step : step;
    return (time * batch + row) * DIRECTIONS + direction;
  }
};

// Every step waits for these, and a full division would double that time. The error is a unit in the last place of 1.
INLINE float logistic(float x) { return fn::approximate::sigmoid(x); }
INLINE double logistic(double x) { return fn::sigmoid(x); }

struct Step {
  Acc h, c;
  Pack<Acc, KEPT> kept;  // For the gradient: see KEPT in ops/recurrence.py.
};

// One step of one unit, from the projections of the input and of h onto its gates, and from its state.
INLINE Step cell_forward(const Pack<Acc, GATES>& x, const Pack<Acc, GATES>& recurrent, Acc h, Acc c) {
  Pack<Acc, KEPT> k;
  if constexpr (CELL == LSTM) {
#pragma unroll
    for (int g = 0; g < 4; ++g) k[g] = g == 2 ? fn::tanh(x[g] + recurrent[g]) : logistic(x[g] + recurrent[g]);
    k[4] = c;
    c = k[1] * c + k[0] * k[2];
    h = k[3] * fn::tanh(c);
  } else if constexpr (CELL == GRU) {
    k[0] = logistic(x[0] + recurrent[0]);
    k[1] = logistic(x[1] + recurrent[1]);
    k[2] = fn::tanh(x[2] + k[0] * recurrent[2]);
    k[3] = recurrent[2];
    h = k[2] + k[1] * (h - k[2]);
  } else {
    h = k[0] = CELL == TANH ? fn::tanh(x[0] + recurrent[0]) : fn::relu(x[0] + recurrent[0]);
  }
  return {h, c, k};
}

struct StepBack {
  Pack<Acc, GATES> d_x, d_recurrent;
  Acc carried;  // The cotangent that bypasses the weights: of an LSTM's c, or of a GRU's h.
};

// From the cotangents of the step's h and, in an LSTM, c. Only a GRU needs the h that it began with.
INLINE StepBack cell_backward(const Pack<Acc, KEPT>& k, Acc before, Acc d_h, Acc d_c) {
  Pack<Acc, GATES> d_x;
  if constexpr (CELL == LSTM) {
    const Acc i = k[0], f = k[1], g = k[2], o = k[3], c = k[4], tanh_c = fn::tanh(f * c + i * g);
    d_c += d_h * o * (1 - tanh_c * tanh_c);
    d_x[0] = d_c * g * i * (1 - i);
    d_x[1] = d_c * c * f * (1 - f);
    d_x[2] = d_c * i * (1 - g * g);
    d_x[3] = d_h * tanh_c * o * (1 - o);
    return {d_x, d_x, d_c * f};
  } else if constexpr (CELL == GRU) {
    const Acc r = k[0], z = k[1], n = k[2], term = k[3];
    d_x[2] = d_h * (1 - z) * (1 - n * n);
    d_x[1] = d_h * (before - n) * z * (1 - z);
    d_x[0] = d_x[2] * term * r * (1 - r);
    Pack<Acc, GATES> d_recurrent = d_x;
    d_recurrent[2] *= r;
    return {d_x, d_recurrent, d_h * z};
  } else {
    d_x[0] = CELL == TANH ? d_h * (1 - k[0] * k[0]) : k[0] <= 0 ? 0 : d_h;
    return {d_x, d_x, 0};
  }
}
