#include "libraries.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>

#include "error.h"

namespace cobia {
namespace {

constexpr char CUDNN_FILE[] = "libcudnn.so.9";

void* open_library(const std::string& file, const char* advice) {
  if (void* library = dlopen(file.c_str(), RTLD_LAZY)) return library;
  throw std::runtime_error(text(dlerror(), ". ", advice));
}

void* symbol(void* library, const char* name, const char* advice) {
  if (void* address = dlsym(library, name)) return address;
  throw std::runtime_error(text(dlerror(), ". ", advice));
}

#define LOOK_UP(result, name, ...) reinterpret_cast<result (*)(__VA_ARGS__)>(symbol(library, #name, advice)),

std::string error_name(const Driver& driver, int status) {
  const char* name = nullptr;
  return driver.cuGetErrorName(status, &name) ? text("error ", status) : name;
}

Driver load_driver() {
  const char* advice = "cobia needs an NVIDIA driver for CUDA 12 or later";
  void* library = open_library("libcuda.so.1", advice);
  Driver driver{COBIA_DRIVER_FUNCTIONS(LOOK_UP)};
  if (int status = driver.cuInit(0)) throw std::runtime_error("cuInit failed: " + error_name(driver, status));
  return driver;
}

RecentDriver load_recent_driver() {
  const char* advice = "An exported program needs an NVIDIA driver for CUDA 12.4 or later";
  void* library = open_library("libcuda.so.1", advice);
  return {COBIA_RECENT_DRIVER_FUNCTIONS(LOOK_UP)};
}

// The copy that is already in the process, then the one under the folder in `variable`, then the dynamic
// linker's. The first of several names is the best.
void* find_library(std::initializer_list<const char*> names, const char* variable, const char* advice) {
  for (const char* name : names)
    if (void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) return library;
  if (const char* root = std::getenv(variable); root && *root)
    for (const char* name : names)
      for (const char* folder : {"/lib/", "/lib64/", "/"})
        if (std::string file = text(root, folder, name); access(file.c_str(), F_OK) == 0)
          return open_library(file, advice);
  for (const char* name : names)
    if (void* library = dlopen(name, RTLD_LAZY)) return library;
  return open_library(*names.begin(), advice);
}

CublasLt load_cublaslt() {
  const char* advice = "cobia needs cuBLASLt 12 or 13, under CUBLAS_PATH or where the dynamic linker looks";
  void* library = find_library({"libcublasLt.so.13", "libcublasLt.so.12"}, "CUBLAS_PATH", advice);
  return {COBIA_CUBLASLT_FUNCTIONS(LOOK_UP)};
}

// libcudnn opens its parts by bare name, which may find another installation's. A loaded one wins the search.
void load_parts_beside(void* function) {
  Dl_info info;
  if (!dladdr(function, &info)) return;
  std::string folder = info.dli_fname;
  folder.erase(folder.rfind('/') + 1);
  for (const char* part : {"graph", "ops", "cnn", "heuristic", "engines_precompiled",
                           "engines_runtime_compiled", "engines_tensor_ir"}) {
    std::string name = text("libcudnn_", part, ".so.9");
    if (!dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD)) dlopen((folder + name).c_str(), RTLD_LAZY);
  }
}

Cudnn load_cudnn() {
  const char* advice = "cobia needs cuDNN 9, under CUDNN_PATH or where the dynamic linker looks";
  void* library = find_library({CUDNN_FILE}, "CUDNN_PATH", advice);
  Cudnn cudnn{COBIA_CUDNN_FUNCTIONS(LOOK_UP)};
  load_parts_beside(reinterpret_cast<void*>(cudnn.cudnnGetVersion));
  if (size_t version = cudnn.cudnnGetVersion(); version / 10000 != 9)
    throw std::runtime_error(text(CUDNN_FILE, " has the version ", version, ". ", advice));
  return cudnn;
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = load_driver();
  return loaded;
}

const RecentDriver& recent_driver() {
  static const RecentDriver loaded = load_recent_driver();
  return loaded;
}

const CublasLt& cublaslt() {
  static const CublasLt loaded = load_cublaslt();
  return loaded;
}

const Cudnn& cudnn() {
  static const Cudnn loaded = load_cudnn();
  return loaded;
}

int device_attribute(int name) {
  int device, value;
  DRIVER(cuCtxGetDevice, &device);
  DRIVER(cuDeviceGetAttribute, &value, name, device);
  return value;
}

int compute_capability() {
  return 10 * device_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
         device_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

void check_driver(int status, const char* what) {
  if (status) throw DriverError(text(what, " failed: ", error_name(driver(), status)));
}

void check_cublaslt(int status, const char* what) {
  if (status) throw CublasLtError(text(what, " failed: ", cublaslt().cublasLtGetStatusName(status)));
}

void check_cudnn(int status, const char* what) {
  if (!status) return;
  char reason[512] = "";
  cudnn().cudnnGetLastErrorString(reason, sizeof reason - 1);
  throw CudnnError(text(what, " failed: ", cudnn().cudnnGetErrorString(status), *reason ? ": " : "", reason));
}

}  // namespace cobia
