// Pooling with small sliding windows or, with BACKWARD, its gradient, which gathers and so needs no atomics.
//
// MAX: the kind. CLIPPED: an average's windows at the edges have divisors of their own, which COUNT_PADDING decides.
// HAS_ARGMAX: whether there is an array of each maximum's tap, written forwards and read backwards.
// BLOCKS: unless 0, how many an SM should have registers for. With that budget, ptxas issues all loads first.
#include "stencil.cuh"

constexpr int NO_TAP = 255;

struct Params {
  void* data[2 + HAS_ARGMAX];  // The input; then the argmax and the result backwards, the other way round forwards.
  Stencil stencil;
  double scale;  // An average's, unless CLIPPED.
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

// A factor of an average's divisor: the length along d of the window that starts there, without what does not count.
INLINE Acc reciprocal_length(const Stencil& s, int d, Index window) {
  const Index start = window * STRIDE[d] - PADDING[d], margin = COUNT_PADDING ? PADDING[d] : 0;
  const Index length = min(start + SIZE[d], (BACKWARD ? s.results : s.inputs)[d] + margin) - max(start, -margin);
  return SIZE[d] > 1 ? 1 / Acc(max(length, Index(1))) : 1;
}

INLINE Acc scale_of(const Params& p, Index d, Index h, Index w) {
  const Stencil& s = p.stencil;
  if constexpr (!CLIPPED) return MAX ? 1 : Acc(p.scale);
  else return reciprocal_length(s, D, d) * reciprocal_length(s, H, h) * reciprocal_length(s, W, w);
}

INLINE Acc combine(Acc a, Acc b) { return MAX ? fn::maximum(a, b) : a + b; }

// Calls visit(t, w, input, channel) for each term that a row of taps brings to a row of results.
template <class Visit>
INLINE void for_each_term(Visit visit) {
#pragma unroll
  for (int t = 0; t < SIZE[W]; ++t) {
    for_each_pair(t, [&](int w, int at) {
#pragma unroll
      for (int c = 0; c < VEC; ++c) visit(t, w, at, c);
    });
  }
}

// The backward direction reads the argmax as `taps`, and the forward one writes it.
INLINE void pool_tile(const Params& p, const Tile& tile, const T* input, T* result, const uint8* taps, uint8* argmax) {
  const Stencil& s = p.stencil;
  const Acc identity = MAX && !BACKWARD ? -infinity<Acc>() : 0;
  PerResult<Acc> pooled;
  PerResult<int> best;
  for_each_result([&](int d, int h, int w) {
    pooled[d][h][w] = splat<VEC>(identity);
    if constexpr (HAS_ARGMAX && !BACKWARD) best[d][h][w] = splat<VEC>(first_tap_inside(s, tile, {d, h, w}));
  });

  for_each_row([&](Row row) {
    const auto line = row.read(input, p.input_strides, s, tile, identity);
    if constexpr (HAS_ARGMAX) {
      const auto argmax_line = row.read<BACKWARD>(taps, p.argmax_strides, s, tile, NO_TAP);
      row.for_each_use([&](int d, int h, int first_tap) {
        for_each_term([&](int t, int w, int at, int c) {
          Acc &so_far = pooled[d][h][w][c], value = line(at, c);
          if constexpr (BACKWARD) {
            if (argmax_line(at, c) == first_tap + t) so_far += value;
          } else {
            // Taps come in rising order. A chain of selects makes ptxas spill hundreds of predicates.
            const bool wins = (value > so_far) | (value != value);
            best[d][h][w][c] = max(best[d][h][w][c], wins ? first_tap + t : 0);
            so_far = fn::maximum(so_far, value);
          }
        });
      });
    } else {  // The window is separable: a row is pooled once, for all the results that it contributes to.
      Pack<Acc, VEC> of_row[TILE[W]];
      bool started[TILE[W]][VEC] = {};
      for_each_term([&](int, int w, int at, int c) {
        Acc value = line(at, c);
        if constexpr (CLIPPED && BACKWARD) {
          value *= scale_of(p, tile.origin[D] + row.d, tile.origin[H] + row.h, tile.origin[W] + at);
        }
        of_row[w][c] = started[w][c] ? combine(of_row[w][c], value) : value;
        started[w][c] = true;
      });
      row.for_each_use([&](int d, int h, int) {
#pragma unroll
        for (int i = 0; i < TILE[W] * VEC; ++i) {
          const int w = i / VEC, c = i % VEC;
          if (started[w][c]) pooled[d][h][w][c] = combine(pooled[d][h][w][c], of_row[w][c]);
        }
      });
    }
  });

  emit(s, tile, pooled, [&](Index d, Index h, Index w, auto run) {
#pragma unroll
    for (int i = 0; i < OUT_RUN * VEC; ++i) run[i] *= CLIPPED && BACKWARD ? 1 : scale_of(p, d, h, w + i / VEC);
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

KERNEL(THREADS, BLOCKS) pool_tiles(Params p) {
  pdl_wait();
  Stencil& s = p.stencil;
  s.fix_sizes();
  fix_strides(p.input_strides, s.inputs);
  fix_strides(p.result_strides, s.results);
  fix_strides(p.argmax_strides, BACKWARD ? s.inputs : s.results);
  T* result = static_cast<T*>(p.data[BACKWARD ? 1 + HAS_ARGMAX : 1]);
  uint8* argmax = static_cast<uint8*>(p.data[BACKWARD ? 1 : 1 + HAS_ARGMAX]);

  Stage stage = stage_of_block(s);
  const T* input = stage.load(static_cast<const T*>(p.data[0]), s.input_plane());
  const uint8* taps = HAS_ARGMAX && BACKWARD ? stage.load(argmax, s.input_plane()) : nullptr;
  T* new_result = stage.reserve(result, s.result_plane());
  uint8* new_argmax = HAS_ARGMAX && !BACKWARD ? stage.reserve(argmax, s.result_plane()) : nullptr;
  stage.wait();
  for_each_tile(s, [&](const Tile& tile) { pool_tile(p, tile, input, new_result, taps, new_argmax); });
  stage.store(result, new_result, s.result_plane());
  if constexpr (HAS_ARGMAX && !BACKWARD) stage.store(argmax, new_argmax, s.result_plane());
}
