// The first step of top-k: each block bitonic-sorts a tile of a row in shared memory, and keeps its first k entries.
//
// ITEMS: elements a thread. PREFILTER: k is well below THREADS, so most entries can be dropped unsorted.
#include "topk.cuh"

constexpr int TILE = THREADS * ITEMS;

// A bitonic network in which every comparison points the same way, so that `count` need be no power of two:
// the missing entries would be the greatest, and never move.
INLINE void sort(Entry* entries, int count) {
  __syncthreads();
  for (int size = 2; size < 2 * count; size *= 2) {
    for (int half = size / 2; half; half /= 2) {
      const int partner = 2 * half == size ? size - 1 : half;
      for (int pair = threadIdx.x;; pair += THREADS) {
        const int low = 2 * pair - (pair & (half - 1)), high = low ^ partner;
        if (low >= count) break;
        if (high >= count) continue;
        const Entry a = entries[low], b = entries[high];
        if (b < a) entries[low] = b, entries[high] = a;
      }
      __syncthreads();
    }
  }
}

KERNEL(THREADS) topk_tiles(const Rows rows, const Lists to) {
  pdl_wait();
  __shared__ Entry entries[TILE];
  __shared__ int survivors;
  Index number = blockIdx.x;
  const Index tile = to.count.divmod(number), first = tile * TILE + Index(threadIdx.x);
  const Row row(rows, number);
  int count = min(rows.length - tile * TILE, Index(TILE));

  Entry items[ITEMS], best = sentinel();
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    items[i] = row.entry_at(first + i * THREADS);
    if (items[i] < best) best = items[i];
  }

  if constexpr (PREFILTER) {
    // The kth of the threads' best entries is a threshold that at least k pass, and as a rule few more.
    entries[threadIdx.x] = best;
    if (threadIdx.x == 0) survivors = 0;
    sort(entries, THREADS);
    const Entry threshold = entries[min(rows.k, Index(min(count, THREADS))) - 1];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (!(threshold < items[i])) entries[atomicAdd(&survivors, 1)] = items[i];
    }
    __syncthreads();
    count = survivors;
  } else {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) entries[i * THREADS + threadIdx.x] = items[i];
  }

  sort(entries, count);
#pragma unroll 1
  for (int rank = threadIdx.x; rank < to.size(rows, tile); rank += THREADS) {
    to.put(rows, number, tile, rank, entries[rank]);
  }
}
