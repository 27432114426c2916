// GEMV for a few rows, times a layer's weights. It is bound by reading those once, so each thread has many loads of
// them in flight. Quantised ones are unpacked in registers. An element's coordinates are (m, n).
//
// T: the dtype. ROWS: of the result. TEAM: threads that share the sums of COLUMNS columns.
// VEC: elements a load. IN_FLIGHT: loads of each column that a thread issues before it uses one.
// TILED: there are more rows, or a batch. The grid's y and z then cover those, and the batch is a coordinate too.
#include "lanes.cuh"
#include "program.cuh"
#include "weights.cuh"

using Acc = Wide<T>;
constexpr int WARPS = TEAM / 32, TEAMS = THREADS / TEAM;

struct Params {
  Index columns, runs;  // `runs` is the length of a sum, in loads.
  Index rows, a_strides[3];
  Index weights_are_read_only[3];  // No kernel that may still be running writes them, so the first loads need not wait.
  WeightLayout layout;
};

// Left to itself the compiler saves registers by issuing the loads one by one.
KERNEL(THREADS, 512 / THREADS)
gemv(const T* __restrict__ a, const Weights b, const Operands epilogue, const Params p) {
  const int member = threadIdx.x % TEAM, team = threadIdx.x / TEAM;
  const Index first = (Index(blockIdx.x) * TEAMS + team) * COLUMNS;
  const Index first_row = TILED ? Index(blockIdx.y) * ROWS : 0;
  const auto row = [&](int m) { return TILED ? min(first_row + m, p.rows - 1) : Index(m); };
  if (TILED) a += Index(blockIdx.z) * p.a_strides[0];
  // A redundant load is cheaper than a branch.
  const auto weight = [&](int n, Index run) {
    return WeightRun<VEC>::at(b, p.layout, min(first + n, p.columns - 1), min(run, p.runs - 1) * VEC);
  };

  pdl_launch_dependents();
  if (!are_all_set(p.weights_are_read_only) || member >= p.runs) pdl_wait();

  Acc sums[ROWS][COLUMNS] = {};
  for (Index start = member; start < p.runs; start += IN_FLIGHT * TEAM) {
    WeightRun<VEC> weights[IN_FLIGHT][COLUMNS];
#pragma unroll
    for (int step = 0; step < IN_FLIGHT; ++step) {
#pragma unroll
      for (int n = 0; n < COLUMNS; ++n) weights[step][n] = weight(n, start + step * TEAM);
    }
    if (start == member) pdl_wait();
    Vector<T, VEC> rows[IN_FLIGHT][ROWS];
#pragma unroll
    for (int step = 0; step < IN_FLIGHT; ++step) {
      const Index offset = min(start + step * TEAM, p.runs - 1) * (VEC > 1 ? VEC : p.a_strides[2]);
#pragma unroll
      for (int m = 0; m < ROWS; ++m) rows[step][m] = fetch<VEC>(a + row(m) * p.a_strides[1] + offset);
    }
#pragma unroll
    for (int step = 0; step < IN_FLIGHT; ++step) {
#pragma unroll
      for (int i = 0; i < ROWS * COLUMNS; ++i) {
        const auto& run = weights[step][i % COLUMNS];
        Acc sum = 0;
#pragma unroll
        for (int k = 0; k < VEC; ++k) sum += rows[step][i / COLUMNS].get(k) * run.unscaled(k);
        sums[i / COLUMNS][i % COLUMNS] += start + step * TEAM < p.runs ? run.scaled(sum) : 0;
      }
    }
  }

  __shared__ Acc partials[TEAMS][ROWS * COLUMNS][WARPS];
#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS; ++i) {
    const Acc sum = sum_lanes(sums[i / COLUMNS][i % COLUMNS]);
    if (member % 32 == 0) partials[team][i][member / 32] = sum;
  }
  __syncthreads();
  const Index m = first_row + member / COLUMNS, n = first + member % COLUMNS;
  if (member >= ROWS * COLUMNS || n >= p.columns || (TILED && m >= p.rows)) return;
  Acc sum = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) sum += partials[team][member][warp];
  Pack<Index, COORD_RANK> at = {{Index(blockIdx.z)}};
  at[COORD_RANK - 2] = m, at[COORD_RANK - 1] = n;
  apply_epilogue(epilogue, at, splat<1>(sum));
}
