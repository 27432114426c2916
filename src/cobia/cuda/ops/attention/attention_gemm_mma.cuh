// The products of attention_gemm.cuh by ldmatrix and mma.sync.
#pragma once

struct Mma {
  INLINE static void* shared() { return dynamic_shared(); }

  // Between a thread's writes to tiles and the barrier after which GEMMs read them.
  INLINE static void publish() {}

  INLINE static void begin() {}
  INLINE static void commit() {}
  template <class... Registers>
  INLINE static void fence(Registers&...) {}
  template <int PENDING, class... Registers>
  INLINE static void wait(Registers&...) {}

  template <int N, class Left, class Right>
  INLINE static void nt(float (&dots)[N][4], const Left& left, int left_plane, int row, const Right& right,
                        int right_plane, int first, bool accumulate) {
    const unsigned in_left = Left::place(threadIdx.x / 32 * 16 % TEAM_ROWS + lane() % 16, lane() & 16);
    const unsigned in_right = Right::place(lane() / 16 * 8 + lane() % 8, (lane() & 8) * 2);
    if (!accumulate) clear(dots);
#pragma unroll
    for (int byte = 0; byte < Left::BYTES; byte += 32) {
      unsigned a[4];
      ldmatrix_x4<false>(a, left.at(in_left, left_plane, row, byte));
#pragma unroll
      for (int j = 0; j < N; j += 2) multiply<false>(dots + j, a, right.at(in_right, right_plane, first + 8 * j, byte));
    }
  }

  template <int M, int STEPS, class Right>
  INLINE static void nn(float (&sums)[M][4], const unsigned (&steps)[STEPS][4], const Right& right, int plane,
                        int first, int byte, bool accumulate) {
    const unsigned in_right = Right::place(lane() % 16, lane() & 16);
    if (!accumulate) clear(sums);
#pragma unroll
    for (int k = 0; k < STEPS; ++k) {
#pragma unroll
      for (int j = 0; j < M; j += 2) {
        multiply<true>(sums + j, steps[k], right.at(in_right, plane, first + 16 * k, byte + 16 * j));
      }
    }
  }

 private:
  template <int N>
  INLINE static void clear(float (&fragments)[N][4]) {
    each_element<N>([&](int j, int i, int, int) { fragments[j][i] = 0; });
  }

  // Adds to two fragments.
  template <bool TRANSPOSED>
  INLINE static void multiply(float (*fragments)[4], const unsigned (&a)[4], const void* row) {
    unsigned b[4];
    ldmatrix_x4<TRANSPOSED>(b, row);
    mma_m16n8k16<!is_same<T, float16>>(fragments[0], a, b);
    mma_m16n8k16<!is_same<T, float16>>(fragments[1], a, b + 2);
  }
};
