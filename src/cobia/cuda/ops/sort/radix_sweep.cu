// One pass of Onesweep (Adinets and Merrill, 2022), a radix sort that reads and writes each entry once a pass. A block
// sorts a tile by one digit, and learns where each digit's entries go by decoupled look-back over earlier tiles.
//
// The first pass reads the input in place of `in`, and the last writes the results in place of `out`.
// `ticket` and `statuses`, which is (rows, tiles, BINS), start as zeros.
#include "radix.cuh"

// A status is a count of entries with one digit, above two flags. Being one word, it needs no fence.
constexpr Word OF_TILE = 1, UP_TO_TILE = 2;

// How many entries of the earlier tiles have this thread's digit.
INLINE Word look_back(const volatile Word* status, Index tile) {
  constexpr int WINDOW = 4;  // Loads in flight.
  for (Word before = 0;; tile -= WINDOW, status -= WINDOW * BINS) {
    Word seen[WINDOW];
#pragma unroll
    for (int i = 0; i < WINDOW; ++i) seen[i] = i < tile ? status[-(i + 1) * BINS] : UP_TO_TILE;
#pragma unroll
    for (int i = 0; i < WINDOW; ++i) {
      while (!seen[i]) seen[i] = status[-(i + 1) * BINS];
      before += seen[i] >> 2;
      if (seen[i] & UP_TO_TILE) return before;
    }
  }
}

KERNEL(THREADS, 3)
radix_sweep(const Entry* in, Entry* out, const Word* histograms, Word* statuses, Word* ticket, const Rows rows,
            const Divisor tiles, const int pass) {
  pdl_wait();
  __shared__ Tile tile;
  __shared__ Word of_warps[WARPS];
  __shared__ Index drawn, shifts[BINS];

  // Tiles are taken in the order in which blocks start, so that none waits for a block that has no room to run.
  if (threadIdx.x == 0) drawn = atomicAdd(ticket, Word(1));
  __syncthreads();
  Index number = drawn;
  volatile Word* status = statuses + number * BINS + threadIdx.x;
  const Index part = tiles.divmod(number), first = part * TILE, left = rows.length - first;
  const Row row(rows, number);

  Pack<Entry, ITEMS> items;
  if (pass == 0) {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) items[i] = row.entry_at(first + place(i));
  } else {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      items[i] = place(i) < left ? in[number * rows.length + first + place(i)] : sentinel();
    }
  }
  const Word in_row = exclusive_sum(histograms[(number * PASSES + pass) * BINS + threadIdx.x], of_warps);

  // Sentinels are counted too, but only the last tile has any, and nothing looks back at that.
  Pack<unsigned, ITEMS> ranks;
  const unsigned total = tile.count(items, pass, ranks);
  *status = Word(total) << 2 | OF_TILE;
  const unsigned in_tile = tile.reorder(items, pass, ranks, total);
  const Word before = look_back(status, part);
  *status = (before + total) << 2 | UP_TO_TILE;
  shifts[threadIdx.x] = Index(in_row + before) - Index(in_tile);
  __syncthreads();

#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const int slot = i * THREADS + threadIdx.x;
    const Entry entry = tile.entries[slot];
    const Index rank = shifts[digit_of(entry, pass)] + slot;
    if (slot >= left) break;
    if (pass < PASSES - 1) out[number * rows.length + rank] = entry;
    else if (rank < rows.k) row.emit(rank, entry);
  }
}
