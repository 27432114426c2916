// Sorts short rows by a bitonic network in registers. LANES lanes of a warp have a row, and each ITEMS of its entries.
#include "topk.cuh"

constexpr int LENGTH = LANES * ITEMS;

// Orders each entry with the one whose place differs in the bits of `partner`, the highest of which is `half`.
// A lane's entries are neighbours, so the most frequent steps need no shuffle.
INLINE void compare_exchange(Pack<Entry, ITEMS>& items, int partner, int half) {
  const bool is_upper = threadIdx.x * ITEMS & half;
  const auto old = items;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    Entry other = old[i ^ partner % ITEMS];
    if (half >= ITEMS) {
      other = {__shfl_xor_sync(~0u, other.index, partner / ITEMS), __shfl_xor_sync(~0u, other.key, partner / ITEMS)};
      if ((other < old[i]) != is_upper) items[i] = other;
    } else if (!(i & half) && other < old[i]) {
      items[i] = other, items[i ^ partner] = old[i];
    }
  }
}

template <int SIZE = 2, int HALF = 1>
INLINE void sort(Pack<Entry, ITEMS>& items) {
  if constexpr (SIZE <= LENGTH) {
    compare_exchange(items, 2 * HALF == SIZE ? SIZE - 1 : HALF, HALF);
    if constexpr (HALF > 1) sort<SIZE, HALF / 2>(items);
    else sort<2 * SIZE, SIZE>(items);
  }
}

KERNEL(THREADS) sort_warps(const Rows rows) {
  pdl_wait();
  const int member = threadIdx.x % LANES, team = threadIdx.x / LANES;
  const Index number = Index(blockIdx.x) * (THREADS / LANES) + team;
  const Row row(rows, min(number, rows.count - 1));
  Pack<Entry, ITEMS> items;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) items[i] = row.entry_at(i * LANES + member);
  sort(items);

  // Transposed, so that the stores coalesce. The padding keeps the lanes in different banks.
  __shared__ Entry sorted[THREADS][ITEMS + 1];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) sorted[threadIdx.x][i] = items[i];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const int rank = i * LANES + member;
    if (number < rows.count && rank < rows.k) row.emit(rank, sorted[team * LANES + rank / ITEMS][rank % ITEMS]);
  }
}
