// Direct depthwise convolution or, with BACKWARD, its transpose (dgrad). A result's coordinates are
// (n, c, d, h, w), with c moved to the end if CHANNELS_LAST.
#include "program.cuh"
#include "stencil.cuh"

struct Params {
  Stencil stencil;
  Strides x_strides;
  Index w_strides[4];  // Channel, then each dimension.
};

INLINE Acc weight(const T* w, const Params& p, Index channel, int tap) {
  const Pack<Index, 4> at{{channel, tap / (SIZE[H] * SIZE[W]), tap / SIZE[W] % SIZE[H], tap % SIZE[W]}};
  return widen(w[dot(at, p.w_strides)]);
}

KERNEL(THREADS) depthwise(const T* __restrict__ x, const T* __restrict__ w, const Operands epilogue, const Params p) {
  pdl_wait();
  const Stencil& s = p.stencil;
  const ThreadCoord coord(s, blockIdx.x);

  // Neighbouring threads want neighbouring channels' weights, which lie far apart: the block transposes them once.
  __shared__ Vector<Acc, VEC> transposed[CHANNELS_LAST ? TAPS : 1][LANES];
  if constexpr (CHANNELS_LAST) {
    for (int i = threadIdx.x; i < TAPS * LANES * VEC; i += THREADS) {
      const int c = i / TAPS, tap = i % TAPS;
      transposed[tap][c / VEC].values[c % VEC] = weight(w, p, min(coord.block_channel + c, s.channels - 1), tap);
    }
    __syncthreads();
  }
  if (coord.tile >= s.tiles || coord.channel >= s.channels) return;
  const Tile tile(s, coord.tile, coord.channel);

  PerResult<Acc> sums = {};
  for_each_row([&](Row row) {
    const auto line = row.read(x, p.x_strides, s, tile, 0);
    row.for_each_use([&](int d, int h, int first_tap) {
#pragma unroll
      for (int t = 0; t < SIZE[W]; ++t) {
        Vector<Acc, VEC> weights;
        if constexpr (CHANNELS_LAST) weights = transposed[first_tap + t][threadIdx.x % LANES];
        else weights.values[0] = weight(w, p, tile.c, first_tap + t);
        for_each_pair(t, [&](int j, int input) {
#pragma unroll
          for (int c = 0; c < VEC; ++c) sums[d][h][j][c] += line(input, c) * weights.get(c);
        });
      }
    });
  });

  emit(s, tile, sums, [&](Index d, Index h, Index j, const auto& run) {
    using At = Pack<Index, 5>;
    apply_epilogue(epilogue, CHANNELS_LAST ? At{{tile.n, d, h, j, tile.c}} : At{{tile.n, tile.c, d, h, j}}, run);
  });
}
