// A radix sort of rows that fit a tile. A block has a row, which stays in shared memory between the passes.
#include "radix.cuh"

KERNEL(THREADS) radix_rows(const Rows rows) {
  pdl_wait();
  __shared__ Tile tile;
  const Row row(rows, blockIdx.x);
  Pack<Entry, ITEMS> items;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) items[i] = row.entry_at(place(i));

#pragma unroll 1
  for (int pass = 0; pass < PASSES; ++pass) {
    Pack<unsigned, ITEMS> ranks;
    const unsigned total = tile.count(items, pass, ranks);
    tile.reorder(items, pass, ranks, total);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) items[i] = tile.entries[place(i)];
  }
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    if (place(i) < rows.k) row.emit(place(i), items[i]);
  }
}
