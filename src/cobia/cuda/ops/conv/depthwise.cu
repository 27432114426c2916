// Direct depthwise convolution or, with BACKWARD, its transpose (dgrad). A result's coordinates are
// (n, c, d, h, w), with c moved to the end if CHANNELS_LAST.
//
// MULTIPLIER: how many filters, and so channels of y, each channel of x has. Out: the output's dtype.
#include "program.cuh"
#include "stencil.cuh"

constexpr int TERMS = BACKWARD ? MULTIPLIER : 1;  // Filters that add up to a result.
constexpr int FILTERS = BACKWARD ? IN_VEC : VEC;  // That a thread applies at once, in each of its passes.
constexpr int PASSES = VEC * TERMS / FILTERS;

struct Params {
  Stencil stencil;
  Strides x_strides;
  Index w_strides[4];  // Channel, then each dimension.
};

INLINE Acc weight(const T* w, const Params& p, Index channel, int tap) {
  const Pack<Index, 4> at{{channel, tap / (SIZE[H] * SIZE[W]), tap / SIZE[W] % SIZE[H], tap % SIZE[W]}};
  return widen(w[dot(at, p.w_strides)]);
}

KERNEL(THREADS) depthwise(const T* __restrict__ x, const T* __restrict__ w, Operands epilogue, Params p) {
  pdl_wait();
  Stencil& s = p.stencil;
  s.fix_sizes();
  fix_strides(p.x_strides, s.inputs);
  fix_strides(epilogue.strides[OPERANDS - 1], s.results);

  Stage stage = stage_of_block(s);
  const T* input = stage.load(x, s.input_plane());
  Out* out = static_cast<Out*>(epilogue.data[OPERANDS - 1]);
  Out* results = stage.reserve(out, s.result_plane());
  epilogue.data[OPERANDS - 1] = results;
  stage.wait();

  // Neighbouring threads want neighbouring channels' weights, which lie far apart: the block transposes them once.
  __shared__ Vector<Acc, FILTERS> transposed[CHANNELS_LAST ? TAPS : 1][CHANNELS_LAST ? LANES * PASSES : 1];
  if constexpr (CHANNELS_LAST) {
    const Index first = ThreadCoord(s, blockIdx.x).block_channel * TERMS;
    for (int i = threadIdx.x; i < TAPS * LANES * VEC * TERMS; i += THREADS) {
      const int c = i / TAPS, tap = i % TAPS;
      transposed[tap][c / FILTERS].values[c % FILTERS] = weight(w, p, min(first + c, s.channels * TERMS - 1), tap);
    }
    __syncthreads();
  }

  for_each_tile(s, [&](const Tile& tile) {
    PerResult<Acc> sums = {};
#pragma unroll 1
    for (int pass = 0; pass < PASSES; ++pass) {
      const Index filter = tile.c * TERMS + pass * FILTERS;
      const Tile source = tile.in_channel(BACKWARD ? filter : filter / MULTIPLIER);
      for_each_row([&](Row row) {
        const auto line = row.read(input, p.x_strides, s, source, 0);
        row.for_each_use([&](int d, int h, int first_tap) {
#pragma unroll
          for (int t = 0; t < SIZE[W]; ++t) {
            Vector<Acc, FILTERS> weights;
            if constexpr (CHANNELS_LAST) weights = transposed[first_tap + t][threadIdx.x % LANES * PASSES + pass];
            else weights.values[0] = weight(w, p, filter, first_tap + t);
            for_each_pair(t, [&](int j, int at) {
#pragma unroll
              for (int c = 0; c < FILTERS; ++c) {
                sums[d][h][j][c * VEC / FILTERS] += line(at, c * IN_VEC / FILTERS) * weights.get(c);
              }
            });
          }
        });
      });
    }
    emit(s, tile, sums, [&](Index d, Index h, Index j, const auto& run) {
      using At = Pack<Index, 5>;
      apply_epilogue(epilogue, CHANNELS_LAST ? At{{tile.n, d, h, j, tile.c}} : At{{tile.n, tile.c, d, h, j}}, run);
    });
  });
  stage.store(out, results, s.result_plane());
}
