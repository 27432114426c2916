// A gather's cotangent as shares: one for each choice of indices, each a row of values with one target.
//
// The lookup's box is that of the shares, without the rows.
// PADDED: the index `padding` has no share.
#pragma once
#include "lookup.cuh"

// Offsets in the cotangent and in the result, of the row's first value.
struct alignas(2 * sizeof(Index)) Share {
  Index source, target;
};

constexpr Index NOWHERE = Index(~0ull >> (65 - 8 * sizeof(Index)));  // The greatest, so it sorts last.

struct Shares {
  Lookup lookup;
  Index count, padding;
  Index source_strides[RANK], target_strides[RANK], index_strides[INDICES];

  INLINE Share find(const IndexArrays& arrays, Index n) const {
    const auto at = unravel(n, lookup.sizes);
    Pack<Index, INDICES> picked;
    const bool valid = lookup.check(lookup.read(arrays, at), picked.values);
    if (!valid || (PADDED && picked[0] == padding)) return {0, NOWHERE};
    return {dot(at, source_strides), dot(at, target_strides) + dot(picked, index_strides)};
  }
};
