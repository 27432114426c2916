// Backpropagation through time, with the transposed weights and the state's cotangent on the chip.
#include "persistent.cuh"

KERNEL(THREADS, 1)
persistent_recurrence_backward(const T* d_y, const T* d_hn, const float* d_cn, const T* weight_hh, const float* kept,
                               const T* before, const int64* lengths, T* d_gates, T* d_recurrent, float* d_h0,
                               float* d_c0, uint8* workspace, const Params p) {
  pdl_wait();
  const PersistentProduct<1, GATES> layer(weight_hh, lengths, workspace, p);
  const Sequence& own = layer.own;
  const int unit = min(layer.unit, HIDDEN - WORD);
  const Index state = own.state() * HIDDEN + unit;

  Units d_h = load<WORD>(d_hn + state), carried = {};
  if (CELL == LSTM) carried = load<WORD>(d_cn + state);

  // The last turn only finds the cotangent of h0.
#pragma unroll 1
  for (Index step = p.steps - 1; step >= -1; --step) {
    const Index at = own.at(max(step, Index(0))), later = own.at(max(step - AHEAD, Index(0)));
    Vector<T, WORD> d_output = {}, old = {};
    Units keep[KEPT] = {};
    if (layer.valid) {
      d_output = fetch<WORD>(d_y + at * HIDDEN + unit);
      prefetch_l2(d_y + later * HIDDEN + unit);
      if (CELL == GRU) old = fetch<WORD>(before + at * HIDDEN + unit), prefetch_l2(before + later * HIDDEN + unit);
#pragma unroll
      for (int k = 0; k < KEPT; ++k) {
        keep[k] = load<WORD>(kept + (at * KEPT + k) * HIDDEN + unit);
        prefetch_l2(kept + (later * KEPT + k) * HIDDEN + unit);
      }
    }
    if (step + 1 < p.steps) layer.multiply(p.steps - 2 - step);
    if (!layer.valid) continue;

    if (step + 1 < own.length) {
      d_h = layer.product(0);
#pragma unroll
      for (int i = 0; i < WORD * (CELL == GRU); ++i) d_h[i] += carried[i];
    }
    if (step < 0) break;

    const bool live = !LENGTHS || step < own.length;
    Pack<Units, GATES> d_x, d_products;
#pragma unroll
    for (int i = 0; i < WORD; ++i) {
      Pack<float, KEPT> k;
#pragma unroll
      for (int j = 0; j < KEPT; ++j) k[j] = keep[j][i];
      const StepBack back = cell_backward(k, old.get(i), d_h[i] + d_output.get(i), carried[i]);
      if (live) carried[i] = back.carried;
#pragma unroll
      for (int g = 0; g < GATES; ++g) {
        d_x[g][i] = live ? back.d_x[g] : 0;
        d_products[g][i] = live ? back.d_recurrent[g] : 0;
      }
    }
    layer.send(p.steps - 1 - step, d_products);

#pragma unroll
    for (int g = 0; g < GATES; ++g) {
      store(d_gates + (at * GATES + g) * HIDDEN + unit, d_x[g]);
      if (CELL == GRU) store(d_recurrent + (at * GATES + g) * HIDDEN + unit, d_products[g]);
    }
  }
  if (layer.valid) store(d_h0 + state, d_h);
  if (layer.valid && CELL == LSTM) store(d_c0 + state, carried);
}
