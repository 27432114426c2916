// The two GEMMs of attention on tensor cores. A warp has 16 rows of a result, as fragments of 16 x 8: a lane has two
// rows, 8 apart, and two neighbouring columns of each fragment.
//
//   Gemm::nt(dots, left, row, right, first)    dots = left[row:] right[first:].T, of two tiles
//   Gemm::nn(sums, weights, right, first)      sums += weights right[first:], of fragments and a tile
//
// A team is the warps that must call them together, and `row` is its first. They may be asynchronous: registers may be
// touched only after `Gemm::wait<PENDING>(registers...)`, which waits for all GEMMs but the latest PENDING.
//
// WARPGROUPS: whether a team is four warps with neighbouring rows, and not one. On Hopper it then uses wgmma.
#pragma once
#include "attention_tile.cuh"

constexpr int TEAM_ROWS = WARPGROUPS ? 64 : 16;

// How many fragments hold so many columns, among the widths that wgmma is given.
constexpr int fragments_for(int columns) {
  return WARPGROUPS && columns < 32 ? 4 : WARPGROUPS && columns > 224 ? 32 : (columns + 15) / 16 * 2;
}

INLINE int lane() { return threadIdx.x % 32; }

// Broadcast, so that the compiler knows it for uniform.
INLINE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Calls `visit(fragment, element, which of the lane's rows, column)` for the lane's elements of N fragments.
template <int N, class Visit>
INLINE void each_element(Visit visit) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) visit(i / 4, i % 4, i % 4 / 2, i / 4 * 8 + i % 2);
}

// The first of a lane's columns, from which `each_element` counts.
INLINE int lane_column() { return threadIdx.x % 4 * 2; }

INLINE unsigned pair_of(const float* values) {
  Vector<T, 2> pair;
  pair.set(values);
  return bit_cast<Pack<unsigned, sizeof pair / 4>>(pair)[0];
}

// P or dS as a left operand, rounded to T. A step is 32 bytes deep.
template <int N>
struct Weights {
  static constexpr int STEPS = N * sizeof(T) / 4;
  unsigned steps[STEPS][4];

  INLINE explicit Weights(const float (&values)[N][4]) {
#pragma unroll
    for (int i = 0; i < 4 * STEPS; ++i) {
      // A lane's two columns of floats stand in for those that mma expects, 4 apart. `nn` permutes rows to match.
      steps[i / 4][i % 4] = is_16_bit<T> ? pair_of(&values[i / 2][i % 2 * 2])
                                         : __float_as_uint(values[i / 4][i % 2 * 2 + i % 4 / 2]);
    }
  }
};

// Writes the lane's part of row `r` of its two, times `factor`, if `wanted`. The whole warp must call it.
template <int COLUMNS, class Out, int N>
INLINE void store_row(Out* row, bool wanted, const float (&sums)[N][4], int r, float factor) {
#pragma unroll
  for (int c = 0; c < COLUMNS / 8; ++c) {
    const float pair[2] = {sums[c][2 * r] * factor, sums[c][2 * r + 1] * factor};
    if (sizeof(Out) == 4 || c == COLUMNS / 16 * 2) {
      if (wanted) store<2>(row + 8 * c + lane_column(), pair);
    } else if (c % 2) {  // Neighbours trade pairs of two fragments, so that four lanes write a whole sector.
      const float before[2] = {sums[c & ~1][2 * r] * factor, sums[c & ~1][2 * r + 1] * factor};
      const unsigned left = pair_of(before), right = pair_of(pair), is_odd = lane() % 2;
      const unsigned traded = __shfl_xor_sync(~0u, is_odd ? left : right, 1);
      auto* place = reinterpret_cast<Vector<unsigned, 2>*>(row + 8 * (c - 1 + is_odd) + (lane() & 2) * 2);
      if (wanted) *place = {{is_odd ? traded : left, is_odd ? right : traded}};
    }
  }
}

#include "attention_gemm_mma.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "attention_gemm_wgmma.cuh"
#else
template <bool>
struct Gemms : MmaGemms {};
#endif
using Gemm = Gemms<WARPGROUPS>;
