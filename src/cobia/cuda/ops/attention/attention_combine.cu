// Joins the parts that blocks left for each row of an attention. A team of lanes takes four columns.
//
// T: the result's dtype. RANK: how many coordinates a row has. STATISTICS: as in attention.cuh.
#include "softmax_parts.cuh"

struct Params {
  Index teams, team_bits, splits, width, part_size;
  Divisor quads, sizes[RANK];
  Index strides[RANK], column_stride, statistics_strides[RANK];
};

KERNEL(THREADS)
attention_combine(const Real* __restrict__ parts, T* __restrict__ out, Real* statistics, const Params p) {
  pdl_wait();
  const int members = 1 << p.team_bits, member = threadIdx.x & (members - 1);
  const Index team = thread_index() >> p.team_bits;
  Index row = min(team, p.teams - 1);
  const Index column = p.quads.peel(row) * 4;

  Part<4> part;
#pragma unroll 2
  for (Index split = member; split < p.splits; split += members) {
    const Real* place = parts + (row * p.splits + split) * p.part_size;
    part.add(*reinterpret_cast<const Norm*>(place), load<4>(place + SUMS_AT + column));
  }
  for (int apart = 1; apart < members; apart *= 2) {
    const auto swap = [&](Real value) { return __shfl_xor_sync(~0u, value, apart); };
    Pack<Real, 4> sums;
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = swap(part.sums[i]);
    part.add({swap(part.norm.peak), swap(part.norm.total)}, sums);
  }
  if (member || team >= p.teams) return;

  const auto at = unravel(row, p.sizes);
  if (column == 0) part.norm.save<STATISTICS>(statistics + dot(at, p.statistics_strides));
  out += dot(at, p.strides);
  const auto result = part.result();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i < p.width) out[(column + i) * p.column_stride] = narrow<T>(result[i]);
  }
}
