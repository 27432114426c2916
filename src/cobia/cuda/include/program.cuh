// What a generated program runs on. The prelude defines
//
//   template <class Accessor> void program(const Accessor& accessor);
//
// which asks its accessor for Accessor::WIDTH elements of each input, computes, and hands the results back.
// Each kernel supplies the accessor that knows where those elements are.
//
// OPERANDS, NUMBERS: how many arrays and run-time numbers the program has, the latter at least 1.
// COORD_RANK: how many coordinates an element has.
// ACCESS[OPERANDS]: how a run of elements along the last coordinate lies in each array.
#pragma once
#include "scalar.cuh"

union Number {
  float as_float32;
  double as_float64;
  int8 as_int8;
  int16 as_int16;
  int as_int32;
  long long as_int64;
  unsigned char as_uint8;
  bool as_bool;
};

struct Operands {
  void* data[OPERANDS];
  Number numbers[NUMBERS];
  Index strides[OPERANDS][COORD_RANK];

  // A run of N elements of operand I, starting at the given coordinates.
  template <int I, class T, int N>
  INLINE void read(const Pack<Index, COORD_RANK>& at, Wide<T>* values) const {
    read_run<ACCESS[I], N>(static_cast<const T*>(data[I]) + dot(at, strides[I]), strides[I][COORD_RANK - 1], values);
  }

  template <int I, class T, int N>
  INLINE void write(const Pack<Index, COORD_RANK>& at, const Wide<T>* values, Index offset = 0) const {
    T* destination = static_cast<T*>(data[I]) + (dot(at, strides[I]) + offset);
    write_run<ACCESS[I], N>(destination, strides[I][COORD_RANK - 1], values);
  }
};

template <class Accessor>
INLINE void program(const Accessor& accessor);

// The accessor of a fused epilogue: a run of results that a kernel has just computed.
template <class Acc, int N>
struct EpilogueAccessor {
  static constexpr int WIDTH = N;
  const Operands& operands;
  Pack<Index, COORD_RANK> at;
  Pack<Acc, N> result, second_result;

  template <int I, class T>
  INLINE Pack<Wide<T>, N> load() const {
    Pack<Wide<T>, N> pack;
    operands.read<I, T, N>(at, pack.values);
    return pack;
  }
  template <int I, class T>
  INLINE void store(const Pack<Wide<T>, N>& pack) const { operands.write<I, T, N>(at, pack.values); }
};

// Apply the epilogue to a run of results, and store them. A gate takes a second run, from the other half.
template <class Acc, int N>
INLINE void apply_epilogue(const Operands& operands, const Pack<Index, COORD_RANK>& at, const Pack<Acc, N>& result,
                           const Pack<Acc, N>& second_result = {}) {
  program(EpilogueAccessor<Acc, N>{operands, at, result, second_result});
}
