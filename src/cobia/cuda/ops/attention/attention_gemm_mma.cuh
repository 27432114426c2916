// The GEMMs of attention_fragments.cuh by ldmatrix and mma.sync.
//
// float32 takes three TF32 products (3xTF32), of the factors' high and low parts. Tensor cores round their sums towards
// zero, so each step's is added outside them, as Ootomo and Yokota do.
#pragma once

// A left operand for one step, 32 bytes deep.
struct MmaStep {
  unsigned high[4], low[4];

  INLINE explicit MmaStep(const unsigned (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Rounded, so that the product of the low parts, which is left out, has no bias.
      high[i] = is_16_bit<T> ? a[i] : (a[i] + 0x1000) & TF32_BITS;
      low[i] = remainder(a[i], high[i]);
    }
  }

  INLINE void multiply(float (&c)[4], const unsigned* b) const {
    if constexpr (is_16_bit<T>) {
      mma_m16n8k16<is_same<T, bfloat16>>(c, high, b);
    } else {
      const unsigned b_low[2] = {remainder(b[0], b[0] & TF32_BITS), remainder(b[1], b[1] & TF32_BITS)};
      float sum[4] = {};
      mma_m16n8k8(sum, low, b);
      mma_m16n8k8(sum, high, b_low);
      mma_m16n8k8(sum, high, b);
#pragma unroll
      for (int i = 0; i < 4; ++i) c[i] += sum[i];
    }
  }

  static constexpr unsigned TF32_BITS = ~0x1fffu;
  INLINE static unsigned remainder(unsigned x, unsigned high) {
    return __float_as_uint(__uint_as_float(x) - __uint_as_float(high));
  }
};

struct MmaGemms {
  INLINE static void* shared() { return dynamic_shared(); }

  // Between the arrival of a thread's copies and the barrier after which GEMMs read them.
  INLINE static void publish() {}

  template <int PENDING, class... Registers>
  INLINE static void wait(Registers&...) {}

  template <int N, class Left, class Right>
  INLINE static void nt(float (&dots)[N][4], const Left& left, int row, const Right& right, int first = 0) {
    const unsigned in_left = Left::place(threadIdx.x / 32 * 16 % TEAM_ROWS + lane() % 16, lane() & 16);
    const unsigned in_right = Right::place(lane() / 16 * 8 + lane() % 8, (lane() & 8) * 2);
    each_element<N>([&](int j, int i, int, int) { dots[j][i] = 0; });
#pragma unroll
    for (int byte = 0; byte < Left::BYTES; byte += 32) {
      unsigned a[4], b[4];
      ldmatrix_x4<false>(a, left.at(in_left, row, byte));
      const MmaStep step(a);
#pragma unroll
      for (int j = 0; j < N; j += 2) {
        ldmatrix_x4<false>(b, right.at(in_right, first + 8 * j, byte));
        step.multiply(dots[j], b);
        step.multiply(dots[j + 1], b + 2);
      }
    }
  }

  template <int M, int N, class Right>
  INLINE static void nn(float (&sums)[M][4], Weights<N>& weights, const Right& right, int first = 0) {
#pragma unroll
    for (int k = 0; k < Weights<N>::STEPS; ++k) {
      const MmaStep step(weights.steps[k]);
#pragma unroll
      for (int c = 0; c < M; c += 2) {
        unsigned b[4];
        if constexpr (is_16_bit<T>) {
          ldmatrix_x4<true>(b, right.at(Right::place(lane() % 16, lane() & 16), first + 16 * k, 16 * c));
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const unsigned place = Right::place(lane_column() + i % 2, lane() / 4 * 4);
            b[i] = *reinterpret_cast<const unsigned*>(right.at(place, first + 8 * k, 32 * (c + i / 2)));
          }
        }
        step.multiply(sums[c], b);
        step.multiply(sums[c + 1], b + 2);
      }
    }
  }
};
