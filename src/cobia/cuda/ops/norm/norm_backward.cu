// The gradient of `row_norm`, in one pass over memory. Teams take rows in a grid-stride loop, and accumulate the
// parameters' gradients in registers. Each block writes one partial sum of those, for a reduction to finish.
//
// DY, X, MEAN, RSTD, WEIGHT, DX, D_WEIGHT, D_BIAS: the operands' positions, -1 for those that are absent.
// Parameter, ABOUT_MEAN, CENTER: as in row_norm.cu. BLOCKS: how many an SM should hold.
#include "rows.cuh"

constexpr int SLOTS = REG_RUNS ? REG_RUNS : 1;

struct Inputs {
  Row row;
  Fragment<X> x;
  Fragment<DY> dy;
  Acc mean, rstd;

  INLINE Inputs(const Params& p, Index index)
      : row(p, index), x(row), dy(row), mean(*row.start<MEAN, Acc>()), rstd(*row.start<RSTD, Acc>()) {}
};

// Adds up the teams' sums, and writes them as this block's partial sum of operand A.
template <int A>
INLINE void write_partial(const Params& p, const Pack<Acc, VEC> (&sums)[SLOTS]) {
  if constexpr (A >= 0) {
    __shared__ Acc partials[TEAMS][TEAM * VEC + 1];
    Acc* part = static_cast<Acc*>(p.data[A]) + Index(blockIdx.x) * p.runs * VEC;
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < VEC; ++i) partials[team()][member() * VEC + i] = sums[slot][i];
      __syncthreads();
      for (int i = threadIdx.x; i < TEAM * VEC && slot * TEAM * VEC + i < p.runs * VEC; i += THREADS) {
        Acc sum = 0;
        for (int each = 0; each < TEAMS; ++each) sum += partials[each][i];
        part[slot * TEAM * VEC + i] = sum;
      }
    }
  }
}

KERNEL(THREADS, BLOCKS) norm_backward(const Params p) {
  pdl_wait();
  const Index stride = Index(gridDim.x) * TEAMS;
  const Fragment<WEIGHT, Parameter> weight(Row(p, 0), 1);
  const Acc per_element = 1 / Row(p, 0).length();
  Pack<Acc, VEC> d_weight[SLOTS] = {}, d_bias[SLOTS] = {};

  Inputs next(p, first_row());
  for (Index index = first_row(); index - team() < p.rows; index += stride) {
    const Inputs now = next;
    next = Inputs(p, index + stride);  // In flight while this row is reduced.
    const Row& row = now.row;
    const auto deviation = [&](At at) { return (ABOUT_MEAN ? now.x[at] - now.mean : now.x[at]) * now.rstd; };
    const auto normalized = [&](At at) { return CENTER ? deviation(at) : now.x[at] * now.rstd; };
    const auto scaled = [&](At at) { return now.dy[at] * weight[at]; };

    const auto product = [&](At at) { return scaled(at) * normalized(at); };
    Pack<Acc, 2> sums = {};
    if constexpr (CENTER) sums = row.sums(scaled, product);
    else sums[1] = row.sum(product);
    const Acc mean_term = sums[0] * per_element, variance_term = sums[1] * per_element;
    row.write<DX>([&](At at) { return (scaled(at) - mean_term - deviation(at) * variance_term) * now.rstd; });
    if ((D_WEIGHT >= 0 || D_BIAS >= 0) && row.exists) {
      row.for_each([&](At at) {
        d_weight[at.slot][at.i] += now.dy[at] * normalized(at);
        d_bias[at.slot][at.i] += now.dy[at];
      });
    }
    if constexpr (TEAM > 32 || !ALONG) __syncthreads();  // The next sums take the place of these.
  }
  write_partial<D_WEIGHT>(p, d_weight);
  write_partial<D_BIAS>(p, d_bias);
}
