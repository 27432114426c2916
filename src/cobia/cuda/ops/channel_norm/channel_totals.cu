// Merges partial states (moments by Chan's formula) into the tables, a team to a group. With no PARTS, each element
// is a part.
//
// In the backward pass, further blocks have a team for each channel, and sum the parameters' gradients.
#include "channel_norm.cuh"

constexpr int BATCH = 4;    // Loads in flight.
constexpr int CHUNK = 256;  // Batches that are merged apart, since one long chain would lose digits.

struct Params {
  Divisor groups, parts;
  Index width;  // Channels in a group.
  Index group_blocks;
  Divisor group_team, channel_team;  // Their sizes, which divide THREADS.
};

template <class S>
INLINE S state_of(const Arrays& a, Index sample, Index channel, Index part) {
  if constexpr (PARTS >= 0) {
    return a.at<PARTS, S>(sample, channel)[part];
  } else {
    const Acc x = widen(a.at<X, T>(sample, channel)[a.offset<X>(part)]);
    if constexpr (is_same<S, Moments>) {
      return {1, x, 0};
    } else {
      const Acc dy = widen(a.at<DY, T>(sample, channel)[a.offset<DY>(part)]);
      return {dy, dy * ((x - *a.at<MEAN>(sample, channel)) * *a.at<RSTD>(sample, channel))};
    }
  }
}

struct Team {
  Index index, member, size;

  INLINE Team(Index block, const Divisor& of_size) : index(threadIdx.x), size(of_size.value) {
    member = of_size.divmod(index);
    index += block * (THREADS / size);
  }

  // Merges `state(line, part)` over all parts of so many lines, and gives each member the result.
  template <class Function>
  INLINE State total(const Arrays& a, const Params& p, Index lines, Function state) const {
    __shared__ State matrix[THREADS];
    const Index count = a.positions ? lines * p.parts.value : 0;
    State sum = {}, chunk = {};
    for (Index first = member, batches = 1; first < count; first += BATCH * size, ++batches) {
      State batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        Index line = min(first + i * size, count - 1);
        const Index part = p.parts.divmod(line);
        batch[i] = state(line, part);
      }
#pragma unroll
      for (int i = 1; i < BATCH; ++i) batch[0].merge(first + i * size < count ? batch[i] : State{});
      chunk.merge(batch[0]);
      if (batches % CHUNK == 0) sum.merge(chunk), chunk = {};
    }
    sum.merge(chunk);
    const int teams = THREADS / size, column = index % teams;
    matrix[member * teams + column] = sum;
    merge_rows(matrix, size, teams);
    return matrix[column];
  }
};

INLINE void total_groups(const Arrays& a, const Params& p) {
  const Team team(blockIdx.x, p.group_team);
  Index sample = team.index;
  const Index first = p.groups.divmod(sample) * p.width, width = sample < a.samples ? p.width : 0;
  const State total = team.total(a, p, width, [&](Index line, Index part) {
    return state_of<State>(a, sample, first + line, part).weighted(Entries{a, sample, first + line}.get<WEIGHT>());
  });
  for (Index channel = first + team.member; channel < first + width; channel += team.size) {
    set_tables(a, Entries{a, sample, channel}, total);
  }
}

template <class S>
INLINE void total_channels(const Arrays& a, const Params& p) {
  if constexpr (is_same<S, Sums>) {
    const Team team(Index(blockIdx.x) - p.group_blocks, p.channel_team);
    const Index channel = team.index;
    const S total = team.total(a, p, channel < a.channels ? a.samples : 0, [&](Index sample, Index part) {
      return state_of<S>(a, sample, channel, part);
    });
    if (channel < a.channels && !team.member) set_parameter_gradients({a, 0, channel}, total);
  }
}

KERNEL(THREADS) channel_totals(const Arrays a, const Params p) {
  pdl_wait();
  if (blockIdx.x < p.group_blocks) total_groups(a, p);
  else total_channels<State>(a, p);
}
