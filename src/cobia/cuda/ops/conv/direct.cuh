// What the direct convolutions share. A block takes a box of pixels at a time, and copies their windows to shared memory:
// the box and its halo. Whatever the layout in global memory, there each run of 16 bytes of channels has a plane of its
// own, so that lanes with neighbouring pixels use different banks. Zeros pad each group to whole runs.
//
// T: the dtype. RANK: spatial dimensions. PIXELS: the most that a box has. HALO: likewise, with its halo.
// DEPTH, OUTPUTS: a group's channels in the image and in the result. TAPS: the filter's.
#pragma once
#include "common.cuh"

constexpr int RUN = 16 / sizeof(T), RUN_DEPTH = DEPTH < RUN ? DEPTH : RUN;
using Run = Vector<unsigned, 4>;
INLINE Vector<T, RUN> elements(Run run) { return bit_cast<Vector<T, RUN>>(run); }

using Pixel = Pack<Index, 1 + RANK>;  // The image, and the place in it.

// The odd pitch keeps the runs of one pixel in different banks too.
template <int ITEMS>
using Plane = Run[ITEMS + 1];

struct Boxes {
  Index count, pixels;
  Divisor grid[1 + RANK], size[1 + RANK];
  Index window_steps[1 + RANK];  // In the halo.

  INLINE Pixel corner(Index number) const {
    Pixel at = unravel(number, grid);
#pragma unroll
    for (int d = 0; d <= RANK; ++d) at[d] *= size[d].value;
    return at;
  }

  // Where in the halo a pixel's window starts. Those beyond the last repeat it.
  INLINE int window(int pixel) const { return dot(unravel(min(Index(pixel), pixels - 1), size), window_steps); }
};

// An array's channels.
struct Channels {
  Index group_stride, stride;
};

// Fills planes with RUNS runs from each of GROUPS groups, of which `count` channels exist. locate(item, offset) says
// whether an item exists, and where. VEC: channels a load. INSIDE: whether channels are the innermost in memory.
template <int GROUPS, int RUNS, int ITEMS, int VEC, bool INSIDE, class Locate>
INLINE void load_planes(Plane<ITEMS>* planes, const T* __restrict__ source, Channels channels, int count, Locate locate) {
  constexpr unsigned PLANES = GROUPS * RUNS, TOTAL = PLANES * ITEMS, IN_FLIGHT = 4;
  const auto plane_of = [](unsigned n) { return INSIDE ? n % PLANES : n / ITEMS; };
  const auto item_of = [](unsigned n) { return INSIDE ? n / PLANES : n % ITEMS; };
#pragma unroll 1
  for (unsigned first = threadIdx.x; first < TOTAL; first += IN_FLIGHT * THREADS) {
    Pack<Vector<T, VEC>, RUN / VEC> runs[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const unsigned n = first + i * THREADS;
      const int channel = plane_of(n) % RUNS * RUN;
      Index offset;
      const int left = locate(item_of(n), offset) && n < TOTAL ? count - channel : 0;
      const T* start = source + (left > 0 ? offset + Index(plane_of(n) / RUNS) * channels.group_stride + channel * channels.stride : 0);
      if constexpr (VEC == RUN) {
        if (n < TOTAL) cp_async_16(&planes[plane_of(n)][item_of(n)], start, left > 0);
      } else {
#pragma unroll
        for (int j = 0; j < RUN; j += VEC) {
          runs[i][j / VEC] = j < left ? fetch<VEC>(start + j * (VEC > 1 ? 1 : channels.stride)) : Vector<T, VEC>{};
        }
      }
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const unsigned n = first + i * THREADS;
      if (VEC < RUN && n < TOTAL) planes[plane_of(n)][item_of(n)] = bit_cast<Run>(runs[i]);
    }
  }
}

INLINE void wait_for_planes() {
  cp_async_commit_group();
  cp_async_wait_group<0>();
  __syncthreads();
}

// An image, as the boxes read it.
struct Image {
  Index pixels;  // Of a box with its halo.
  Divisor halo[1 + RANK];
  Index steps[1 + RANK], lower[1 + RANK];  // Pixel i's window starts at i * step + lower.
  Index size[1 + RANK], strides[1 + RANK];
  Channels channels;

  // The box at `corner`, from a channel of a group on.
  template <int GROUPS, int RUNS, int ITEMS, int VEC, bool INSIDE>
  INLINE void load(Plane<ITEMS>* planes, const T* data, const Pixel& corner, Index group, int channel, int count) const {
    data += group * channels.group_stride + channel * channels.stride;
    load_planes<GROUPS, RUNS, ITEMS, VEC, INSIDE>(planes, data, channels, count - channel, [&](Index item, Index& offset) {
      const Pixel place = unravel(item, halo);
      bool exists = item < pixels;
      offset = 0;
#pragma unroll
      for (int d = 0; d <= RANK; ++d) {
        const Index at = corner[d] * steps[d] + lower[d] + place[d];
        exists &= within(at, size[d]);
        offset += (exists ? at : 0) * strides[d];
      }
      return exists;
    });
  }
};
