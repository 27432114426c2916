// What a generated program runs on. The prelude defines
//
//   template <class Site> void program(const Site& site);
//
// which asks its site for Site::WIDTH elements of each input, computes, and hands the results back.
// Each kernel brings the site that knows where those elements are.
//
// OPERANDS, NUMBERS: how many arrays and run-time numbers the program has, the latter at least 1.
// SITE_RANK: how many coordinates an element has.
// ACCESS[OPERANDS]: how a run of elements along the last coordinate lies in each array.
#pragma once
#include "scalar.cuh"

union Number {
  float as_float32;
  double as_float64;
  int as_int32;
  long long as_int64;
  unsigned char as_uint8;
  bool as_bool;
};

struct Operands {
  void* data[OPERANDS];
  Number numbers[NUMBERS];
  Index strides[OPERANDS][SITE_RANK];

  // A run of N elements of operand I, starting at the given coordinates.
  template <int I, class T, int N>
  INLINE void read(const Pack<Index, SITE_RANK>& at, Wide<T>* values) const {
    const T* source = static_cast<const T*>(data[I]) + dot(at, strides[I]);
    if constexpr (ACCESS[I] == FLAT || ACCESS[I] == VECTOR) {
      const auto vector = fetch<N>(source);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = vector.get(i);
    } else {
      const Index step = ACCESS[I] == SPLAT ? 0 : strides[I][SITE_RANK - 1];
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = widen(source[i * step]);
    }
  }

  template <int I, class T, int N>
  INLINE void write(const Pack<Index, SITE_RANK>& at, const Wide<T>* values) const {
    T* destination = static_cast<T*>(data[I]) + dot(at, strides[I]);
    if constexpr (ACCESS[I] == FLAT || ACCESS[I] == VECTOR) {
      store<N>(destination, values);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) destination[i * strides[I][SITE_RANK - 1]] = narrow<T>(values[i]);
    }
  }
};

template <class Site>
INLINE void program(const Site& site);

// The site of an epilogue: a run of results that a kernel has just computed.
template <class Acc, int N>
struct Finished {
  static constexpr int WIDTH = N;
  const Operands& operands;
  Pack<Index, SITE_RANK> at;
  Pack<Acc, N> result;

  template <int I, class T>
  INLINE Pack<Wide<T>, N> load() const {
    Pack<Wide<T>, N> pack;
    operands.read<I, T, N>(at, pack.values);
    return pack;
  }
  template <int I, class T>
  INLINE void store(const Pack<Wide<T>, N>& pack) const { operands.write<I, T, N>(at, pack.values); }
};

// Apply the epilogue to a run of results, and store them.
template <class Acc, int N>
INLINE void finish(const Operands& operands, const Pack<Index, SITE_RANK>& at, const Pack<Acc, N>& result) {
  program(Finished<Acc, N>{operands, at, result});
}
