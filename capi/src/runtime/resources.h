// The driver's objects, which free themselves. Their context must be current when they are made and freed.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "error.h"
#include "libraries.h"

namespace cobia::runtime {

template <auto destroy> struct Destroy {
  void operator()(void* handle) const { (driver().*destroy)(handle); }
};
template <auto destroy> using Owned = std::unique_ptr<void, Destroy<destroy>>;

using Stream = Owned<&Driver::cuStreamDestroy_v2>;
using Event = Owned<&Driver::cuEventDestroy_v2>;
using Graph = Owned<&Driver::cuGraphDestroy>;
using GraphExec = Owned<&Driver::cuGraphExecDestroy>;
using LoadedModule = Owned<&Driver::cuModuleUnload>;
using PinnedMemory = Owned<&Driver::cuMemFreeHost>;

inline Stream new_stream() {
  void* stream;
  DRIVER(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return Stream(stream);
}

inline DeviceAddress address_of(const void* pointer) { return reinterpret_cast<DeviceAddress>(pointer); }
inline void* pointer_to(DeviceAddress address) { return reinterpret_cast<void*>(address); }

// Between any two memories, since addresses are unified.
inline void copy(DeviceAddress target, DeviceAddress source, size_t bytes, void* stream) {
  if (bytes) DRIVER(cuMemcpyAsync, target, source, bytes, stream);
}

inline void fill(DeviceAddress target, unsigned char byte, size_t bytes, void* stream) {
  if (bytes) DRIVER(cuMemsetD8Async, target, byte, bytes, stream);
}

// Gives out the offsets of arrays in one allocation, each aligned as an allocation is.
class Layout {
 public:
  size_t add(size_t bytes) {
    if (end_ >> 62) throw InvalidFile("its arrays are too large together");
    return std::exchange(end_, end_ + (bytes + 255) / 256 * 256);
  }
  size_t end() const { return end_; }

 private:
  size_t end_ = 0;
};

class DeviceMemory {
 public:
  DeviceMemory() = default;
  explicit DeviceMemory(size_t bytes) {
    DeviceAddress address;
    check_driver(driver().cuMemAlloc_v2(&address, std::max<size_t>(bytes, 1)),
                 text("allocating ", bytes, " bytes").c_str());
    start_.reset(pointer_to(address));
  }

  explicit operator bool() const { return bool(start_); }
  DeviceAddress at(size_t offset) const { return address_of(start_.get()) + offset; }

 private:
  struct Free {
    void operator()(void* start) const { driver().cuMemFree_v2(address_of(start)); }
  };

  std::unique_ptr<void, Free> start_;
};

}  // namespace cobia::runtime
