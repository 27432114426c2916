// One pass of a least-significant-digit radix sort over a block's tile, which is stable. A digit is a byte of the key.
//
// ITEMS: entries a thread.
#pragma once
#include "topk.cuh"

constexpr int BINS = 256, PASSES = sizeof(T), WARPS = THREADS / 32, TILE = THREADS * ITEMS;
static_assert(THREADS == BINS, "each thread looks after one digit");

INLINE unsigned digit_of(const Entry& entry, int pass) { return unsigned(entry.key >> 8 * pass) % BINS; }

// The place in the tile of a thread's ith entry. Each warp has a stretch, in which its lanes take turns.
INLINE int place(int i) { return threadIdx.x / 32 * 32 * ITEMS + i * 32 + threadIdx.x % 32; }

// The lanes that have this digit too, by a vote on each of its bits.
INLINE unsigned peers_with(unsigned digit) {
  unsigned peers = ~0u;
#pragma unroll
  for (unsigned bit = 1; bit < BINS; bit *= 2) {
    const bool is_set = digit & bit;
    peers &= __ballot_sync(~0u, is_set) ^ (is_set ? 0 : ~0u);
  }
  return peers;
}

// The sum of the values of the threads before this one. It holds a barrier.
template <class V>
INLINE V exclusive_sum(V value, V (&of_warps)[WARPS]) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  V sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const V other = __shfl_up_sync(~0u, sum, distance);
    if (lane >= distance) sum += other;
  }
  if (lane == 31) of_warps[warp] = sum;
  __syncthreads();
#pragma unroll
  for (int other = 0; other < WARPS - 1; ++other) sum += other < warp ? of_warps[other] : 0;
  return sum - value;
}

// A block's shared memory. Each pass calls `count` and then `reorder`.
struct Tile {
  Entry entries[TILE];
  unsigned counts[WARPS][BINS], of_warps[WARPS];

  // Ranks each entry among its warp's that have its digit, by warp-level multisplit (Ashkiani et al., 2016).
  // Returns how many in the tile have the digit that this thread looks after.
  INLINE unsigned count(const Pack<Entry, ITEMS>& items, int pass, Pack<unsigned, ITEMS>& ranks) {
    const unsigned lane = threadIdx.x % 32, lower_lanes = (1u << lane) - 1;
    unsigned* own = counts[threadIdx.x / 32];
#pragma unroll
    for (int bin = 0; bin < BINS; bin += 32) own[bin + lane] = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const unsigned digit = digit_of(items[i], pass), peers = peers_with(digit);
      __syncwarp();
      ranks[i] = own[digit] + __popc(peers & lower_lanes);
      __syncwarp();
      if (peers >> lane == 1) own[digit] = ranks[i] + 1;  // The last of them.
    }
    __syncthreads();
    unsigned total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) total += counts[warp][threadIdx.x];
    return total;
  }

  // Leaves the entries in order of their digits. Returns where those with this thread's digit start.
  INLINE unsigned reorder(const Pack<Entry, ITEMS>& items, int pass, const Pack<unsigned, ITEMS>& ranks,
                          unsigned total) {
    const unsigned start = exclusive_sum(total, of_warps);
    unsigned next = start;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      const unsigned own = counts[warp][threadIdx.x];
      counts[warp][threadIdx.x] = next;
      next += own;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) entries[counts[threadIdx.x / 32][digit_of(items[i], pass)] + ranks[i]] = items[i];
    __syncthreads();
    return start;
  }
};
