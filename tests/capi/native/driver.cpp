// A libcuda with two devices in host memory. Its kernels are kernels.cu, compiled for the CPU.
// programs.cpp has the rest.
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "stand_in.h"

static thread_local struct {
  unsigned x;
} gridDim, blockDim, blockIdx, threadIdx;
using std::max, std::min;
#define __global__
#define __float_as_uint std::bit_cast<unsigned>
#define __uint_as_float std::bit_cast<float>
#include "kernels.cu"

struct CUctx_st {
  int device;
};
struct CUmod_st {
  std::string ptx;
  CUfunction emulated;
};
struct CUgraph_st : CUstream_st {};
struct CUmemPoolHandle_st {
  int device;
  uint64_t threshold;
};

namespace {

struct Allocation {
  size_t bytes;
  CUcontext context;
};

constexpr size_t MEMORY = 64 << 20;
CUctx_st contexts[] = {{0}, {1}};
std::mutex mutex;
auto& allocations = *new std::map<CUdeviceptr, Allocation>;
std::atomic<int> captures;
thread_local CUcontext stack[4];
thread_local int depth;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUcontext owner(CUdeviceptr address, size_t bytes) {
  std::lock_guard lock(mutex);
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return nullptr;
  auto [start, allocation] = *--found;
  return address + bytes <= start + allocation.bytes ? allocation.context : nullptr;
}

CUresult unless(bool wrong, CUresult error = CUDA_ERROR_INVALID_VALUE) {
  return wrong ? error : CUDA_SUCCESS;
}

CUresult unless_capturing() { return unless(is_capture_at_risk(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED); }

}  // namespace

void enqueue(CUstream stream, std::function<void()> work) {
  if (!stream) return work();
  std::lock_guard lock(mutex);
  stream->queue.push_back(work);
}

bool is_allocated(const void* pointer, size_t bytes) {
  return stack[depth] && owner(CUdeviceptr(pointer), bytes) == stack[depth];
}

bool is_capture_at_risk() { return captures && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED; }

extern "C" {

std::atomic<int> pool_allocations, pool_frees, all_allocations, live_allocations;  // For the tests to read.
std::atomic<int> graphs, live_graphs, graph_launches;

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = "CUDA_ERROR_OUT_OF_MEMORY";
  return unless(error != CUDA_ERROR_OUT_OF_MEMORY);
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, unless(ordinal > 1); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice) {
  if (name == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return *value = 4, CUDA_SUCCESS;  // As the emulator.
  return *value = name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0, CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = &contexts[device], CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = stack[depth], CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return stack[depth] = context, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return stack[++depth] = context, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* context) { return *context = stack[depth--], CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = stack[depth]->device, CUDA_SUCCESS; }
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) { return *id = context->device, CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { return unless_capturing(); }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (!stack[depth]) return CUDA_ERROR_INVALID_CONTEXT;
  if (bytes > MEMORY) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = CUdeviceptr(std::memset(std::aligned_alloc(256, (bytes + 255) / 256 * 256), 0xff, bytes));
  std::lock_guard lock(mutex);
  allocations[*address] = {bytes, stack[depth]};
  all_allocations++, live_allocations++;
  return CUDA_SUCCESS;
}
// Freed memory turns to NaN and is never reused, since a graph may be launched again.
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  std::unique_lock lock(mutex);
  size_t bytes = allocations.extract(address).mapped().bytes;
  lock.unlock();
  enqueue(stream, [=] { std::memset((void*)address, 0xff, bytes); });
  return pool_frees++, CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr address) {
  std::lock_guard lock(mutex);
  std::free((void*)address), live_allocations--;
  return unless(!allocations.erase(address));
}
CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  *pool = new CUmemPoolHandle_st{properties->location.id, 0};
  if (properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED) return CUDA_ERROR_INVALID_VALUE;
  return properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE ? unless_capturing()
                                                                  : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute name, void* value) {
  return pool->threshold = *(uint64_t*)value, unless(name != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool pool, CUstream) {
  if (pool->device != stack[depth]->device || !pool->threshold) return CUDA_ERROR_INVALID_VALUE;
  if (CUresult error = cuMemAlloc(address, bytes)) return error;
  return pool_allocations++, CUDA_SUCCESS;
}
CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t bytes) {
  return std::memcpy((void*)target, source, bytes), CUDA_SUCCESS;
}
CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t bytes) {
  return std::memcpy(target, (void*)source, bytes), CUDA_SUCCESS;
}
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute name, CUdeviceptr address) {
  CUcontext context = owner(address, 1);
  if (context && name == CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
    return *(CUdeviceptr*)value = address, CUDA_SUCCESS;
  if (context) *(int*)value = context->device;
  return unless(!context || name != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return *stream = new CUstream_st, CUDA_SUCCESS; }
CUresult cuStreamDestroy(CUstream stream) { return delete stream, CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) {
  if (stream)
    for (auto& work : Queue(std::move(stream->queue))) work();
  return CUDA_SUCCESS;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return stream->mode = capture_mode, captures++, CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = new CUgraph_st{{std::move(stream->queue)}};
  return captures--, unless(capture_mode != stream->mode);
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph, unsigned long long) {
  return *ready = CUgraphExec(new CUgraph_st(*graph)), graphs++, live_graphs++, CUDA_SUCCESS;
}
CUresult cuGraphUpload(CUgraphExec, CUstream) { return CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec ready) { return live_graphs--, cuGraphDestroy(CUgraph(ready)); }
CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) {
  for (auto& work : CUgraph(ready)->queue) enqueue(stream, work);
  return graph_launches++, CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* code) {
  const char* image = static_cast<const char*>(code);
  CUfunction emulated = std::strcmp(image, "emulated") ? nullptr : load_emulated(image);
  if (!emulated && !std::strstr(image, ".address_size")) return CUDA_ERROR_INVALID_IMAGE;
  return *module = new CUmod_st{image, emulated}, unless_capturing();
}
CUresult cuModuleUnload(CUmodule module) {
  return unload_emulated(module->emulated), delete module, CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if ((*function = module->emulated)) return unless(!is_called(*function, name), CUDA_ERROR_NOT_FOUND);
  *function = CUfunction(dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name));
  if (!*function) return CUDA_ERROR_NOT_FOUND;
  std::string ptx = module->ptx, start = ".address_size 64\n.visible .entry " + std::string(name) + "(";
  return unless(ptx.find(start) == ptx.npos || !ptx.ends_with("ret;\n}\n"));
}
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                        unsigned, unsigned, CUstream stream, void** parameters, void**) {
  auto arguments = *static_cast<cobia::Arguments*>(parameters[0]);
  if (!blocks || !is_allocated(arguments.result, arguments.count)) return CUDA_ERROR_INVALID_VALUE;
  enqueue(stream, [=] {
    gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
      for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
        reinterpret_cast<void (*)(cobia::Arguments)>(function)(arguments);
  });
  return CUDA_SUCCESS;
}

}  // extern "C"
