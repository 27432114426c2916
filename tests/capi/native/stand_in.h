// What the stand-ins for libcuda, libcudnn and libcublasLt share.
#pragma once

#include <cuda.h>

#include <cmath>
#include <cstdio>
#include <functional>
#include <vector>

using Queue = std::vector<std::function<void()>>;
struct CUstream_st {
  Queue queue;
  bool is_forked = false;         // From a capture.
  CUstreamCaptureMode mode = {};  // The thread's, when its capture began.
};

// For mistakes that the library must not make, and could hide by going on to another engine.
inline void insist(bool right, const char* complaint) {
  if (!right) std::fprintf(stderr, "a stand-in: %s\n", complaint), std::abort();
}

// A kernel that the emulator compiled, from what it gives in place of a cubin. Null if it is gone.
CUfunction load_emulated(const char* image);
bool is_called(CUfunction function, const char* name);
void unload_emulated(CUfunction function);

// Work on the default stream is done at once. On any other it waits until that very stream is synchronised.
void enqueue(CUstream stream, std::function<void()> work);

// Whether these bytes lie in one live allocation of the current context.
bool is_allocated(const void* pointer, size_t bytes);

// Whether a call that allocates or waits would now ruin a capture.
bool is_capture_at_risk();

struct Half {
  unsigned short bits;

  Half(float value) {
    float size = std::fabs(value);
    int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
    bits = size != size      ? 0x7e00
           : size >= 65520.f ? 0x7c00
                             : ((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent)));
    bits |= std::signbit(value) << 15;
  }
  operator float() const {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                 : exponent     ? std::ldexp(1024 + fraction, exponent - 25)
                                : std::ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
  }
};
