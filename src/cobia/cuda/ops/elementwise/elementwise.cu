// Runs a program over broadcast operands, in the order in which the output lies in memory.
//
// VEC: elements in a run. RUNS: runs a thread, all loaded before any is used.
// STACK: the coordinate along which a thread's runs are neighbours, or -1 if they follow the block's.
// SHARED[OPERANDS]: the array does not vary along that coordinate, so one load serves all the runs.
// ROW: elements of a run that differ only in the last coordinate. The others follow the one before it.
// SPAN[OPERANDS]: if not 0, a run picks from so many neighbours, by STEP within a row and by ROW_STEP.
// RAGGED: a run may end in the next row. All are read as if they did: a warp that branched would wait for memory twice.
// PIECE[OPERANDS]: if not 0, the array's ragged rows are contiguous, and one load takes so many elements.
// INNER: how many of the last coordinates span a box that is no smaller than a run.
#include "program.cuh"

constexpr int LAST = COORD_RANK - 1;

struct Params {
  Index count, height;  // With STACK, `count` and `sizes` are of stacks, and `height` is the true size.
  Divisor sizes[COORD_RANK];
};

// The neighbours that a run picks from, if it is reversed, repeated or swapped in pairs. They take one access, and
// then the compiler renames the registers.
template <int I, class T>
struct Window {
  static constexpr int N = SPAN[I];
  static constexpr int LOW =
      (STEP[I] < 0 ? STEP[I] * (ROW - 1) : 0) + (ROW_STEP[I] < 0 ? ROW_STEP[I] * (VEC / ROW - 1) : 0);
  Vector<T, N> neighbours;

  INLINE void read(const Operands& operands, const Pack<Index, COORD_RANK>& at) {
    const T* source = static_cast<const T*>(operands.data[I]) + (dot(at, operands.strides[I]) + LOW);
    // A plan knows how a view's first element is aligned, but here that is not the lowest.
    if (reinterpret_cast<unsigned long long>(source) % alignof(Vector<T, N>) == 0) {
      neighbours = fetch<N>(source);
    } else {
      Vector<T, N, false> elements;
#pragma unroll
      for (int i = 0; i < N; ++i) elements.values[i] = source[i];
      neighbours = fetch<N>(elements.values);
    }
  }

  INLINE Wide<T> get(int i) const { return neighbours.get(i % ROW * STEP[I] + i / ROW * ROW_STEP[I] - LOW); }
};

template <int N, int COUNT>
struct Runs {
  static constexpr int WIDTH = N * COUNT;
  const Operands& operands;
  const Params& p;
  Index first, last;  // Where the thread's first run starts, and where the last of all runs does.

  INLINE Index start(int run) const { return STACK < 0 ? first + run * THREADS * N : first; }

  INLINE bool exists(int run) const {
    if constexpr (STACK < 0) return start(run) <= last;
    else return unravel(first, p.sizes)[STACK] * COUNT + run < p.height;
  }

  // The coordinates of an element. A run that does not exist gets another's: a redundant load is cheaper
  // than a branch.
  INLINE Pack<Index, COORD_RANK> place(int run, int i = 0) const {
    auto at = unravel(min(start(run), last) + i, p.sizes);
    if constexpr (STACK >= 0) at[STACK] = min(at[STACK] * COUNT + run, p.height - 1);
    return at;
  }

