// Top-k for a small k, in one pass over a row and a second over a small part of it.
//
// The row's runs are dealt out to groups, and the first pass finds each group's best run. A threshold that k of those
// pass is passed by all of the result, which therefore lies in their groups. The second pass gathers what passes
// there, as a rule few more than k entries, and these are ranked by counting.
//
// TEAM: threads a row, a warp or all of the block. OWN: a thread's groups. VEC: elements in a run.
// PEELS: rows are not aligned, so their first and last runs may be partial. LARGEST: as in `Rows`.
// CAPACITY: how many entries can be gathered, at least 2 k.
#include "scalar.cuh"
#include "topk.cuh"

constexpr int TEAMS = THREADS / TEAM, GROUPS = TEAM * OWN, IN_FLIGHT = VEC * sizeof(T) < 8 ? 8 : 4;
using Value = Wide<T>;

struct Params {
  Divisor depth;  // Runs in a group.
  int index_bits;
};

INLINE void sync_team() {
  if constexpr (TEAM == 32) __syncwarp();
  else __syncthreads();
}

INLINE int count_in_team(bool holds) {
  if constexpr (TEAM == 32) return __popc(__ballot_sync(~0u, holds));
  else return __syncthreads_count(holds);
}

// NaN is the greatest value.
template <class V>
INLINE V better(V a, V b) {
  if constexpr (LARGEST) return fn::maximum(a, b);
  else if constexpr (is_real<V>) return fmin(a, b);
  else return fn::minimum(a, b);
}

// A row, in runs that are aligned in memory.
struct Runs {
  const Row& row;
  int length, shift;  // The first run starts so many elements before the row.

  INLINE int count() const { return (length + shift + VEC - 1) / VEC; }
  INLINE int start(int run) const { return run * VEC - shift; }

  // A partial run repeats the element at the row's end.
  INLINE Vector<T, VEC> read(int run) const {
    if (!PEELS || (start(run) >= 0 && start(run) + VEC <= length)) return fetch<VEC>(row.address(start(run)));
    Vector<T, VEC, false> elements;
#pragma unroll
    for (int i = 0; i < VEC; ++i) elements.values[i] = row.element(min(max(start(run) + i, 0), length - 1));
    return bit_cast<Vector<T, VEC>>(elements);
  }

  // Its best key, at its last index.
  INLINE Entry summary(const Vector<T, VEC>& elements, int run) const {
    Value best = elements.get(0);
#pragma unroll
    for (int i = 1; i < VEC; ++i) best = better(best, elements.get(i));
    return row.entry(narrow<T>(best), start(run) + VEC - 1);
  }
};

// Binary search, bit by bit, for an entry that at least k of the groups' best do not exceed, and few more.
INLINE Entry find_threshold(const Pack<Entry, OWN>& best, int k, int index_bits) {
  Entry threshold = {(Word(1) << index_bits) - 1, ALL};
  for (Entry bit = {0, TOP}; bit.key | bit.index;) {
    const Entry trial = {threshold.index ^ bit.index, threshold.key ^ bit.key};
    int count = 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) count += count_in_team(!(trial < best[i]));
    if (count >= k) threshold = trial;
    if (count >= k && count <= k + k / 8 + 4) break;
    bit = {bit.key == 1 ? Word(1) << (index_bits - 1) : bit.index >> 1, bit.key >> 1};
  }
  return threshold;
}

struct Gathered {
  Entry entries[CAPACITY], kth;
  short groups[CAPACITY];
  int group_count, entry_count;
};

KERNEL(THREADS, (PEELS ? 1024 : 2048) / THREADS) topk_select(const Rows rows, const Params p) {
  pdl_wait();
  __shared__ Gathered of_teams[TEAMS];
  Gathered& gathered = of_teams[threadIdx.x / TEAM];
  const Index number = Index(blockIdx.x) * TEAMS + Index(threadIdx.x / TEAM);
  if (number >= rows.count) return;
  const int member = threadIdx.x % TEAM, k = rows.k;
  const Row row(rows, number);
  const Runs runs = {row, int(rows.length), PEELS ? -elements_to_alignment<VEC>(row.address(0)) & (VEC - 1) : 0};

  auto best = splat<OWN>(sentinel());
  for (int first = member; first < runs.count(); first += IN_FLIGHT * TEAM) {
    Vector<T, VEC> batch[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      if (first + i * TEAM < runs.count()) batch[i] = runs.read(first + i * TEAM);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      if (first + i * TEAM >= runs.count()) break;
      const Entry entry = runs.summary(batch[i], first + i * TEAM);
      if (entry < best[i % OWN]) best[i % OWN] = entry;
    }
  }

  if (member == 0) gathered.group_count = gathered.entry_count = 0;
  sync_team();
  Entry threshold = find_threshold(best, k, p.index_bits);
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    if (!(threshold < best[i])) gathered.groups[atomicAdd(&gathered.group_count, 1)] = i * TEAM + member;
  }
  sync_team();

  // If more pass than there is room for, the kth of those that found room is a tighter threshold.
  for (;;) {
    const Value bound = widen(row.value(threshold));
    for (int item = member; item < gathered.group_count * p.depth.value; item += TEAM) {
      Index group = item;
      const int level = p.depth.divmod(group), run = level * GROUPS + gathered.groups[group];
      if (run >= runs.count()) continue;
      const auto elements = runs.read(run);
#pragma unroll
      for (int i = 0; i < VEC; ++i) {
        if (LARGEST ? elements.get(i) < bound : elements.get(i) > bound) continue;  // Cheaper than a key.
        const Entry entry = row.entry(narrow<T>(elements.get(i)), runs.start(run) + i);
        if (threshold < entry || (PEELS && entry.index >= runs.length)) continue;
        if (const int place = atomicAdd(&gathered.entry_count, 1); place < CAPACITY) gathered.entries[place] = entry;
      }
    }
    sync_team();

    const bool is_complete = gathered.entry_count <= CAPACITY;
    const int count = min(gathered.entry_count, CAPACITY);
    for (int place = member; place < count; place += TEAM) {
      const Entry entry = gathered.entries[place];
      int rank = 0;
#pragma unroll 8
      for (int other = 0; other < count; ++other) rank += gathered.entries[other] < entry;
      if (is_complete && rank < k) row.emit(rank, entry);
      if (rank == k - 1) gathered.kth = entry;
    }
    if (is_complete) return;
    sync_team();
    threshold = gathered.kth;
    if (member == 0) gathered.entry_count = 0;
    sync_team();
  }
}
