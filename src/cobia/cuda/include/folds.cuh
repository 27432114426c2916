// The ways in which a program reduces values, each with its identity.
#pragma once
#include "lanes.cuh"
#include "scalar.cuh"

// The value that every other beats or ties with, in a search for the greatest or for the least.
template <class V, bool GREATEST>
INLINE V worst() {
  if constexpr (is_real<V>) return GREATEST ? -infinity<V>() : infinity<V>();
  else if constexpr (is_unsigned<V>) return GREATEST ? V(0) : V(255);
  else return V((1ull << (8 * sizeof(V) - 1)) - !GREATEST);
}

namespace folds {

struct sum {
  template <class V> static INLINE V identity() { return 0; }
  template <class V> static INLINE V combine(V a, V b) { return a + b; }
};
struct prod {
  template <class V> static INLINE V identity() { return 1; }
  template <class V> static INLINE V combine(V a, V b) { return fn::mul(a, b); }
};
struct amax {
  template <class V> static INLINE V identity() { return worst<V, true>(); }
  template <class V> static INLINE V combine(V a, V b) { return fn::maximum(a, b); }
};
struct amin {
  template <class V> static INLINE V identity() { return worst<V, false>(); }
  template <class V> static INLINE V combine(V a, V b) { return fn::minimum(a, b); }
};

}  // namespace folds

template <class Fold, int HIGH = 32, int LOW = 1, class V>
INLINE V fold_lanes(V value) { return reduce_lanes<HIGH, LOW>(value, [](V a, V b) { return Fold::combine(a, b); }); }
