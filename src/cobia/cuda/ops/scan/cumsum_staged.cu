// Inclusive prefix sums of short or misaligned rows that lie end to end. A block's rows pass through shared memory,
// where each thread scans a stretch of one. Its team then needs only one warp scan, of the stretches' totals.
//
// T: the input's dtype. ITEMS: a thread's elements, an odd number so that a team's lie in different banks.
// REVERSE: from the end.
#include "scan.cuh"
#include "staging.cuh"

KERNEL(THREADS) cumsum_staged(const T* x, Out* y, const Index rows, const int length) {
  pdl_wait();
  constexpr int TEAMS = THREADS / TEAM;
  const Index first = Index(blockIdx.x) * TEAMS, row = first + threadIdx.x / TEAM;
  Stage stage(first, min(rows - first, Index(TEAMS)));
  const T* input = stage.load(x, length);
  // A thread writes only what it has read, so results of the same size can take the input's room.
  Out* output = sizeof(Out) == sizeof(T) ? (Out*)input : stage.reserve(y, length);
  stage.wait();

  constexpr int STEP = REVERSE ? -1 : 1;
  const int begin = threadIdx.x % TEAM * ITEMS, count = row < rows ? length - begin : 0;
  const Index start = row * length + (REVERSE ? length - 1 - begin : begin);
  Pack<Acc, ITEMS> sums;
  Acc sum = IDENTITY;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    if (i < count) absorb(sum, widen((input + start)[i * STEP]));
    sums[i] = sum;
  }
  const Acc before = scan<1>({sum}).before[0];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    if (i < count) (output + start)[i * STEP] = narrow<Out>(combine(before, sums[i]));
  }
  stage.store(y, output, length);
}
