// What the kernels of top-k share. They sort entries, of which no two are equal, so every order is stable.
//
// T: the dtype. OUTER: dimensions besides the row's. WIDE: whether keys or indices need 64 bits.
#pragma once
#include "common.cuh"

using uint64 = unsigned long long;

template <bool> struct Unsigned { using Type = unsigned; };
template <> struct Unsigned<true> { using Type = uint64; };
using Word = Unsigned<WIDE>::Type;

struct alignas(2 * sizeof(Word)) Entry {
  Word index, key;

  INLINE bool operator<(const Entry& other) const {
    if constexpr (WIDE) return key < other.key || (key == other.key && index < other.index);
    else return (uint64(key) << 32 | index) < (uint64(other.key) << 32 | other.index);
  }
};

INLINE Entry sentinel() { return {~Word(0), ~Word(0)}; }

// An unsigned integer that orders as `x` does, with the two zeros equal and every NaN the greatest.
template <class V>
INLINE Word key_of(V x) {
  constexpr Word SIGN = Word(1) << (8 * sizeof(V) - 1), ALL = SIGN | (SIGN - 1);
  if constexpr (is_real<V>) {
    const Word bits = sizeof(V) == 8 ? Word(__double_as_longlong(x + 0)) : __float_as_uint(x + 0);
    return x != x ? ALL : bits ^ (bits & SIGN ? ALL : SIGN);
  } else {
    return sizeof(V) == 1 ? Word(x) : (Word(x) ^ SIGN) & ALL;
  }
}

struct Rows {
  const T* x;
  T* values;
  int64* indices;
  Entry* workspace;
  Index count, length, k, largest;
  Divisor outer[OUTER];
  Index strides[3][OUTER + 1];  // Of the three arrays. The last is along the row.
};

class Row {
 public:
  INLINE Row(const Rows& rows, Index row) : rows(rows), at(unravel(row, rows.outer)) {}

  INLINE T element(Index index) const { return rows.x[offset(0, index)]; }
  INLINE Entry entry(T element, Index index) const {
    return {Word(index), key_of(widen(element)) ^ -Word(rows.largest)};
  }
  // A key has lost the sign of a zero, so the value is read again.
  INLINE void emit(Index rank, const Entry& entry) const {
    rows.values[offset(1, rank)] = element(Index(entry.index));
    rows.indices[offset(2, rank)] = entry.index;
  }

 private:
  const Rows& rows;
  const Pack<Index, OUTER> at;

  INLINE Index offset(int array, Index i) const {
    return dot(at, rows.strides[array]) + i * rows.strides[array][OUTER];
  }
};

// Sorted lists in the workspace, row by row. Each has the first k entries of `span` elements, or all of them.
struct Lists {
  Index start, span;
  Divisor count, capacity;  // A row's lists, and the entries that each has room for.

  INLINE Index size(const Rows& rows, Index list) const {
    return list < count.value ? min(rows.length - list * span, capacity.value) : 0;
  }
  INLINE Entry* entries(const Rows& rows, Index row, Index list) const {
    return rows.workspace + start + (row * count.value + list) * capacity.value;
  }
  // A row's only list is the result.
  INLINE void put(const Rows& rows, Index row, Index list, Index rank, const Entry& entry) const {
    if (count.value == 1) Row(rows, row).emit(rank, entry);
    else entries(rows, row, list)[rank] = entry;
  }
};
