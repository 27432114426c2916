// A layer's weights, (columns, depth): plain, or quantised as in ops/quantized.py.
//
// Code: the dtype of their data. That is T if they are plain, int8, uint8 for fp8 (e4m3), or int32 for eight int4.
// Scale: the dtype of the scales. HAS_ZERO_POINTS: whether there is an array of those.
#pragma once
#include "common.cuh"

constexpr bool IS_INT4 = is_same<Code, int32>, IS_FP8 = is_same<Code, uint8>;
constexpr bool QUANTIZED = IS_INT4 || IS_FP8 || is_same<Code, int8>;
constexpr int BITS = IS_INT4 ? 4 : 8 * sizeof(Code), PER_CODE = IS_INT4 ? 8 : 1;

struct Weights {
  const Code* __restrict__ data;
  const Scale* __restrict__ scales;
  const int8* __restrict__ zero_points;
};

struct WeightLayout {
  Index data[2], scales[2], zero_points[2];  // Strides.
  Divisor block[2];                          // So many weights share a scale.
};

INLINE bool are_all_set(const Index (&flags)[3]) { return flags[0] && flags[1] && flags[2]; }

// Codes become 16-bit floats with no conversion instruction, two at a time and exactly, after Kim et al., "Who Says
// Elephants Can't Run". An integer is put in the significand of BASE, whose last place is worth 1. The bits of an fp8
// are moved into place, which leaves only the exponent's bias to mend.
template <class Half>
struct Decoder {
  static constexpr bool BFLOAT16 = is_same<Half, bfloat16>;
  static constexpr int BASE = BFLOAT16 ? 128 : 1024, FP8_SHIFT = BFLOAT16 ? 4 : 7;
  static constexpr unsigned TWICE = 0x10001, SIGNS = 0x8000 * TWICE;
  static constexpr unsigned ONES = (BFLOAT16 ? 0x3f80 : 0x3c00) * TWICE, BASES = (BFLOAT16 ? 0x4300 : 0x6400) * TWICE;
  static constexpr unsigned FP8_FACTORS = (BFLOAT16 ? 0x7b80 : 0x5c00) * TWICE;  // 2^120 and 2^8.

  unsigned offsets;  // What takes the zero point away, in both halves.

  static INLINE Decoder of(int zero_point) {
    return {narrow<Half>(float(-zero_point - (IS_INT4 ? BASE : 0))).bits * TWICE};
  }

  // Weights 2 i and 2 i + 1 of those that start at `words`, without their scale.
  INLINE unsigned pair(const unsigned* words, int i) const {
    if constexpr (!QUANTIZED) return words[i];
    if constexpr (IS_INT4) return add(and_or(words[i / 4] >> i % 4 * 4, 0xf * TWICE, BASES), offsets);
    const unsigned bytes = prmt(words[i / 2], i % 2 ? 0xb3a2 : 0x9180);  // Each sign-extended to 16 bits.
    if constexpr (IS_FP8) {
      return fma_x2<BFLOAT16>(bytes << FP8_SHIFT & (0x8000 | 0x7f << FP8_SHIFT) * TWICE, FP8_FACTORS, SIGNS);
    }
    // A bfloat16 has room for only seven bits, so the sign bit, which is worth -128, is a second term.
    const unsigned value = add(and_or(bytes, 0x7f * TWICE, BASES), and_or(bytes, 0x80 * TWICE, BASES | SIGNS));
    return HAS_ZERO_POINTS ? add(value, offsets) : value;
  }

  static INLINE unsigned add(unsigned a, unsigned b) { return fma_x2<BFLOAT16>(a, ONES, b); }
};

// What the weights of a block share.
template <class Half>
struct alignas(8) Block {
  float scale;
  Decoder<Half> decoder;

  // The block of column `n` that is the `group`th along the depth.
  static INLINE Block at(const Weights& weights, const WeightLayout& layout, Index n, Index group) {
    const Pack<Index, 2> block = {{layout.block[0].divide(n), group}};
    const int zero_point = HAS_ZERO_POINTS ? weights.zero_points[dot(block, layout.zero_points)] : IS_INT4 ? 8 : 0;
    return {float(widen(weights.scales[dot(block, layout.scales)])), Decoder<Half>::of(zero_point)};
  }
};

// N consecutive weights of column `n`, in registers. Several must be aligned, and within one block.
template <int N, bool = QUANTIZED>
struct WeightRun {
  Vector<Code, N> values;

  static INLINE WeightRun at(const Weights& weights, const WeightLayout& layout, Index n, Index k) {
    return {fetch<N>(weights.data + n * layout.data[0] + k)};
  }
  INLINE Wide<Code> unscaled(int i) const { return values.get(i); }
  template <class V>
  INLINE V scaled(V value) const { return value; }
};

template <int N>
struct WeightRun<N, true> {
  static constexpr int WORDS = (N * BITS + 31) / 32;
  Vector<unsigned, WORDS> words;
  Block<bfloat16> block;

  static INLINE WeightRun at(const Weights& weights, const WeightLayout& layout, Index n, Index k) {
    const Code* codes = weights.data + n * layout.data[0] + k / PER_CODE * (N > 1 ? 1 : layout.data[1]);
    const auto block = Block<bfloat16>::at(weights, layout, n, layout.block[1].divide(k));
    if constexpr (N > 1) return {fetch<WORDS>(reinterpret_cast<const unsigned*>(codes)), block};
    else return {{{unsigned(*codes) >> (IS_INT4 ? k % 8 / 2 * 4 + k % 2 * 16 : 0)}}, block};
  }
  INLINE float unscaled(int i) const { return Vector<bfloat16, 2>{{block.decoder.pair(words.values, i / 2)}}.get(i % 2); }
  template <class V>
  INLINE V scaled(V value) const { return value * block.scale; }
};
