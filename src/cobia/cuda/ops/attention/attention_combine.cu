// Flash-Decoding's reduction: merges the partials that split-KV blocks left for each row. A team takes four columns.
//
// T: the result's dtype. RANK: how many coordinates a row has. STATISTICS: as in attention.cuh.
#include "online_softmax.cuh"

struct Params {
  Index teams, team_bits, splits, v_dim, partial_size;
  Divisor quads, sizes[RANK];
  Index strides[RANK], column_stride, statistics_strides[RANK];
};

KERNEL(THREADS)
attention_combine(const Real* __restrict__ partials, T* __restrict__ out, Real* statistics, const Params p) {
  pdl_wait();
  const int members = 1 << p.team_bits, member = threadIdx.x & (members - 1);
  const Index team = thread_index() >> p.team_bits;
  Index row = min(team, p.teams - 1);
  const Index column = p.quads.divmod(row) * 4;

  Partial<4> partial;
#pragma unroll 2
  for (Index split = member; split < p.splits; split += members) {
    const Real* place = partials + (row * p.splits + split) * p.partial_size;
    partial.add(*reinterpret_cast<const SoftmaxState*>(place), load<4>(place + SUMS_AT + column));
  }
  partial.all_reduce(members);
  if (member || team >= p.teams) return;

  const auto at = unravel(row, p.sizes);
  if (column == 0) partial.state.save<STATISTICS>(statistics + dot(at, p.statistics_strides));
  out += dot(at, p.strides);
  const auto result = partial.result();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i < p.v_dim) out[(column + i) * p.column_stride] = narrow<T>(result[i]);
  }
}
