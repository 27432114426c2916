// The filter gradient (wgrad) of a depthwise convolution, on tensor cores. For each row of the filter, a warp sums the
// outer products of y's segments and the columns of x that follow each. That is the gradient of the Toeplitz matrix,
// and a weight's is the sum of its diagonal. A block writes one partial sum, for a reduction to finish.
//
// SIZE[H] is a band of the filter's rows, as many as fit in registers; other blocks take the other bands.
#include "depthwise_toeplitz.cuh"

struct Params {
  Strips strips;
  Divisor bands;
  Index filter_rows;
  Index x_strides[4], y_strides[4], part_strides[4];
};

static_assert(UNITS == 1 && ROWS % 2 == 0);
using Sums = float[SIZE[H]][SLICES][4];

struct Shared {
  Planes<RING> ring;
  Planes<ROWS> cotangents;
};

INLINE void multiply(Sums& sums, const T* ring, int oldest, const T* cotangents) {
  unsigned segments[ROWS / 2][4];
#pragma unroll
  for (int i = 0; i < ROWS / 2; ++i) ldmatrix_x4<true>(segments[i], cotangents + 2 * i * WIDTH + lane() * 8);
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    const T* segment = ring + position((lane() % 8 + lane() / 16 * 8 + lane() / 8 % 2) * 8 + slice * 16);
#pragma unroll
    for (int row = 0; row < RING; ++row) {
      unsigned inputs[4];
      ldmatrix_x4<true>(inputs, segment + ring_offset(oldest, row));
      for_each_use(row, [&](int result, int tap) {
        mma_m16n8k16<BFLOAT16>(sums[tap][slice], inputs, segments[result / 2] + result % 2 * 2);
      });
    }
  }
}

// Calls sink(tap, sum) for the taps of a row of the filter.
template <class Sink>
INLINE void sum_diagonals(const float (&fragments)[SLICES][4], float* matrix, Sink sink) {
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2 * SLICES; ++i) store<2>(matrix + i * 64 + lane() * 2, fragments[i / 2] + i % 2 * 2);
  __syncwarp();
  for (int tap = lane(); tap < SIZE[W]; tap += 32) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < 8; ++j) sum += matrix[(SHIFT + tap * DILATION[W] + j) * 8 + j];
    sink(tap, sum);
  }
}

KERNEL(THREADS, BLOCKS)
depthwise_toeplitz_filter(const T* __restrict__ x, const T* __restrict__ y, float* __restrict__ parts, const Params p) {
  pdl_wait();
  const Strips& s = p.strips;
  Shared& shared = *static_cast<Shared*>(dynamic_shared());
  Index group = blockIdx.x;  // Bands and channels vary fastest, so that blocks which share cache lines run together.
  const Index first_row = p.bands.divmod(group) * SIZE[H], first_channel = s.channel_blocks.divmod(group) * CHANNELS;
  const Index above = s.top_padding - first_row * DILATION[H];

  Sums sums[OWN] = {};
  for_each_stretch(s, group, [&](Index strip, Index top, Index bottom) {
    const Columns inputs(s, first_channel, strip, false), outputs(s, first_channel, strip, true);
    Runs next_x = inputs.read(x, p.x_strides, top - above + HALO), next_y = outputs.read(y, p.y_strides, top);
    put_halo(shared.ring, inputs, x, p.x_strides, top - above);
#pragma unroll 1
    for (int oldest = 0; top < bottom; top += ROWS, oldest = ring_offset(oldest, ROWS) / WIDTH) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        put_row(shared.ring, ring_offset(oldest, HALO + row), next_x[row]);
        put_row(shared.cotangents, row * WIDTH, next_y[row]);
      }
      next_x = inputs.read(x, p.x_strides, top + ROWS < bottom ? top + ROWS - above + HALO : -ROWS);
      next_y = outputs.read(y, p.y_strides, top + ROWS < bottom ? top + ROWS : -ROWS);
      sync_planes();
#pragma unroll
      for (int i = 0; i < OWN; ++i) {
        multiply(sums[i], shared.ring[warp() * OWN + i], oldest, shared.cotangents[warp() * OWN + i]);
      }
      sync_planes();
    }
  });

  static_assert(16 * SLICES * 8 * sizeof(float) <= RING * WIDTH * sizeof(T));
  float* matrix = reinterpret_cast<float*>(shared.ring[warp() * OWN]);
#pragma unroll
  for (int i = 0; i < OWN * SIZE[H]; ++i) {
    const Index channel = first_channel + warp() * OWN + i / SIZE[H], row = first_row + i % SIZE[H];
    if (channel >= s.channels || row >= p.filter_rows) continue;
    sum_diagonals(sums[i / SIZE[H]][i % SIZE[H]], matrix, [&](int tap, float sum) {
      parts[dot(Pack<Index, 4>{{group, channel, row, tap}}, p.part_strides)] = sum;
    });
  }
}
