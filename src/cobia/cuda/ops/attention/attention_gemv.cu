// Decoding in float32, where memory is the limit: matrix-vector products on CUDA cores, straight from global memory.
//
// A team of LANES lanes takes one key at a time, in runs of four columns, and keeps an online softmax for each of the
// block's ROWS rows. The teams' partials meet in shared memory. Rows are dense and aligned.
//
// RUNS: how many a lane has, of a key and of a value. BATCH: how many keys a team has in flight.
#include "attention.cuh"
#include "attention_dropout.cuh"
#include "lanes.cuh"

constexpr int TEAMS = THREADS / LANES, KEYS = TEAMS * BATCH, COLUMNS = 4 * LANES * RUNS;
using Share = Pack<float, 4 * RUNS>;

// The lane's share of a row of so many columns, and zeros beyond them.
INLINE Share share_of(const T* row, Index columns) {
  Share share;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const int column = 4 * (run * LANES + threadIdx.x % LANES);
    const auto values = column < columns ? load<4>(row + column) : splat<4>(0.f);
#pragma unroll
    for (int i = 0; i < 4; ++i) share[4 * run + i] = values[i];
  }
  return share;
}

INLINE float team_dot(const Share& a, const Share& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4 * RUNS; ++i) sum += a[i] * b[i];
  return sum_lanes<LANES>(sum);
}

KERNEL(THREADS, 2)
attention_gemv(const Operands operands, const Params p, const float scale, const DropoutParams drop) {
  pdl_wait();
  __shared__ SoftmaxState states[TEAMS][ROWS];
  __shared__ Vector<float, 4> sums[TEAMS][ROWS][COLUMNS / 4];
  const Block<ROWS, COLUMNS, KEYS> block(operands, p);
  const Dropout dropout(block, drop);
  const int team = threadIdx.x / LANES, member = threadIdx.x % LANES;
  const Span keys = block.keys();

  Share queries[ROWS];
  Partial<4 * RUNS> partials[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) queries[r] = share_of(block.q + block.offset(r, p.q), p.qk_dim);

#pragma unroll 1
  for (Index first = keys.first; first < keys.end; first += KEYS) {
    Share k[BATCH], v[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH; ++j) {
      const Index key = min(first + j * TEAMS + team, keys.end - 1);
      k[j] = share_of(block.k + key * p.k.row, p.qk_dim);
      v[j] = share_of(block.v + key * p.v.row, p.v_dim);
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const Span visible = block.visible_keys(r);
      float scores[BATCH], batch_max = -infinity<float>();
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const float score = __fmul_rn(team_dot(queries[r], k[j]), scale);
        scores[j] = block.masked(score, first + j * TEAMS + team, visible, block.offset(r, p.mask));
        batch_max = max(batch_max, scores[j]);
      }
      auto& [state, own] = partials[r];
      const float factor = state.update_max(batch_max);
#pragma unroll
      for (int i = 0; i < 4 * RUNS; ++i) own[i] *= factor;
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const Index key = first + j * TEAMS + team;
        float weight = exp_shifted(scores[j], safe_max(state.row_max));
        state.row_sum += weight;
        if (DROPOUT) weight *= dropout.draw(r, key & ~Index(7)) >> key % 8 & 1 ? dropout.scale : 0;
#pragma unroll
        for (int i = 0; i < 4 * RUNS; ++i) own[i] += weight * v[j][i];
      }
    }
  }

#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    if (member == 0) states[team][r] = partials[r].state;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) sums[team][r][run * LANES + member].set(&partials[r].sums[4 * run]);
  }
  __syncthreads();
  const int row = threadIdx.x / (COLUMNS / 4), quad = threadIdx.x % (COLUMNS / 4);
  static_assert(ROWS * COLUMNS / 4 <= THREADS);
  if (row >= ROWS || !block.is_live(row)) return;
  Partial<4> total;
#pragma unroll 4
  for (int each = 0; each < TEAMS; ++each) total.add(states[each][row], unpack(sums[each][row][quad]));
  block.store_output<4>(row, 4 * quad, total);
}
