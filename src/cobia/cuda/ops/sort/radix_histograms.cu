// The first step of Onesweep: how often each digit occurs in each row, for all the passes at once.
// `histograms` is (rows, PASSES, BINS), and starts as zeros. `parts` blocks share a row.
#include "radix.cuh"

KERNEL(THREADS) radix_histograms(Word* histograms, const Rows rows, const Divisor parts) {
  pdl_wait();
  __shared__ unsigned counts[PASSES][BINS];
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) counts[pass][threadIdx.x] = 0;
  __syncthreads();

  Index number = blockIdx.x;
  const Index part = parts.divmod(number);
  const Row row(rows, number);
  for (Index first = part * TILE; first < rows.length; first += parts.value * TILE) {
    Entry items[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) items[i] = row.entry_at(first + place(i));
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (first + place(i) >= rows.length) break;
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) atomicAdd(&counts[pass][digit_of(items[i], pass)], 1u);
    }
  }
  __syncthreads();
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const Word count = counts[pass][threadIdx.x];
    if (count) atomicAdd(&histograms[(number * PASSES + pass) * BINS + threadIdx.x], count);
  }
}
