// What the two ways of combining updates share. The result holds its initial values.
//
// T, Out: the types of the values and the result. REDUCTION: how they combine.
// COLUMN_RANK: a row's coordinates. VEC: values in a run, which is what a thread takes of a row.
#pragma once
#include "scalar.cuh"
#include "updates.cuh"

enum Reduction { SUM, PROD, AMAX, AMIN };
using Acc = Wide<Out>;

struct Rows {
  Divisor runs, sizes[COLUMN_RANK];
  Index source_strides[COLUMN_RANK], target_strides[COLUMN_RANK];
};

INLINE Acc combine(Acc a, Acc b) {
  if constexpr (REDUCTION == SUM) return fn::add(a, b);
  else if constexpr (REDUCTION == PROD) return fn::mul(a, b);
  else return REDUCTION == AMAX ? fn::maximum(a, b) : fn::minimum(a, b);
}
