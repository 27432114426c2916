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
// They become 16-bit floats with no conversion instruction, two at a time and exactly, after Kim et al., "Who Says
// Elephants Can't Run". An integer is put in the significand of BASE, whose last place is worth 1. The bits of an fp8
// are moved into place, which leaves only the exponent's bias to mend.
template <class Half>
struct alignas(4) Block {
  static constexpr bool BFLOAT16 = is_same<Half, bfloat16>;
  static constexpr int FP8_SHIFT = BFLOAT16 ? 4 : 7;
  static constexpr unsigned BASE = BFLOAT16 ? 0x4300 : 0x6400, SIGN = 0x8000, ONE = BFLOAT16 ? 0x3f80 : 0x3c00;
  static constexpr unsigned FP8_FACTOR = BFLOAT16 ? 0x7b80 : 0x5c00;  // 2^120 and 2^8.
  static constexpr unsigned TWICE = 0x10001;

  Scale stored_scale;
  unsigned short zero_point;

  static INLINE Block at(const Weights& weights, const WeightLayout& layout, Index n, Index group) {
    if constexpr (!QUANTIZED) return {};
    const Pack<Index, 2> block = {{Index(Unsigned<sizeof n>(n) / BLOCK_COLUMNS), group}};
    const int zero_point = HAS_ZERO_POINTS ? weights.zero_points[dot(block, layout.zero_points)] : 0;
    return {weights.scales[dot(block, layout.scales)], (unsigned short)zero_point};
  }

  INLINE float scale() const { return widen(stored_scale); }

  // Weights 2 i and 2 i + 1 of those that start at `words`, without their scale.
  INLINE unsigned pair(const unsigned* words, int i) const {
    if constexpr (!QUANTIZED) return words[i];
    if constexpr (IS_INT4) return add(offset_pair(words, i), offset_bits() * TWICE);
    const unsigned bytes = prmt(words[i / 2], i % 2 ? 0xb3a2 : 0x9180);  // Each sign-extended to 16 bits.
    if constexpr (IS_FP8) {
      return fma_x2<BFLOAT16>(bytes << FP8_SHIFT & (SIGN | 0x7f << FP8_SHIFT) * TWICE, FP8_FACTOR * TWICE, SIGN * TWICE);
    }
    // A bfloat16 has room for only seven bits, so the sign bit, which is worth -128, is a second term.
    const unsigned value = add(and_or(bytes, 0x7f * TWICE, BASE * TWICE), and_or(bytes, 0x80 * TWICE, (SIGN | BASE) * TWICE));
    return HAS_ZERO_POINTS ? add(value, narrow<Half>(-float(short(zero_point))).bits * TWICE) : value;
  }

  // In int4, those weights are `offset_pair` plus `offset`.
  static INLINE unsigned offset_pair(const unsigned* words, int i) {
    return and_or(words[i / 4] >> i % 4 * 4, 0xf * TWICE, BASE * TWICE);
  }
  INLINE unsigned short offset_bits() const { return SIGN | BASE | (HAS_ZERO_POINTS ? zero_point & 15 : 8); }
  INLINE float offset() const { return widen(Half{offset_bits()}); }

  static INLINE unsigned add(unsigned a, unsigned b) { return fma_x2<BFLOAT16>(a, ONE * TWICE, b); }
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
    const Code* codes = weights.data + (n * layout.data[0] + k / PER_CODE * (N > 1 ? 1 : layout.data[1]));
    if constexpr (N > 1) return {fetch<WORDS, EVICT_FIRST>(reinterpret_cast<const unsigned*>(codes))};
    else return {{{unsigned(*codes) >> (IS_INT4 ? k % 8 / 2 * 4 + k % 2 * 16 : 0)}}};
  }
  INLINE float get(int i, const Block<bfloat16>& block) const {
    return Vector<bfloat16, 2>{{pair(i / 2, block)}}.get(i % 2);
  }
  template <class Half>
  INLINE unsigned pair(int i, const Block<Half>& block) const { return block.pair(words.values, i); }
};
