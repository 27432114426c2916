// The products of attention_gemm.cuh by wgmma, whose fragments are those of mma.sync.
#pragma once
#include "ptx_sm90.cuh"

template <bool ON_WARPGROUPS>
struct Instructions {
  INLINE static void* shared() { return aligned_shared(); }
  INLINE static void publish() { fence_proxy_async(); }
  INLINE static void begin() { wgmma_fence(); }
  INLINE static void commit() { wgmma_commit_group(); }

  template <class... Registers>
  INLINE static void fence(Registers&... registers) { (pin(registers), ...); }

  template <int PENDING, class... Registers>
  INLINE static void wait(Registers&... registers) {
    wgmma_wait_group<PENDING>();
    fence(registers...);
  }

  template <int N, class Left, class Right>
  INLINE static void nt(float (&dots)[N][4], const Left& left, int left_plane, int row, const Right& right,
                        int right_plane, int first, bool accumulate) {
#pragma unroll
    for (int byte = 0; byte < Left::BYTES; byte += 32) {
      const auto a = descriptor<false>(left, left_plane, row, byte);
      multiply(dots, a, descriptor<false>(right, right_plane, first, byte), accumulate || byte);
    }
  }

  template <int M, int STEPS, class Right>
  INLINE static void nn(float (&sums)[M][4], const unsigned (&steps)[STEPS][4], const Right& right, int plane,
                        int first, int byte, bool accumulate) {
#pragma unroll
    for (int k = 0; k < STEPS; ++k) {
      multiply(sums, steps[k], descriptor<true>(right, plane, first + 16 * k, byte), accumulate || k);
    }
  }

 private:
  template <int N>
  INLINE static auto& flat(float (&fragments)[N][4]) { return reinterpret_cast<float(&)[4 * N]>(fragments); }

  template <int N>
  INLINE static void pin(float (&fragments)[N][4]) { fence_registers(flat(fragments)); }
  template <int N>
  INLINE static void pin(Weights<N>& weights) {
#pragma unroll
    for (auto& plane : weights.planes) fence_registers(plane);
  }

  template <int N, class A, class B>
  INLINE static void multiply(float (&fragments)[N][4], const A& a, B b, bool accumulate) {
    if constexpr (is_same<T, float16>) wgmma<float16>(flat(fragments), a, b, accumulate);
    else wgmma<bfloat16>(flat(fragments), a, b, accumulate);
  }

  // It is TRANSPOSED if the sum runs over the rows.
  template <bool TRANSPOSED, class Tile>
  INLINE static Descriptor<TRANSPOSED> descriptor(const Tile& tile, int plane, int row, int byte) {
    // In units of 16 bytes: from a panel to the next, and from 8 lines to the next.
    constexpr unsigned LEADING = Tile::ROWS * Tile::LINE / 16;
    constexpr unsigned long long STRIDE = 8 * Tile::LINE / 16, SWIZZLE = Tile::LINE == 128 ? 1 : 2;
    const unsigned start = (shared_address(tile.bytes) & 0x3ffff) / 16 + row * (Tile::LINE / 16);
    const unsigned along = plane * Tile::PLANE / 16 + byte / Tile::LINE * LEADING + byte % Tile::LINE / 16;
    return {(start + along + (LEADING << 16)) | STRIDE << 32 | SWIZZLE << 62};
  }
};

template <>
struct Instructions<false> : Mma {};
