// A layer's weights, (columns, depth): plain, or quantised as in ops/quantized.py.
//
// Code: the dtype of their data. That is T if they are plain, int8, uint8 for fp8 (e4m3), or int32 for eight int4.
// Scale: the dtype of the scales. HAS_ZERO_POINTS: whether there is an array of those.
// BLOCK_COLUMNS, GROUP: the columns and the depth that share a scale. A GROUP of 0 is all of the depth.
// EVICT_FIRST: whether caches are to drop the data before all else.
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
  Index read_only[3];                        // No kernel that may still be running writes these.

  // Whether loads need not wait for the kernels before this one.
  INLINE bool is_read_only() const { return read_only[0] && read_only[1] && read_only[2]; }
};

INLINE Index group_at(Index k) { return GROUP > 0 ? Index(Unsigned<sizeof k>(k) / (GROUP + !GROUP)) : 0; }

// A block of weights, and how its codes are read.
//
// They become 16-bit floats two at a time and exactly, with no conversion instruction, much as in Kim et al., "Who Says
// Elephants Can't Run". A float whose bits are an integer below 256 is that many times the least subnormal. So one
// multiply-add makes a normal number of it, and takes the zero point away. An fp8 only has its exponent's bias mended.
template <class Half>
struct alignas(4) Block {
  static constexpr bool BFLOAT16 = is_same<Half, bfloat16>;
  static constexpr int FRACTION = BFLOAT16 ? 7 : 10, BIAS = BFLOAT16 ? 127 : 15;
  static constexpr unsigned TWICE = 0x10001, SIGNS = 0x8000 * TWICE;

  Scale stored_scale;
  unsigned short zero_point;

  static INLINE Block at(const Weights& weights, const WeightLayout& layout, Index n, Index group) {
    if constexpr (!QUANTIZED) return {};
    const Pack<Index, 2> block = {{Index(Unsigned<sizeof n>(n) / BLOCK_COLUMNS), group}};
    const int zero_point = HAS_ZERO_POINTS ? weights.zero_points[dot(block, layout.zero_points)] : 0;
    return {weights.scales[dot(block, layout.scales)], (unsigned short)zero_point};
  }

  // The least subnormal times the greatest power of two is 2^(1 - FRACTION), which this makes up for.
  INLINE float scale() const { return widen(stored_scale) * (IS_FP8 ? 1 : 1 << (FRACTION - 1)); }

  // Weights 2 i and 2 i + 1 of those that start at `words`, without their scale.
  INLINE unsigned pair(const unsigned* words, int i) const {
    if constexpr (!QUANTIZED) {
      return words[i];
    } else if constexpr (IS_FP8) {
      const unsigned sign_extended = prmt(words[i / 2], i % 2 ? 0xb3a2 : 0x9180);
      constexpr int SHIFT = FRACTION - 3;
      return times(sign_extended << SHIFT & (SIGNS | (0x7f << SHIFT) * TWICE), BIAS - 7);
    } else if constexpr (IS_INT4) {  // A byte's high nibble stays where it is, and is multiplied by less.
      const unsigned nibbles = words[i / 4] >> (i % 4 / 2 * 8) & (i % 2 ? 0xf0 : 0x0f) * TWICE;
      return times(nibbles, BIAS - i % 2 * 4, negated(HAS_ZERO_POINTS ? zero_point & 15 : 8));
    } else {
      const unsigned plus_128 = prmt(words[i / 2] ^ 0x80808080, i % 2 ? 0x4342 : 0x4140);
      return times(plus_128, BIAS, negated(HAS_ZERO_POINTS ? (zero_point & 255) ^ 128 : 128));
    }
  }

  static INLINE unsigned negated(unsigned code) { return times(code * TWICE | SIGNS, BIAS); }

  // x 2^exponent + addend, in both halves.
  static INLINE unsigned times(unsigned x, int exponent, unsigned addend = SIGNS) {
    return fma_x2<BFLOAT16>(x, ((exponent + BIAS) << FRACTION) * TWICE, addend);
  }
};

// N consecutive weights of a column, in registers. Several must be aligned, and within one block.
// `get` and `pair` give them without their scale.
template <int N, bool = QUANTIZED>
struct WeightRun {
  Vector<Code, N> values;

  static INLINE WeightRun at(const Weights& weights, const WeightLayout& layout, Index n, Index k) {
    return {fetch<N, EVICT_FIRST>(weights.data + (n * layout.data[0] + k))};
  }
  INLINE Wide<Code> get(int i, const Block<bfloat16>&) const { return values.get(i); }
  template <class Half>
  INLINE unsigned pair(int i, const Block<Half>&) const { return values.pairs[i]; }
};

template <int N>
struct WeightRun<N, true> {
  static constexpr int WORDS = (N * BITS + 31) / 32;
  Vector<unsigned, WORDS> words;

  static INLINE WeightRun at(const Weights& weights, const WeightLayout& layout, Index n, Index k) {
    const Code* codes = weights.data + (n * layout.data[0] + k / PER_CODE * (N > PER_CODE ? 1 : layout.data[1]));
    if constexpr (N > 1) return {fetch<WORDS, EVICT_FIRST>(reinterpret_cast<const unsigned*>(codes))};
    else return {{{unsigned(*codes) >> (IS_INT4 ? k % 8 / 2 * 4 + k % 2 * 16 : 0)}}};
  }
  INLINE float get(int i, const Block<bfloat16>& block) const {
    return Vector<bfloat16, 2>{{pair(i / 2, block)}}.get(i % 2);
  }
  template <class Half>
  INLINE unsigned pair(int i, const Block<Half>& block) const { return block.pair(words.values, i); }
};
