// The im2col addressing of the general convolution kernels. Each is an implicit GEMM for each group, and takes any
// geometry and any strides.
//
// T: the operands' dtype. RANK: spatial dimensions.
#pragma once
#include "common.cuh"

// Reading the patches of an image.
struct Patches {
  Divisor pixels[1 + RANK];  // The batch, then how many patches there are along each dimension.
  Divisor taps[RANK + 1];    // The kernel's size, then the channels of a group.
  Divisor stride[RANK];
  Index size[RANK], before[RANK], dilation[RANK];
  Index strides[2 + RANK];

  // Half of an element's address: what its patch or its tap adds.
  struct Part {
    Index offset;
    Index at[RANK];
  };

  // With BACKWARD the image is y, and the patches are those from which each element of x is summed.
  template <bool BACKWARD>
  INLINE Part patch(const Pack<Index, 1 + RANK>& pixel, Index group) const {
    Part part{pixel[0] * strides[0] + group * taps[RANK].value * strides[1]};
#pragma unroll
    for (int d = 0; d < RANK; ++d) {
      part.at[d] = BACKWARD ? pixel[1 + d] + before[d] : pixel[1 + d] * stride[d].value - before[d];
    }
    return part;
  }

  INLINE Part tap(const Pack<Index, RANK + 1>& at) const {
    Part part{at[RANK] * strides[1]};
#pragma unroll
    for (int d = 0; d < RANK; ++d) part.at[d] = at[d] * dilation[d];
    return part;
  }

  // Whether a tap of a patch lies in the image, and if so where.
  template <bool BACKWARD>
  INLINE bool locate(const Part& patch, const Part& tap, Index& offset) const {
    offset = patch.offset + tap.offset;
#pragma unroll
    for (int d = 0; d < RANK; ++d) {
      Index at = BACKWARD ? patch.at[d] - tap.at[d] : patch.at[d] + tap.at[d];
      if (BACKWARD && (at < 0 || stride[d].divmod(at))) return false;  // Between two windows.
      if (!within(at, size[d])) return false;
      offset += at * strides[2 + d];
    }
    return true;
  }

  template <bool BACKWARD>
  INLINE Wide<T> read(const T* image, const Part& patch, const Part& tap) const {
    Index offset;
    return locate<BACKWARD>(patch, tap, offset) ? widen(image[offset]) : Wide<T>(0);
  }

  // Those of the result that the nth patch gives: (n, channel, spatial...).
  INLINE Pack<Index, 2 + RANK> coordinates(Index n, Index channel) const {
    const auto pixel = unravel(n, pixels);
    Pack<Index, 2 + RANK> at{{pixel[0], channel}};
#pragma unroll
    for (int d = 0; d < RANK; ++d) at[2 + d] = pixel[1 + d];
    return at;
  }
};
