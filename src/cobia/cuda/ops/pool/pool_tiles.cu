// Pooling with small sliding windows or, with BACKWARD, its gradient, which gathers and so needs no atomics.
//
// MAX: the kind. An average's divisor must be the same for all windows.
// HAS_ARGMAX: whether there is an array of each maximum's tap, written forwards and read backwards.
#include "stencil.cuh"

constexpr int NO_TAP = 255;

struct Params {
  void* data[2 + HAS_ARGMAX];  // The input; then the argmax and the result backwards, the other way round forwards.
  Stencil stencil;
  Index divisor;
  Strides input_strides, result_strides, argmax_strides;
};

// The first tap of a result's window that is inside the image. It wins if nothing beats minus infinity.
INLINE int first_tap_inside(const Stencil& s, const Tile& tile, const int (&result)[3]) {
  int tap = 0;
  bool found = true;
#pragma unroll
  for (int d = 0; d < 3; ++d) {
    const Index start = tile.origin[d] + source(d, result[d], 0);
    const int skipped = PADDING[d] && start < 0 ? int(DILATION[d] - 1 - start) / DILATION[d] : 0;
    found &= DILATION[d] == 1 || start + skipped * DILATION[d] < s.inputs[d];
    tap = tap * SIZE[d] + skipped;
  }
  return found ? tap : NO_TAP;
}

KERNEL(THREADS) pool_tiles(const Params p) {
  pdl_wait();
  const Stencil& s = p.stencil;
  const ThreadCoord coord(s, blockIdx.x);
  if (coord.tile >= s.tiles || coord.channel >= s.channels) return;
  const Tile tile(s, coord.tile, coord.channel);
  const T* input = static_cast<const T*>(p.data[0]);
  T* result = static_cast<T*>(p.data[BACKWARD ? 1 + HAS_ARGMAX : 1]);
  uint8* argmax = static_cast<uint8*>(p.data[BACKWARD ? 1 : 1 + HAS_ARGMAX]);

  const Acc identity = MAX && !BACKWARD ? -infinity<Acc>() : 0;
  PerResult<Acc> pooled;
  PerResult<int> best;
  for_each_result([&](int d, int h, int w) {
    pooled[d][h][w] = splat<VEC>(identity);
    if constexpr (HAS_ARGMAX && !BACKWARD) best[d][h][w] = splat<VEC>(first_tap_inside(s, tile, {d, h, w}));
  });

  for_each_row([&](Row row) {
    const auto line = row.read(input, p.input_strides, s, tile, identity);
    const auto argmax_line = row.read<MAX && BACKWARD>(argmax, p.argmax_strides, s, tile, NO_TAP);
    row.for_each_use([&](int d, int h, int first_tap) {
#pragma unroll
      for (int t = 0; t < SIZE[W]; ++t) {
        for_each_pair(t, [&](int w, int at) {
#pragma unroll
          for (int c = 0; c < VEC; ++c) {
            Acc& so_far = pooled[d][h][w][c];
            const Acc value = line(at, c);
            if constexpr (!MAX || BACKWARD) {
              if (!MAX || argmax_line(at, c) == first_tap + t) so_far += value;
            } else if constexpr (HAS_ARGMAX) {
              // Taps come in rising order. A chain of selects makes ptxas spill hundreds of predicates.
              const bool wins = (value > so_far) | (value != value);
              best[d][h][w][c] = max(best[d][h][w][c], wins ? first_tap + t : 0);
              so_far = fn::maximum(so_far, value);
            } else {
              so_far = fn::maximum(so_far, value);
            }
          }
        });
      }
    });
  });

  const Acc scale = MAX ? 1 : 1 / Acc(p.divisor);
  emit(s, tile, pooled, [&](Index d, Index h, Index w, auto run) {
#pragma unroll
    for (int i = 0; i < OUT_RUN * VEC; ++i) run[i] *= scale;
    store(result + tile.offset(p.result_strides, d, h, w), run);
  });
  if constexpr (HAS_ARGMAX && !BACKWARD) {
    emit(s, tile, best, [&](Index d, Index h, Index w, const auto& run) {
      Pack<uint8, OUT_RUN * VEC> bytes;
#pragma unroll
      for (int i = 0; i < OUT_RUN * VEC; ++i) bytes[i] = run[i];
      store(argmax + tile.offset(p.argmax_strides, d, h, w), bytes);
    });
  }
}
