// A scatter-add, such as a gather's gradient, is made of updates: one for each choice of indices, each a row with one
// target.
//
// The lookup's box is that of the updates, without the rows.
// PADDED: the index `padding` has no update.
#pragma once
#include "lookup.cuh"

// Offsets in the values and in the result, of the row's first value.
struct alignas(2 * sizeof(Index)) Update {
  Index source, target;
};

constexpr Index NO_TARGET = Index(~0ull >> (65 - 8 * sizeof(Index)));  // The greatest, so it sorts last.

struct Updates {
  Lookup lookup;
  Index count, padding;
  Index source_strides[RANK], target_strides[RANK], index_strides[INDICES];

  INLINE Update find(const IndexArrays& arrays, Index n) const {
    const auto at = unravel(n, lookup.sizes);
    Pack<Index, INDICES> picked;
    const bool valid = lookup.check(lookup.read(arrays, at), picked.values);
    const bool skipped = !valid || (PADDED && picked[0] == padding);
    return {dot(at, source_strides), skipped ? NO_TARGET : dot(at, target_strides) + dot(picked, index_strides)};
  }
};
