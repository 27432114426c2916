// The rest of libcuda's stand-in: what exported programs need. Their kernels run on the emulator.
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <string>
#include <vector>

#include "../../emulator/include/runtime.h"
#include "stand_in.h"

struct CUevent_st {
  bool is_of_origin = false;
  Queue steps;
};

struct CUfunc_st {
  std::string name;
  const emulator::Kernel* kernel;
  unsigned shared_limit = 48 << 10;
};

namespace {

using Launch = const char* (*)(const emulator::Kernel*, const uint3*, const uint3*, int, size_t, const char*,
                               size_t, double);

Launch emulator_launch() {
  static void* const library = dlopen(EMULATOR, RTLD_NOW | RTLD_GLOBAL);  // Kernels link to it.
  return reinterpret_cast<Launch>(dlsym(library, "emulator_launch"));
}

size_t parameter_count(CUfunction function) {
  size_t count = 0;
  while (function->kernel->sizes[count]) count++;
  return count;
}

bool is_on_device(CUdeviceptr address) { return is_allocated((void*)address, 1); }

CUresult unless_outside(CUdeviceptr address, size_t bytes) {
  const bool is_inside = address && (!is_on_device(address) || is_allocated((void*)address, bytes));
  return is_inside ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

CUfunction load_emulated(const char* image) {
  const char *name = image + sizeof "emulated", *path = name + std::strlen(name) + 1;
  emulator_launch();
  void* library = dlopen(path, RTLD_NOW);
  void* kernel = library ? dlsym(library, "emulated_kernel") : nullptr;
  return kernel ? new CUfunc_st{name, static_cast<const emulator::Kernel*>(kernel)} : nullptr;
}

bool is_called(CUfunction function, const char* name) { return function->name == name; }
void unload_emulated(CUfunction function) { delete function; }

extern "C" {

std::atomic<int> copies;  // For the tests to read.

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* size) {
  if (index >= parameter_count(function)) return CUDA_ERROR_INVALID_VALUE;
  return *offset = function->kernel->offsets[index], *size = function->kernel->sizes[index], CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) {
  if (name != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > 227 << 10)
    return CUDA_ERROR_INVALID_VALUE;
  return function->shared_limit = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  const uint3 grid{config->gridDimX, config->gridDimY, config->gridDimZ};
  const uint3 block{config->blockDimX, config->blockDimY, config->blockDimZ};
  const unsigned shared = config->sharedMemBytes;
  if (shared > function->shared_limit || double(block.x) * block.y * block.z > 1024)
    return CUDA_ERROR_INVALID_VALUE;
  int cluster = 1;
  for (auto* each = config->attrs; each != config->attrs + config->numAttrs; each++) {
    if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = each->value.clusterDim.x;
    if (each->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) cluster = grid.x;
  }
  std::string packed;
  const emulator::Kernel* kernel = function->kernel;
  for (size_t at = 0; at < parameter_count(function); at++) {
    packed.resize(kernel->offsets[at]);
    packed.append(static_cast<const char*>(parameters[at]), kernel->sizes[at]);
  }
  enqueue(config->hStream, [=] {
    static std::mutex turn;
    std::lock_guard lock(turn);
    const char* fault =
        emulator_launch()(kernel, &grid, &block, cluster, shared, packed.data(), packed.size(), 300);
    insist(!fault, fault);
  });
  return CUDA_SUCCESS;
}

// The emulator has no TMA. These read what the real ones do, for the address sanitizer to see.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void*,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  for (unsigned at = 0; at < rank; at++)
    map->opaque[at] = sizes[at] + box[at] + steps[at] + (at ? strides[at - 1] : 0);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void*,
                                 const cuuint64_t* sizes, const cuuint64_t*, const int* lower,
                                 const int* upper, cuuint32_t, cuuint32_t, const cuuint32_t* steps,
                                 CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                 CUtensorMapFloatOOBfill) {
  for (unsigned at = 2; at < rank; at++)
    map->opaque[at] = sizes[at] + steps[at] + lower[at - 2] + upper[at - 2];
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned flags) {
  insist(flags == CU_MEMHOSTALLOC_DEVICEMAP, "kernels cannot reach this memory");
  return *memory = std::memset(std::malloc(bytes), 0xff, bytes), CUDA_SUCCESS;
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned) {
  return *address = CUdeviceptr(memory), CUDA_SUCCESS;
}
CUresult cuMemFreeHost(void* memory) { return std::free(memory), CUDA_SUCCESS; }

// As the driver, it reads pageable memory at once, and waits before it writes into any.
CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  if (unless_outside(target, bytes) || unless_outside(source, bytes)) return CUDA_ERROR_INVALID_VALUE;
  const std::string early = is_on_device(source) ? "" : std::string((const char*)source, bytes);
  enqueue(stream, [=] { std::memmove((void*)target, early.empty() ? (void*)source : early.data(), bytes); });
  return copies++, is_on_device(target) ? CUDA_SUCCESS : cuStreamSynchronize(stream);
}
CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char byte, size_t bytes, CUstream stream) {
  if (!is_allocated((void*)target, bytes)) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(stream, [=] { std::memset((void*)target, byte, bytes); }), CUDA_SUCCESS;
}

// Only for the branches of a capture. A branch's steps wait until it is joined, so a missing dependency
// shows.
CUresult cuEventCreate(CUevent* event, unsigned) { return *event = new CUevent_st, CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  if (!(event->is_of_origin = !stream->is_forked)) event->steps = std::move(stream->queue);
  return CUDA_SUCCESS;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  stream->is_forked = event->is_of_origin;
  for (auto& step : event->steps) enqueue(stream, step);
  return CUDA_SUCCESS;
}

}  // extern "C"
