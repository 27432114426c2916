// Reduces each of many short rows that lie end to end, and so are not aligned. A block copies its rows to shared memory
// in whole vectors, and each thread then reduces one.
//
// T, Out: the dtypes. EVICT_FIRST: whether the copies ask for that.
#include "reduce_states.cuh"

constexpr int VEC = 16 / sizeof(T), BATCH = 8;

struct Params {
  Index rows, y_stride;
  int length;
};

KERNEL(THREADS)
reduce_short_rows(const T* __restrict__ x, Out* __restrict__ y, const Statistics statistics, const double divisor,
                  const Params p) {
  pdl_wait();
  const Index first = Index(blockIdx.x) * THREADS;
  const int rows = min(p.rows - first, Index(THREADS)), count = rows * p.length, whole = count / VEC * VEC;
  T* staged = static_cast<T*>(dynamic_shared());
  x += first * p.length;
  for (int i = threadIdx.x * VEC; i < whole; i += THREADS * VEC) cp_async_16_with_priority(staged + i, x + i, EVICT_FIRST);
  cp_async_commit_group();
  if (whole + int(threadIdx.x) < count) staged[whole + threadIdx.x] = x[whole + threadIdx.x];
  cp_async_wait_group<0>();
  __syncthreads();
  if (int(threadIdx.x) >= rows) return;

  const T* row = staged + threadIdx.x * p.length;
  State state = State::start(Acc(widen(row[0])));
  int position = 0;
  for (; position + BATCH <= p.length; position += BATCH) {
    Pack<Acc, BATCH> values;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) values[i] = Acc(widen(row[position + i]));
    state.accumulate(values, position);
  }
  for (; position < p.length; ++position) state.accumulate(Pack<Acc, 1>{Acc(widen(row[position]))}, position);
  const Index offset = (first + threadIdx.x) * p.y_stride;
  y[offset] = narrow<Out>(finish(state, divisor, statistics, offset));
}