  template <int I, class T>
  INLINE void read_from_two_rows(int run, Wide<T>* values) const {
    const T* data = static_cast<const T*>(operands.data[I]);
    const Index head = dot(place(run), operands.strides[I]), tail = dot(place(run, N - 1), operands.strides[I]);
    const TwoRows<N> rows = {head, tail, operands.strides[I][LAST], p.sizes[LAST].value - place(run)[LAST]};
    if constexpr (ACCESS[I] == SPLAT) {
      const Wide<T> own = widen(data[head]), next = widen(data[tail]);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = rows.is_in_first(i) ? own : next;
    } else if constexpr (PIECE[I] && !is_same<T, iota>) {
#pragma unroll
      for (int i = 0; i < N; i += PIECE[I]) {
        read_run<VECTOR, PIECE[I]>((rows.is_in_first(i) ? data + head : data + (tail - (N - 1))) + i, 1, values + i);
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = widen(data[rows.offset(i)]);
    }
  }

  // Rows are shorter than a run, which still lies in at most two boxes of the INNER last coordinates. So each element
  // needs only those.
  template <int I, class T>
  INLINE void read_from_two_boxes(int run, Wide<T>* values) const {
    constexpr int OUTER = COORD_RANK - INNER;
    const Index* strides = operands.strides[I];
    auto head = place(run), tail = place(run, N - 1);
    Index before = 0, box = 1;
#pragma unroll
    for (int d = OUTER; d < COORD_RANK; ++d) {
      before = before * p.sizes[d].value + head[d], box *= p.sizes[d].value;
      head[d] = tail[d] = 0;
    }
    const Index own = dot(head, strides), next = dot(tail, strides);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool is_next = before + i >= box;
      Index n = before + i - (is_next ? box : 0), offset = is_next ? next : own;
#pragma unroll
      for (int d = LAST; d > OUTER; --d) offset += p.sizes[d].divmod(n) * strides[d];
      values[i] = widen(static_cast<const T*>(operands.data[I])[offset + n * strides[OUTER]]);
    }
  }

  template <int I, class T>
  INLINE void read(int run, Wide<T>* values) const {
    const T* data = static_cast<const T*>(operands.data[I]);
    const Index* strides = operands.strides[I];
    if constexpr (ACCESS[I] == FLAT) {
      read_run<FLAT, N>(data + min(start(run), last), 1, values);
    } else if constexpr (ACCESS[I] == SCATTERED && ROW < N) {
      const T* source = data + dot(place(run), strides);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = widen(source[i % ROW * strides[LAST] + i / ROW * strides[LAST - 1]]);
    } else if constexpr (ACCESS[I] == SCATTERED) {
      read_from_two_boxes<I, T>(run, values);
    } else if constexpr (RAGGED && N > 1) {
      read_from_two_rows<I, T>(run, values);
    } else {
      operands.read<I, T, N>(place(run), values);
    }
  }

  template <int I, class T>
  INLINE Pack<Wide<T>, WIDTH> load() const {
    constexpr int LOADED = SHARED[I] ? 1 : COUNT;
    Pack<Wide<T>, WIDTH> pack;
    if constexpr (SPAN[I] && N == VEC) {
      Window<I, T> windows[LOADED];  // No load moves above a branch, so none is unpacked before the last.
#pragma unroll
      for (int run = 0; run < LOADED; ++run) windows[run].read(operands, place(run));
#pragma unroll
      for (int i = 0; i < LOADED * N; ++i) pack[i] = windows[i / N].get(i % N);
    } else {
#pragma unroll
      for (int run = 0; run < LOADED; ++run) read<I, T>(run, pack.values + run * N);
    }
#pragma unroll
    for (int i = LOADED * N; i < WIDTH; ++i) pack[i] = pack[i % N];
    return pack;
  }

  template <int I, class T>
  INLINE void store(const Pack<Wide<T>, WIDTH>& pack) const {
#pragma unroll
    for (int run = 0; run < COUNT; ++run) {
      if (!exists(run)) return;
      const Wide<T>* values = pack.values + run * N;
      if constexpr (ACCESS[I] == FLAT) ::store<N>(static_cast<T*>(operands.data[I]) + start(run), values);
      else operands.write<I, T, N>(place(run), values);
    }
  }
};

KERNEL(THREADS) elementwise(const Operands operands, const Params p) {
  pdl_wait();
  const Index whole = p.count / VEC * VEC;
  const Index first = run_start<THREADS, (STACK < 0 ? RUNS : 1), VEC>(0);
  if (first < whole) program(Runs<VEC, RUNS>{operands, p, first, whole - VEC});
  if constexpr (VEC > 1 && STACK < 0 && ROW == VEC) {
    const Index leftover = whole + Index(threadIdx.x);
    if (blockIdx.x == 0 && leftover < p.count) program(Runs<1, 1>{operands, p, leftover, leftover});
  }
}
