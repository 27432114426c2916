// Backpropagation through time: the steps in reverse, and then a stage for h0. The weights are transposed.
// The cotangent of c lives in `d_c0`, and the part of h's that bypasses a GRU's gates in `d_h0`.
#include "recurrence.cuh"

KERNEL(THREADS, 1)
recurrence_backward(const T* d_y, const T* d_hn, const Acc* d_cn, const T* weight_hh, const T* weight_hr,
                    const Acc* kept, const T* before, const int64* lengths, T* d_gates, T* d_recurrent,
                    T* d_h, Acc* d_h0, Acc* d_c0, int64 only, const Params p) {
  pdl_wait();
  const Team team(lengths, p);
  const Sequence& own = team.own;

  for_stages(only, p.steps * PHASES + 1, [&](Index stage) {
    const Index step = p.steps - 1 - stage / PHASES, at = own.at(max(step, Index(0)));
    const bool live = step < own.length;

    // From the cotangent of the cell's output to those of its gates.
    const auto finish_cell = [&](int unit, Acc d) {
      const Index place = own.state() * HIDDEN + unit;
      Pack<Acc, KEPT> k;
#pragma unroll
      for (int i = 0; i < KEPT; ++i) k[i] = kept[(at * KEPT + i) * HIDDEN + unit];
      const Acc d_c = CELL != LSTM ? 0 : step == p.steps - 1 ? d_cn[place] : d_c0[place];
      const StepBack back = cell_backward(k, CELL == GRU ? widen(before[at * HIDDEN + unit]) : 0, d, d_c);
      if (CELL == LSTM) d_c0[place] = live ? back.carried : d_c;
      if (CELL == GRU) d_h0[place] = back.carried;
#pragma unroll
      for (int g = 0; g < GATES; ++g) {
        const Index gate = (at * GATES + g) * HIDDEN + unit;
        d_gates[gate] = narrow<T>(live ? back.d_x[g] : 0);
        if (CELL == GRU) d_recurrent[gate] = narrow<T>(live ? back.d_recurrent[g] : 0);
      }
    };

    // The last step has none after it, and ignores its product. It takes the weights, which are safe to read.
    const auto d_gates_next = [&](const Sequence& sequence) -> const T* {
      if (step == p.steps - 1) return weight_hh;
      return (CELL == GRU ? d_recurrent : d_gates) + sequence.at(step + 1) * GATES * HIDDEN;
    };

    const auto accumulate_dh = [&](int unit, Pack<Acc, 1> product) {
      const Index place = own.state() * WIDTH + unit;
      Acc d = step + 1 >= own.length ? widen(d_hn[place]) : product[0] + (CELL == GRU ? d_h0[place] : 0);
      if (step < 0) {
        d_h0[place] = d;
        return;
      }
      d += widen(d_y[at * WIDTH + unit]);
      if constexpr (PROJECTS) d_h[at * WIDTH + unit] = narrow<T>(live ? d : 0);
      else finish_cell(unit, d);
    };

    if (stage % PHASES == 0) {
      team.multiply<1, WIDTH, GATES * HIDDEN>(weight_hh, d_gates_next, accumulate_dh);
    } else {
      team.multiply<1, HIDDEN, WIDTH>(
          weight_hr, [&](const Sequence& sequence) { return d_h + sequence.at(step) * WIDTH; },
          [&](int unit, Pack<Acc, 1> d) { finish_cell(unit, d[0]); });
    }
  });
}
