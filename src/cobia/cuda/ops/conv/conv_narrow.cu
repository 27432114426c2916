// Direct convolution to a few channels, such as a decoder's last. Tensor cores would spend a whole tile on them,
// though it is bound by reading the image. A result's coordinates are (n, channel, spatial...).
//
// OUTPUTS: the result's channels. VEC: channels of the image in a load. TEAM: threads that share PIXELS sums.
#include "conv.cuh"
#include "lanes.cuh"
#include "program.cuh"

using Acc = Wide<T>;

struct Params {
  Index pixels, depth;
  Patches patches;
  Index filter_stride, tap_strides[RANK + 1];
};

KERNEL(THREADS) conv_narrow(const T* image, const T* filter, const Operands epilogue, const Params p) {
  pdl_wait();
  const int member = threadIdx.x % TEAM;
  const Index first = (Index(blockIdx.x) * (THREADS / TEAM) + Index(threadIdx.x / TEAM)) * PIXELS;
  Patches::Part patches[PIXELS];
#pragma unroll
  for (int i = 0; i < PIXELS; ++i) {  // Pixels beyond the last repeat it, and are never stored.
    patches[i] = p.patches.patch<false>(unravel(min(first + i, p.pixels - 1), p.patches.pixels), 0);
  }

  Acc sums[PIXELS][OUTPUTS] = {};
  for (Index term = member * VEC; term < p.depth; term += TEAM * VEC) {
    const auto at = unravel(term, p.patches.taps);
    const auto tap = p.patches.tap(at);
    Vector<T, VEC> values[PIXELS] = {};
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) {
      if (Index offset; p.patches.locate<false>(patches[i], tap, offset)) values[i] = fetch<VEC>(image + offset);
    }
#pragma unroll
    for (int channel = 0; channel < OUTPUTS; ++channel) {
      const auto weights = load<VEC>(filter + channel * p.filter_stride + dot(at, p.tap_strides));
#pragma unroll
      for (int i = 0; i < PIXELS * VEC; ++i) sums[i / VEC][channel] += values[i / VEC].get(i % VEC) * weights[i % VEC];
    }
  }

  // Every member gets every sum, and keeps those that it will store.
  constexpr int SUMS = PIXELS * OUTPUTS;
  Acc kept[(SUMS + TEAM - 1) / TEAM] = {};
#pragma unroll
  for (int i = 0; i < SUMS; ++i) {
    const Acc sum = sum_lanes<TEAM>(sums[i / OUTPUTS][i % OUTPUTS]);
    if (i % TEAM == member) kept[i / TEAM] = sum;
  }
#pragma unroll
  for (int slot = 0; slot * TEAM < SUMS; ++slot) {
    const int i = slot * TEAM + member;
    if (i >= SUMS || first + i / OUTPUTS >= p.pixels) return;
    apply_epilogue(epilogue, p.patches.coordinates(first + i / OUTPUTS, i % OUTPUTS), splat<1>(kept[slot]));
  }
}
