// Cross-entropy over few classes, where a thread takes several rows or a large part of one.
//
// The operands are those of cross_entropy.cu. T, Int: the types of the first two.
// SUMS: the third has no losses of rows, but each block's sum of them, and after those each block's count of rows.
#include "row_program.cuh"

using Acc = Wide<T>;

// The approximation errs by 1e-6, which 16-bit logits cannot show.
INLINE Acc exponential(Acc x) { return is_16_bit<T> ? fn::approximate::exp(x) : exp(x); }

KERNEL(THREADS, BLOCKS)
cross_entropy_few(const Operands operands, const Params p, const int64 ignore_index, BadIndex* report) {
  pdl_wait();
  const Team team(operands, p);
  team.for_each_row([&](const Row& row) {
    const auto target = Input<1, Int>(row).of(row);
    team.wait_for_stage();
    const Input<0, T> logits(row);

    Reduction<0, folds::amax, Acc> row_max;
    row.for_each_batch([&](const Batch& batch) { row_max.add(batch, logits.of(batch)); });
    all_reduce(row_max);

    Reduction<1, folds::sum, Acc> row_sum;
    Reduction<2, folds::sum, Acc> picked;
    row.for_each_batch([&](const Batch& batch) {
      const auto x = logits.of(batch);
      Pack<Acc, WIDTH> powers, at_target;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        powers[i] = exponential(x[i] - row_max[i]);
        at_target[i] = int(target[i % RESULTS]) == int(batch.column(i)) ? x[i] - row_max[i] : 0;
      }
      row_sum.add(batch, powers), picked.add(batch, at_target);
    });
    all_reduce(row_sum, picked);

    Pack<Acc, WIDTH> losses, maxima, log_sums;
    Acc total = 0, count = 0;
    if (row.has_row && member() == 0) {
#pragma unroll
      for (int r = 0; r < RESULTS; ++r) {
        const bool counts = target[r] != ignore_index;
        if (counts && uint64(target[r]) >= uint64(length(p))) *report = BadIndex{{length(p), target[r]}};
        maxima[r] = row_max[r], log_sums[r] = log(row_sum[r]);
        losses[r] = counts ? log_sums[r] - picked[r] : 0;
        total += losses[r], count += counts;
      }
      if constexpr (!SUMS) row.store<2, Acc>(losses);
      if constexpr (OPERANDS == 5) row.store<OPERANDS - 2, Acc>(maxima), row.store<OPERANDS - 1, Acc>(log_sums);
    }
    if constexpr (SUMS) {
      Acc* sums = static_cast<Acc*>(operands.data[2]) + blockIdx.x;
      const auto of_block = sum_team<0, THREADS>(Pack<Acc, 2>{{total, count}});
      if (threadIdx.x == 0) sums[0] = of_block[0], sums[gridDim.x] = of_block[1];
    }
  });
}
