// GEMV for a few rows, times a layer's weights. It is bound by reading those once, so each thread has many loads of
// them in flight. Quantised ones are unpacked in registers. An element's coordinates are (m, n).
//
// T: the dtype. ROWS: of the result. TEAM: threads that share the sums of COLUMNS columns.
// VEC: elements a load. IN_FLIGHT: loads of each column that a thread issues before it uses one.
// ONE_PASS: those are all that it has, so no address need stay in a register.
// RAGGED: a sum ends within a warp's loads.
// TILED: there are more rows, or a batch. The grid's y and z then cover those, and the batch is a coordinate too.
// HALVES: the epilogue takes a column from each half of the result. TENSOR_CORES: they do the arithmetic.
#include "gemv_sums.cuh"
#include "program.cuh"

constexpr int PARTS = TEAM / 32 * Sums::PARTS, TEAMS = THREADS / TEAM;
constexpr int WIDTH = COLUMNS / (HALVES ? 2 : 1);  // Of a team's part of the output.

struct Params {
  Index width, runs;  // `runs` is the length of a sum, in loads.
  Index rows, a_strides[3];
  WeightLayout layout;
};

// Left to itself the compiler saves registers by issuing the loads one by one.
KERNEL(THREADS, 512 / THREADS)
gemv(const T* __restrict__ a, const Weights b, const Operands epilogue, const Params p) {
  const int member = threadIdx.x % TEAM, team = threadIdx.x / TEAM;
  const Index first = (Index(blockIdx.x) * TEAMS + team) * WIDTH;
  const Index first_row = TILED ? Index(blockIdx.y) * ROWS : 0;
  if (TILED) a += Index(blockIdx.z) * p.a_strides[0];
  // A redundant load is cheaper than a branch.
  const auto row = [&](int m) { return TILED ? min(first_row + m, p.rows - 1) : Index(m); };
  const auto column = [&](int n) { return min(first + n % WIDTH, p.width - 1) + n / WIDTH * p.width; };

  pdl_launch_dependents();
  if (!p.layout.is_read_only()) pdl_wait();

  // The thread that finishes a result applies the scale of a whole column.
  float scales[2] = {1, 1};
  if constexpr (QUANTIZED && GROUP == 0) {
#pragma unroll
    for (int half = 0; half < COLUMNS / WIDTH; ++half) {
      if (p.runs) scales[half] = Block<Sums::Half>::at(b, p.layout, column(half * WIDTH + member % WIDTH), 0).scale();
    }
  }

  const auto depth = [&](Index run) { return min(run + member, p.runs - 1) * VEC; };
  Sums::Step weights[IN_FLIGHT];
  if (ONE_PASS || p.runs) {
#pragma unroll
    for (int step = 0; step < IN_FLIGHT; ++step) weights[step].fetch(b, p.layout, column, depth(step * TEAM));
  }
  pdl_wait();

  Sums sums;
  for (Index start = 0; ONE_PASS ? start == 0 : start < p.runs; start += IN_FLIGHT * TEAM) {
    Vector<T, VEC> rows[IN_FLIGHT][ROWS];
#pragma unroll
    for (int step = 0; step < IN_FLIGHT; ++step) {
      const Index offset = depth(start + step * TEAM) * (VEC > 1 ? 1 : p.a_strides[2]);
#pragma unroll
      for (int m = 0; m < ROWS; ++m) rows[step][m] = fetch<VEC>(a + row(m) * p.a_strides[1] + offset);
    }
#pragma unroll
    for (int step = 0; step < IN_FLIGHT; ++step) {
      const Index run = start + step * TEAM, next = run + IN_FLIGHT * TEAM;
      if (run + member / 32 * 32 >= p.runs) break;  // Whole warps.
      sums.add(rows[step], weights[step], !RAGGED || run + member < p.runs);
      if (!ONE_PASS && next < p.runs) weights[step].fetch(b, p.layout, column, depth(next));
    }
  }

  __shared__ Vector<Acc, PARTS> partials[TEAMS][ROWS][COLUMNS];
#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS; ++i) {
    sums.store(i / COLUMNS, i % COLUMNS, partials[team][i / COLUMNS][i % COLUMNS].values + member / 32 * Sums::PARTS);
  }
  __syncthreads();
  const Index m = first_row + member / WIDTH, n = first + member % WIDTH;
  if (member >= ROWS * WIDTH || n >= p.width || (TILED && m >= p.rows)) return;
  const auto total = [&](int half) {
    const auto& parts = partials[team][member / WIDTH][half * WIDTH + member % WIDTH];
    Acc terms[4] = {};  // Four short chains of additions.
#pragma unroll
    for (int i = 0; i < PARTS; ++i) terms[i % 4] += parts.get(i);
    return splat<1>(((terms[0] + terms[1]) + (terms[2] + terms[3])) * scales[half]);
  };
  Pack<Index, COORD_RANK> at = {{Index(blockIdx.z)}};
  at[COORD_RANK - 2] = m, at[COORD_RANK - 1] = n;
  apply_epilogue(epilogue, at, total(0), total(HALVES));
}
