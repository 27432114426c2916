// The GEMMs of attention_fragments.cuh by wgmma, whose fragments are those of mma.sync.
#pragma once
#include "ptx_sm90.cuh"

template <bool ON_WARPGROUPS>
struct Gemms {
  INLINE static void* shared() { return aligned_shared(); }
  INLINE static void publish() { fence_proxy_async(); }

  template <int PENDING, class... Registers>
  INLINE static void wait(Registers&... registers) {
    wgmma_wait_group<PENDING>();
    (fence(registers), ...);
  }

  template <int N, class Left, class Right>
  INLINE static void nt(float (&dots)[N][4], const Left& left, int row, const Right& right, int first = 0) {
    wgmma_fence();
#pragma unroll
    for (int byte = 0; byte < Left::BYTES; byte += 32) {
      wgmma<T>(flat(dots), descriptor<false>(left, row, byte), descriptor<false>(right, first, byte), byte);
    }
    wgmma_commit_group();
  }

  template <int M, int N, class Right>
  INLINE static void nn(float (&sums)[M][4], Weights<N>& weights, const Right& right, int first = 0) {
    fence(sums), fence(weights);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Weights<N>::STEPS; ++k) {
      wgmma<T>(flat(sums), weights.steps[k], descriptor<true>(right, first + 16 * k, 0), true);
    }
    wgmma_commit_group();
  }

 private:
  template <int N>
  INLINE static auto& flat(float (&fragments)[N][4]) { return reinterpret_cast<float(&)[4 * N]>(fragments); }
  template <int N>
  INLINE static void fence(float (&fragments)[N][4]) { fence_registers(flat(fragments)); }
  template <int N>
  INLINE static void fence(Weights<N>& weights) { fence_registers(weights.steps); }

  // It is TRANSPOSED if the sum runs over the rows.
  template <bool TRANSPOSED, class Tile>
  INLINE static Descriptor<TRANSPOSED> descriptor(const Tile& tile, int row, int byte) {
    // In units of 16 bytes: from a panel to the next, and from 8 lines to the next.
    constexpr unsigned long long LEADING = Tile::ROWS * Tile::LINE / 16, STRIDE = 8 * Tile::LINE / 16;
    constexpr unsigned long long SWIZZLE = Tile::LINE == 128 ? 1 : 2;
    const unsigned start = (shared_address(tile.bytes) & 0x3ffff) / 16 + row * (Tile::LINE / 16);
    const unsigned along = byte / Tile::LINE * unsigned(LEADING) + byte % Tile::LINE / 16;
    return {(start + along + unsigned(LEADING << 16)) | STRIDE << 32 | SWIZZLE << 62};
  }
};

template <>
struct Gemms<false> : MmaGemms {};
