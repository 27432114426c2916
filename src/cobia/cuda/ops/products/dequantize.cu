// Unpacks quantised weights to a matrix. A thread takes RUNS runs of VEC.
//
// T: the result's dtype.
#include "weights.cuh"

struct Params {
  Index count;
  Divisor runs;  // Of a row.
  Index strides[2];
  WeightLayout layout;
};

KERNEL(THREADS) dequantize(const Weights weights, T* __restrict__ out, const Params p) {
  pdl_wait();
  WeightRun<VEC> runs[RUNS];
  Block<bfloat16> blocks[RUNS];
  Index offsets[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    Index n = min(run_start<THREADS, RUNS, 1>(run), p.count - 1);
    const Index k = p.runs.divmod(n) * VEC;
    runs[run] = WeightRun<VEC>::at(weights, p.layout, n, k);
    blocks[run] = Block<bfloat16>::at(weights, p.layout, n, group_at(k));
    offsets[run] = n * p.strides[0] + k * p.strides[1];
  }
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    Pack<Wide<T>, VEC> values;
#pragma unroll
    for (int i = 0; i < VEC; ++i) values[i] = Wide<T>(runs[run].get(i, blocks[run])) * blocks[run].scale();
    if (run_start<THREADS, RUNS, 1>(run) < p.count) store(out + offsets[run], values);
  }
}
