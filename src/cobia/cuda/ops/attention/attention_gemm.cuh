// The two GEMMs of attention on tensor cores, by mma.sync or wgmma. A team is the warps that must call them together.
// They may be asynchronous: their registers may be touched only after `Gemm::wait<PENDING>(registers...)`, which waits
// for all GEMMs but the latest PENDING.
//
// In float32 each is six products of planes (BF16x6), which leaves out only what is below a float's last place. Tensor
// cores round their sums towards zero, so the small products come first, and running sums are kept outside them, as
// Ootomo and Yokota do.
//
// WARPGROUPS: whether a team is four warps with neighbouring rows, and not one. On Hopper it then uses wgmma.
#pragma once
#include "attention_fragments.cuh"

constexpr int TEAM_ROWS = WARPGROUPS ? 64 : 16;

// A last tile with no more than this is multiplied at this length. A class token leaves such a tail.
constexpr int short_tile(int whole) { return whole > 32 ? 16 : whole; }

#include "attention_gemm_mma.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "attention_gemm_wgmma.cuh"
#else
template <bool>
struct Instructions : Mma {};
#endif
using Gemm = Instructions<WARPGROUPS>;

// How many fragments hold so many columns. There is no wgmma of 240.
constexpr int fragments_for(int columns) { return columns > 224 ? 32 : (columns + 15) / 16 * 2; }

// Calls `multiply(left plane, right plane, whether it is not the first)` for each product, the smallest first.
template <class Multiply>
INLINE void each_product(Multiply multiply) {
  Gemm::begin();
#pragma unroll
  for (int order = PLANES - 1; order >= 0; --order) {
#pragma unroll
    for (int left = 0; left <= order; ++left) multiply(left, order - left, order < PLANES - 1 || left > 0);
  }
  Gemm::commit();
}

// dots = left[row:] right[first:].T, where `row` is the team's first.
template <int N, class Left, class Right>
INLINE void gemm_nt(float (&dots)[N][4], const Left& left, int row, const Right& right, int first = 0) {
  each_product([&](int left_plane, int right_plane, bool accumulate) {
    Gemm::nt(dots, left, left_plane, row, right, right_plane, first, accumulate);
  });
}

// sums += weights right[first:]. In float32 it takes 64 columns at a time, from fragment FROM on.
template <int FROM = 0, int M, int N, class Right>
INLINE void gemm_nn(float (&sums)[M][4], Weights<N>& weights, const Right& right, int first = 0) {
  if constexpr (PLANES == 1) {
    Gemm::fence(sums, weights);
    each_product([&](int, int, bool) { Gemm::nn(sums, weights.planes[0], right, 0, first, 0, true); });
  } else if constexpr (FROM < M) {
    constexpr int COUNT = M - FROM < 8 ? M - FROM : 8;
    float tile_sums[COUNT][4];
    Gemm::fence(weights);
    each_product([&](int left_plane, int right_plane, bool accumulate) {
      Gemm::nn(tile_sums, weights.planes[left_plane], right, right_plane, first, 16 * FROM, accumulate);
    });
    Gemm::wait<0>(tile_sums, weights);
    each_element<COUNT>([&](int j, int i, int, int) { sums[FROM + j][i] += tile_sums[j][i]; });
    gemm_nn<FROM + COUNT>(sums, weights, right, first);
  }
}
