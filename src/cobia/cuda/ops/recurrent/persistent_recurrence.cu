// All time steps of an Elman RNN, LSTM or GRU layer, with its weights and its state on the chip.
//
// BIAS: whether the layer has one. KEEPS: whether to store what the gradient needs.
#include "persistent.cuh"

KERNEL(THREADS, 1)
persistent_recurrence(const T* gates, const T* weight_hh, const T* bias_hh, const T* h0, const T* c0,
                      const int64* lengths, T* y, T* hn, float* cn, T* before, float* kept, uint8* workspace,
                      const Params p) {
  pdl_wait();
  const PersistentProduct<GATES, 1> layer(weight_hh, lengths, workspace, p);
  const Sequence& own = layer.own;
  const int unit = min(layer.unit, HIDDEN - WORD);
  const Index state = own.state() * HIDDEN + unit;

  Units h = load<WORD>(h0 + state), c = {}, bias[GATES] = {};
  if (CELL == LSTM) c = load<WORD>(c0 + state);
#pragma unroll
  for (int g = 0; g < GATES * BIAS; ++g) bias[g] = load<WORD>(bias_hh + (own.direction * GATES + g) * HIDDEN + unit);
  if (layer.valid) layer.send(0, {h});

  for (Index step = 0; step < p.steps; ++step) {
    const Index at = own.at(step), later = own.at(min(step + AHEAD, p.steps - 1));
    Vector<T, WORD> inputs[GATES] = {};
    if (layer.valid) {
#pragma unroll
      for (int g = 0; g < GATES; ++g) {
        inputs[g] = fetch<WORD>(gates + (at * GATES + g) * HIDDEN + unit);
        prefetch_l2(gates + (later * GATES + g) * HIDDEN + unit);
      }
    }
    layer.multiply(step);
    if (!layer.valid) continue;

    const bool live = !LENGTHS || step < own.length;
    Units products[GATES], output, old = {}, keep[KEPT];
#pragma unroll
    for (int g = 0; g < GATES; ++g) products[g] = layer.product(g);
#pragma unroll
    for (int i = 0; i < WORD; ++i) {
      Pack<float, GATES> x, recurrent;
#pragma unroll
      for (int g = 0; g < GATES; ++g) x[g] = inputs[g].get(i), recurrent[g] = products[g][i] + bias[g][i];
      const Step next = cell_forward(x, recurrent, h[i], c[i]);
      if (live) old[i] = h[i], h[i] = next.h, c[i] = next.c;
      output[i] = live ? next.h : 0;
#pragma unroll
      for (int k = 0; k < KEPT; ++k) keep[k][i] = live ? next.kept[k] : 0;
    }
    if (step + 1 < p.steps) layer.send(step + 1, {output});

    store(y + at * HIDDEN + unit, output);
    if (KEEPS) store(before + at * HIDDEN + unit, old);
#pragma unroll
    for (int k = 0; k < KEPT * KEEPS; ++k) store(kept + (at * KEPT + k) * HIDDEN + unit, keep[k]);
  }
  if (layer.valid) store(hn + state, h);
  if (layer.valid && CELL == LSTM) store(cn + state, c);
}
