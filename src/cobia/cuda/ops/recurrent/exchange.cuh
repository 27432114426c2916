// How a team of BLOCKS blocks gathers the vectors of each step, of which every block makes a part: an all-gather.
//
// The vectors take `size` runs of 16 bytes, with padding that stays zero. They go to two buffers in turn, and no one
// waits for a buffer to be free: whoever sends a part of step t + 2 has all of t + 1, which was sent after t was read.
// `send` is called by four neighbouring lanes with the same run, and `receive` by all threads.
#pragma once
#include "ptx_sm90.cuh"

using Run = Vector<unsigned, 4>;

// The team is a cluster. Each block has both buffers in its shared memory, with an mbarrier that counts their bytes.
struct ClusterExchange {
  static constexpr int SHARED_BUFFERS = 2;
  Run* buffers;
  int size;

  INLINE ClusterExchange(Run* shared, int size, Run*, Index) : buffers(shared + 1), size(size) {
    for (int i = threadIdx.x; i < 2 * size; i += THREADS) buffers[i] = {};
    if (threadIdx.x < 2) full(threadIdx.x).init(1);
    fence_barrier_init();
    cluster_sync_memory();
  }

  INLINE Mbarrier full(int buffer) const { return {shared_address(buffers - 1) + 8 * buffer}; }

  template <int STRIDE, int N>
  INLINE void send(Index step, int place, const Pack<unsigned, N>& words) const {
    if constexpr (WAY == 0) {
      if (place < 0) return;
      const unsigned address = shared_address(buffers + (step & 1) * size) + 4 * place;
#pragma unroll
      for (int i = 0; i < BLOCKS * N; ++i) st_async(i / N, address + 4 * STRIDE * (i % N), words[i % N], full(step & 1));
    } else {
      const int quad = WAY == 1 ? threadIdx.x % 32 / 4 : threadIdx.x % 8, first = WAY == 1 ? threadIdx.x % 4 : threadIdx.x % 32 / 8;
      Run runs[N];
      place = __shfl_sync(~0u, place, 4 * quad);
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) runs[i / 4].values[i % 4] = __shfl_sync(~0u, words[i / 4], 4 * quad + i % 4);
      if (place < 0) return;
      const unsigned address = shared_address(buffers + (step & 1) * size) + 4 * place;
#pragma unroll
      for (int i = 0; i < (BLOCKS + 3) / 4 * N; ++i) {
        const int block = i / N * 4 + first;
        if (block < BLOCKS) st_async_v4(block, address + 4 * STRIDE * (i % N), runs[i % N].values, full(step & 1));
      }
    }
  }

  INLINE const Run* receive(Index step, int bytes) const {
    if (threadIdx.x == THREADS - 1) full(step & 1).arrive_expecting(bytes);
    full(step & 1).wait(step >> 1 & 1);
    __syncwarp();  // Lanes leave the wait one by one, and tensor cores need them all.
    return buffers + (step & 1) * size;
  }
};

// The team is a part of a cooperative launch. Its buffers lie in zeroed global memory, `pitch` runs from the next
// team's, after a line with a count of the blocks' arrivals. A block copies the vectors to its shared memory.
struct GridExchange {
  static constexpr int SHARED_BUFFERS = 1, LINE = 8;
  Run *copy, *buffers;
  int size;

  INLINE GridExchange(Run* shared, int size, Run* global, Index pitch)
      : copy(shared + 1), buffers(global + (blockIdx.z * gridDim.x + blockIdx.x) / BLOCKS * pitch + LINE), size(size) {}

  template <int STRIDE, int N>
  INLINE void send(Index step, int place, const Pack<unsigned, N>& words) const {
    if (place < 0) return;
    unsigned* target = reinterpret_cast<unsigned*>(buffers + (step & 1) * size) + place;
#pragma unroll
    for (int i = 0; i < N; ++i) target[i * STRIDE] = words[i];
  }

  INLINE const Run* receive(Index step, int) const {
    __syncthreads();
    if (threadIdx.x == THREADS - 1) arrive_and_wait(buffers[-LINE].values, unsigned(step + 1) * BLOCKS);
    __syncthreads();
    const Run* vectors = buffers + (step & 1) * size;
    for (int i = threadIdx.x; i < size; i += THREADS) cp_async_16(copy + i, vectors + i, true);
    cp_async_commit_group();
    cp_async_wait_group<0>();
    __syncthreads();
    return copy;
  }
};

template <bool IS_CLUSTER> struct ExchangeOf { using Type = GridExchange; };
template <> struct ExchangeOf<true> { using Type = ClusterExchange; };
using Exchange = ExchangeOf<CLUSTERED>::Type;
