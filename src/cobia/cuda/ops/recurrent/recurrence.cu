// The time steps of an Elman RNN, LSTM or GRU layer. A step reads h from the previous output, and c lives in `cn`.
//
// KEEPS: whether to store what the gradient needs.
#include "recurrence.cuh"

KERNEL(THREADS, 1)
recurrence(const T* gates, const T* weight_hh, const T* bias_hh, const T* weight_hr, const T* h0, const T* c0,
           const int64* lengths, T* y, T* hn, Acc* cn, T* unprojected, T* before, Acc* kept, int64 only,
           const Params p) {
  pdl_wait();
  const Team team(lengths, p);
  const Sequence& own = team.own;

  for_stages(only, p.steps * PHASES, [&](Index stage) {
    const Index step = stage / PHASES, at = own.at(step);
    const bool live = step < own.length;

    const auto h_prev = [&](const Sequence& sequence) -> const T* {
      return step ? y + sequence.at(step - 1) * WIDTH : h0 + sequence.state() * WIDTH;
    };

    const auto store_h = [&](int unit, Acc h) {
      y[at * WIDTH + unit] = narrow<T>(live ? h : 0);
      if (KEEPS) before[at * WIDTH + unit] = live ? h_prev(own)[unit] : T{};
      if (step == own.length - 1) hn[own.state() * WIDTH + unit] = narrow<T>(h);
      if (!step && !live) hn[own.state() * WIDTH + unit] = h_prev(own)[unit];
    };

    const auto finish_cell = [&](int unit, Pack<Acc, GATES> recurrent) {
      const Index place = own.state() * HIDDEN + unit;
      Pack<Acc, GATES> x;
#pragma unroll
      for (int g = 0; g < GATES; ++g) {
        x[g] = widen(gates[(at * GATES + g) * HIDDEN + unit]);
        if (BIAS) recurrent[g] += widen(bias_hh[(own.direction * GATES + g) * HIDDEN + unit]);
      }
      const Acc c = CELL != LSTM ? 0 : step ? cn[place] : widen(c0[place]);
      const Step next = cell_forward(x, recurrent, CELL == GRU ? widen(h_prev(own)[unit]) : 0, c);
      if (CELL == LSTM) cn[place] = live ? next.c : c;
#pragma unroll
      for (int i = 0; i < KEPT * KEEPS; ++i) kept[(at * KEPT + i) * HIDDEN + unit] = live ? next.kept[i] : 0;
      if constexpr (PROJECTS) unprojected[at * HIDDEN + unit] = narrow<T>(live ? next.h : 0);
      else store_h(unit, next.h);
    };

    if (stage % PHASES == 0) {
      team.multiply<GATES, HIDDEN, WIDTH>(weight_hh, h_prev, finish_cell);
    } else {
      team.multiply<1, WIDTH, HIDDEN>(
          weight_hr, [&](const Sequence& sequence) { return unprojected + sequence.at(step) * HIDDEN; },
          [&](int unit, Pack<Acc, 1> h) { store_h(unit, h[0]); });
    }
  });
}
