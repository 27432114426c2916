// Merges groups of sorted lists, up to the kth entry. An entry's new rank is how many precede it in the lists
// of its group, which a thread finds by binary searches: TOGETHER at a time, since each waits on its loads.
#include "topk.cuh"

constexpr int TOGETHER = 8;

struct Params {
  Lists from, to;
  Divisor group;  // A multiple of TOGETHER.
  Index first_step;  // The greatest power of two that a list has room for.
};

KERNEL(THREADS) topk_merge(const Rows rows, const Params p) {
  pdl_wait();
  Index row = thread_index();
  const Index slot = p.from.room.peel(row), list = p.from.count.peel(row), group = p.group.divide(list);
  if (row >= rows.count || slot >= p.from.size(rows, list)) return;
  const Entry entry = p.from.entries(rows, row, list)[slot];

  Index rank = 0;
  const Index end = min((group + 1) * p.group.value, p.from.count.value);
  for (Index first = group * p.group.value; first < end && rank < rows.k; first += TOGETHER) {
    const Entry* lists = p.from.entries(rows, row, first);
    auto ahead = splat<TOGETHER>(Index(0));
    for (Index step = p.first_step; step; step /= 2) {
      Entry probes[TOGETHER];
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) {
        const bool exists = ahead[i] + step <= p.from.size(rows, first + i);
        probes[i] = exists ? lists[i * p.from.room.value + ahead[i] + step - 1] : after_all();
      }
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) ahead[i] += probes[i] < entry ? step : 0;
    }
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) rank += ahead[i];
  }
  if (rank < rows.k) p.to.put(rows, row, group, rank, entry);
}
