// Storing values that depend only on their place in row-major order. Each thread makes one run.
//
// T: the output's type. VEC: elements in a run. RANK: dimensions. IS_FLAT: it is contiguous and aligned.
#pragma once
#include "common.cuh"

struct Layout {
  Index count;
  Divisor sizes[RANK];
  Index strides[RANK];

  INLINE void write(T* out, Index first, const Pack<Wide<T>, VEC>& values) const {
    if (IS_FLAT && first + VEC <= count) return store(out + first, values);
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      if (first + i < count) out[dot(unravel(first + i, sizes), strides)] = narrow<T>(values[i]);
    }
  }
};
