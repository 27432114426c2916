// A multiway merge of sorted lists, up to the kth entry. An entry's new rank is how many precede it in the lists
// of its group, which a thread finds by binary searches: IN_FLIGHT at a time, since each waits on its loads.
#include "topk.cuh"

constexpr int IN_FLIGHT = 8;

struct Params {
  Lists from, to;
  Divisor group;  // A multiple of IN_FLIGHT.
  Index first_step;  // The greatest power of two that a list has room for.
};

KERNEL(THREADS) topk_merge(const Rows rows, const Params p) {
  pdl_wait();
  Index row = thread_index();
  const Index slot = p.from.capacity.divmod(row), list = p.from.count.divmod(row), group = p.group.divide(list);
  if (row >= rows.count || slot >= p.from.size(rows, list)) return;
  const Entry entry = p.from.entries(rows, row, list)[slot];

  Index rank = 0;
  const Index end = min((group + 1) * p.group.value, p.from.count.value);
  for (Index first = group * p.group.value; first < end && rank < rows.k; first += IN_FLIGHT) {
    const Entry* lists = p.from.entries(rows, row, first);
    auto preceding = splat<IN_FLIGHT>(Index(0));
    for (Index step = p.first_step; step; step /= 2) {
      Entry probes[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        const bool exists = preceding[i] + step <= p.from.size(rows, first + i);
        probes[i] = exists ? lists[i * p.from.capacity.value + preceding[i] + step - 1] : sentinel();
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) preceding[i] += probes[i] < entry ? step : 0;
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) rank += preceding[i];
  }
  if (rank < rows.k) p.to.put(rows, row, group, rank, entry);
}
