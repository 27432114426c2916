// An epilogue for several runs at once, whose stores wait until all are computed. With no store between them, the
// loads of a residual overlap, and those of a bias merge.
//
// Out: the output's dtype. Its runs must be aligned vectors.
#pragma once
#include "program.cuh"

template <int N>
struct DeferredStore : EpilogueAccessor<float, N> {
  Vector<Out, N>& kept;

  template <int, class>
  INLINE void store(const Pack<Wide<Out>, N>& values) const { kept.set(values.values); }
};

// The runs follow one another along the coordinate DIM, from `at` on. Only those before `end` exist, but 0 always does.
template <int DIM, int N, int COUNT>
INLINE void apply_epilogue_along(const Operands& operands, const Pack<Index, COORD_RANK>& at, Index end,
                                 const Pack<Pack<float, N>, COUNT>& runs) {
  Vector<Out, N> outputs[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    auto own = at;
    own[DIM] = at[DIM] + i < end ? at[DIM] + i : 0;
    program(DeferredStore<N>{{operands, own, runs[i]}, outputs[i]});
  }
  const Index* strides = operands.strides[OPERANDS - 1];
  Out* target = static_cast<Out*>(operands.data[OPERANDS - 1]) + dot(at, strides);
#pragma unroll
  for (int i = 0; i < COUNT; ++i, target += strides[DIM]) {
    if (at[DIM] + i < end) *reinterpret_cast<Vector<Out, N>*>(target) = outputs[i];
  }
}
