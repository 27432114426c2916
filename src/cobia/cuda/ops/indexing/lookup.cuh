// Reading and checking the index arrays at one position of their box.
//
// Int: their type. INDICES: how many there are. RANK: the box's. WRAPS: negative ones count from the end.
#pragma once
#include "common.cuh"

struct IndexArrays {
  const Int* data[INDICES];
};

struct Lookup {
  BadIndex* report;
  Divisor sizes[RANK];
  Index extents[INDICES];
  Index strides[INDICES][RANK];

  INLINE Pack<Int, INDICES> read(const IndexArrays& arrays, const Pack<Index, RANK>& at) const {
    Pack<Int, INDICES> given;
#pragma unroll
    for (int k = 0; k < INDICES; ++k) given[k] = arrays.data[k][dot(at, strides[k])];
    return given;
  }

  // Whether all are in range. `picked` gets them, counted from the front.
  INLINE bool check(const Pack<Int, INDICES>& given, Index* picked) const {
    bool valid = true;
#pragma unroll
    for (int k = 0; k < INDICES; ++k) {
      const long long index = given[k] + (WRAPS && given[k] < 0 ? (long long)extents[k] : 0);
      picked[k] = Index(index);
      if ((unsigned long long)index >= (unsigned long long)extents[k]) {
        *report = BadIndex{{extents[k], given[k]}};
        valid = false;
      }
    }
    return valid;
  }
};
