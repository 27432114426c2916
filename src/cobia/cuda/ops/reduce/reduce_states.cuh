// The accumulator of each kind of reduction.
//
// A state starts from the first element of its result (only a variance looks at it), accumulates runs of
// elements in rising order of position, merges with the state of any other elements, and finishes as the result.
//
// KIND: one of `Kind`. Acc: the type that elements are converted to. Position: one that can count them.
// STATISTICS: whether the kernel also gives those of `ReduceWithStatistics`.
#pragma once
#include "folds.cuh"

// In the order of `_STATES` in __init__.py.
enum Kind { SUM, PROD, AMAX, AMIN, L1_NORM, L2_NORM, MAX_NORM, ARGMAX, ARGMIN, VAR, LOGSUMEXP };

// A pairwise reduction, which has less rounding error and latency than a chain.
template <int N, class Combine>
INLINE Acc fold(Pack<Acc, N> values, Combine combine) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    Pack<Acc, N / 2> half;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) half[i] = combine(values[i], values[i + N / 2]);
    return fold(half, combine);
  }
}

template <int N, class Term>
INLINE Acc sum_of(Pack<Acc, N> values, Term term) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = term(values[i]);
  return fold(values, [](Acc a, Acc b) { return a + b; });
}

// Sums, products, extremes and norms: one value.
template <class V>
struct Total {
  V value;

  static INLINE V combine(V a, V b) {
    if constexpr (KIND == PROD) return fn::mul(a, b);
    else if constexpr (KIND == AMAX || KIND == MAX_NORM) return fn::maximum(a, b);
    else if constexpr (KIND == AMIN) return fn::minimum(a, b);
    else return a + b;
  }
  static INLINE Total start(V) {
    return {KIND == AMAX || KIND == AMIN ? worst<V, KIND == AMAX>() : V(KIND == PROD)};
  }
  template <int N>
  INLINE void accumulate(Pack<V, N> values, Position) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (KIND == L1_NORM || KIND == MAX_NORM) values[i] = fn::abs(values[i]);
      if constexpr (KIND == L2_NORM) values[i] *= values[i];
    }
    merge({fold(values, [](V a, V b) { return combine(a, b); })});
  }
  INLINE void merge(const Total& other) { value = combine(value, other.value); }
  INLINE V finish(double divisor) const {
    if constexpr (KIND == L2_NORM) return sqrt(value);
    else if constexpr (KIND == SUM && is_real<V>) return value / V(divisor);
    else return value;
  }
};

// The greatest or least element, and how many equal it.
template <class V>
struct alignas(8) Ties {
  V value, count;

  static INLINE Ties start(V) { return {worst<V, KIND == AMAX>(), 0}; }
  template <int N>
  INLINE void accumulate(Pack<V, N> values, Position) {
    merge({fold(values, [](V a, V b) { return Total<V>::combine(a, b); }), 0});
#pragma unroll
    for (int i = 0; i < N; ++i) count += V(values[i] == value);
  }
  INLINE void merge(const Ties& other) {
    const V best = Total<V>::combine(value, other.value);
    *this = {best, (value == best ? count : 0) + (other.value == best ? other.count : 0)};
  }
  INLINE V finish(double) const { return value; }
};

// The first of the greatest or least elements. If none beats the worst value, that is the one at 0.
template <class V>
struct alignas(8) ArgExtreme {
  V value;
  Position position;

  static INLINE bool beats(V a, V b) { return !(KIND == ARGMAX ? a <= b : a >= b) && b == b; }
  static INLINE ArgExtreme start(V) { return {worst<V, KIND == ARGMAX>(), 0}; }
  template <int N>
  INLINE void accumulate(Pack<V, N> values, Position first) {
    const auto better = [](V a, V b) { return KIND == ARGMAX ? fn::maximum(a, b) : fn::minimum(a, b); };
    const V best = fold(values, better);
    if (!beats(best, value)) return;
    int offset = N - 1;
#pragma unroll
    for (int i = N - 2; i >= 0; --i) offset = values[i] == best || values[i] != values[i] ? i : offset;
    *this = {best, first + offset};
  }
  INLINE void merge(const ArgExtreme& other) {
    if (beats(other.value, value) || (other.position < position && !beats(value, other.value))) *this = other;
  }
  INLINE Position finish(double) const { return position; }
};

// Welford's state, merged by Chan's formula. Elements are shifted by the first, so a large mean costs no digits.
template <class V>
struct alignas(16) Moments {
  V origin, count, mean, m2;

  static INLINE Moments start(V first) { return {first, 0, 0, 0}; }
  template <int N>
  INLINE void accumulate(Pack<V, N> values, Position) {
    const V run_mean = sum_of(values, [&](V x) { return x - origin; }) / N;
    add(N, run_mean, sum_of(values, [&](V x) { return (x - origin - run_mean) * (x - origin - run_mean); }));
  }
  INLINE void merge(const Moments& other) {
    if (other.count > 0) origin = other.origin, add(other.count, other.mean, other.m2);
  }
  INLINE V finish(double divisor) const { return m2 / V(divisor); }

  INLINE void add(V more, V other_mean, V other_m2) {
    const V delta = other_mean - mean, shift = delta * (more / (count + more));
    m2 += other_m2 + delta * count * shift;
    mean += shift;
    count += more;
  }
};

// Online softmax's normaliser: the sum of exp(x - running_max). The max is kept finite, so infinite elements need
// no cases of their own.
template <class V>
struct alignas(8) LogSumExp {
  V running_max, sum;

  static constexpr V LIMIT = V(sizeof(V) == 8 ? 0x1.fffffffffffffp1023 : 0x1.fffffep127);
  // The fast form errs in proportion to its argument, which is to say only in terms too small to count.
  static INLINE V power(V x) { return sizeof(V) == 8 ? exp(x) : __expf(x); }
  static INLINE LogSumExp start(V) { return {-LIMIT, 0}; }
  template <int N>
  INLINE void accumulate(Pack<V, N> values, Position) {
    update_max(min(fold(values, [](V a, V b) { return max(a, b); }), V(LIMIT)));
    sum += sum_of(values, [&](V x) { return power(x - running_max); });
  }
  INLINE void merge(const LogSumExp& other) {
    update_max(other.running_max);
    sum += other.sum * power(other.running_max - running_max);
  }
  INLINE V finish(double) const { return running_max + log(sum); }

  INLINE void update_max(V to) {
    to = max(to, running_max);
    sum *= power(running_max - to);
    running_max = to;
  }
};

template <class V>
INLINE auto state_of_kind() {
  if constexpr (KIND == ARGMAX || KIND == ARGMIN) return ArgExtreme<V>{};
  else if constexpr (KIND == VAR) return Moments<V>{};
  else if constexpr (KIND == LOGSUMEXP) return LogSumExp<V>{};
  else if constexpr ((KIND == AMAX || KIND == AMIN) && STATISTICS) return Ties<V>{};
  else return Total<V>{};
}
using State = decltype(state_of_kind<Acc>());

// They are laid out like the result.
struct Statistics {
  Acc* data[2];
};

// The result at this offset. It stores the statistics.
template <class S>
INLINE auto finish(const S& state, double divisor, const Statistics& statistics, Index offset) {
  const auto result = state.finish(divisor);
  if constexpr (!STATISTICS) return result;
  else if constexpr (KIND == VAR) statistics.data[0][offset] = state.origin, statistics.data[1][offset] = state.mean;
  else if constexpr (KIND == AMAX || KIND == AMIN) statistics.data[0][offset] = 1 / state.count;
  else statistics.data[0][offset] = result;
  return result;
}
