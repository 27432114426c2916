// The filter gradient (wgrad) of a depthwise convolution. A thread keeps a sum for each tap while it loops over
// tiles of y. The block then adds up its threads' sums and writes one partial sum, for a reduction to finish.
//
// SIZE is a band of the kernel, as much of it as fits in registers; other blocks take the other bands.
// MULTIPLIER: how many filters, and so channels of y, each channel of x has.
#include "lanes.cuh"
#include "stencil.cuh"

struct Params {
  Stencil stencil;
  Index groups;      // Blocks that share a channel and a band.
  Divisor bands[2];  // Along D and H.
  Strides x_strides, y_strides, part_strides;
};

KERNEL(THREADS)
depthwise_filter(const T* __restrict__ x, const T* __restrict__ y, Acc* __restrict__ parts, Params p) {
  pdl_wait();
  Stencil& s = p.stencil;
  s.fix_sizes();
  fix_strides(p.x_strides, s.inputs);
  fix_strides(p.y_strides, s.results);
  Index block = blockIdx.x;  // Bands vary fastest, so that those which read the same memory run together.
  const Index band_h = p.bands[H].divmod(block) * SIZE[H], band_d = p.bands[D].divmod(block) * SIZE[D];
  const ThreadCoord coord(s, block);

  Pack<Acc, VEC> sums[TAPS] = {};
  const auto add_tile = [&](const T* x, const T* y, Index index) {
    Tile tile(s, index, coord.channel);
    tile.origin[D] += band_d * DILATION[D];
    tile.origin[H] += band_h * DILATION[H];
    PerResult<Acc> cotangents;
    for_each_result([&](int d, int h, int w) {
      if (w) return;
      const Line<T, 0, TILE[W] - 1, OUT_RUN, VEC> line(
          y, p.y_strides, s.results, tile, tile.first[D] + d, tile.first[H] + h, tile.first[W], 0);
#pragma unroll
      for (int i = 0; i < TILE[W] * VEC; ++i) cotangents[d][h][i / VEC][i % VEC] = line(i / VEC, i % VEC);
    });
    for_each_row([&](Row row) {
      const auto line = row.read(x, p.x_strides, s, tile.in_channel(tile.c / MULTIPLIER), 0);
      row.for_each_use([&](int d, int h, int first_tap) {
#pragma unroll
        for (int t = 0; t < SIZE[W]; ++t) {
          for_each_pair(t, [&](int j, int input) {
#pragma unroll
            for (int c = 0; c < VEC; ++c) {
              sums[first_tap + t][c] += line(input, c * IN_VEC / VEC) * cotangents[d][h][j][c];
            }
          });
        }
      });
    });
  };

  const bool has_channel = coord.channel < s.channels;
  if constexpr (STAGED) {  // A block takes its channels' planes of one image at a time.
    for (Index image = coord.group; image < s.counts[0].value; image += p.groups) {
      Stage stage(image * s.channels + coord.block_channel, min(Index(LANES), s.channels - coord.block_channel));
      const T* inputs = stage.load(x, s.input_plane());
      const T* cotangents = stage.load(y, s.result_plane());
      stage.wait();
      for (Index index = threadIdx.x / LANES; index < s.plane_tiles() && has_channel; index += PIXELS) {
        add_tile(inputs, cotangents, image * s.plane_tiles() + index);
      }
      __syncthreads();
    }
  } else {
    for (Index index = coord.tile; index < s.tiles && has_channel; index += p.groups * PIXELS) add_tile(x, y, index);
  }

  // A few taps at a time go through shared memory. The WARP threads of a warp that share a channel add up first.
  constexpr int WARP = 32 % LANES ? 1 : 32 / LANES, PARTIALS = PIXELS / WARP, WIDTH = LANES * VEC;
  constexpr int CAPACITY = (STAGED ? 8192 : 32768) / (PARTIALS * WIDTH * sizeof(Acc));
  constexpr int BATCH = CAPACITY < TAPS ? CAPACITY : TAPS;
  __shared__ Acc partials[PARTIALS][BATCH * WIDTH];
#pragma unroll
  for (int first = 0; first < TAPS; first += BATCH) {
    if (first) __syncthreads();
#pragma unroll
    for (int i = 0; i < BATCH * VEC; ++i) {
      if (first + i / VEC >= TAPS) break;
      const Acc sum = sum_lanes<WARP * LANES, LANES>(sums[first + i / VEC][i % VEC]);
      if (threadIdx.x / LANES % WARP == 0) {
        partials[threadIdx.x / LANES / WARP][i / VEC * WIDTH + threadIdx.x % LANES * VEC + i % VEC] = sum;
      }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < BATCH * WIDTH; i += THREADS) {
      const int tap = first + i / WIDTH;
      const Index channel = coord.block_channel + i % WIDTH;
      if (tap >= TAPS || channel >= s.channels) continue;
      Acc sum = 0;
      for (int j = 0; j < PARTIALS; ++j) sum += partials[j][i];
      const Index td = band_d + tap / (SIZE[H] * SIZE[W]), th = band_h + tap / SIZE[W] % SIZE[H];
      parts[dot(Pack<Index, 5>{{coord.group, channel, td, th, tap % SIZE[W]}}, p.part_strides)] = sum;
    }
  }
}
