// Top-k with no workspace: each thread counts the entries that precede its own. Quick only on short rows.
#include "topk.cuh"

KERNEL(THREADS) topk_ranks(const Rows rows, const Divisor length) {
  pdl_wait();
  Index number = thread_index();
  const Index index = length.peel(number);
  if (number >= rows.count) return;
  const Row row(rows, number);
  const Entry entry = row.entry(row.element(index), index);

  constexpr int TOGETHER = 8;
  Index rank = 0;
  for (Index first = 0; first < rows.length && rank < rows.k; first += TOGETHER) {
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) {
      const Index other = first + i < rows.length ? first + i : index;
      rank += row.entry(row.element(other), other) < entry;
    }
  }
  if (rank < rows.k) row.emit(rank, entry);
}
