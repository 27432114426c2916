// Top-k by rank sort, with no workspace: each thread counts the entries that precede its own. For short rows.
#include "topk.cuh"

KERNEL(THREADS) topk_ranks(const Rows rows, const Divisor length) {
  pdl_wait();
  Index number = thread_index();
  const Index index = length.divmod(number);
  if (number >= rows.count) return;
  const Row row(rows, number);
  const Entry entry = row.entry(row.element(index), index);

  constexpr int IN_FLIGHT = 8;
  Index rank = 0;
  for (Index first = 0; first < rows.length && rank < rows.k; first += IN_FLIGHT) {
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const Index other = first + i < rows.length ? first + i : index;
      rank += row.entry(row.element(other), other) < entry;
    }
  }
  if (rank < rows.k) row.emit(rank, entry);
}
