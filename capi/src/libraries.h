// The driver, cuDNN and cuBLASLt, loaded on first use. After a failure to load, the next use tries again.
#pragma once

#include "declarations.h"

namespace cobia {

#define COBIA_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
struct Driver {
  COBIA_DRIVER_FUNCTIONS(COBIA_MEMBER)
};
struct RecentDriver {
  COBIA_RECENT_DRIVER_FUNCTIONS(COBIA_MEMBER)
};
struct CublasLt {
  COBIA_CUBLASLT_FUNCTIONS(COBIA_MEMBER)
};
struct Cudnn {
  COBIA_CUDNN_FUNCTIONS(COBIA_MEMBER)
};

const Driver& driver();
const RecentDriver& recent_driver();
const CublasLt& cublaslt();
const Cudnn& cudnn();

// Of the current device. The capability is 90 for 9.0.
int device_attribute(int name);
int compute_capability();

void check_driver(int status, const char* what);
void check_cublaslt(int status, const char* what);
void check_cudnn(int status, const char* what);

#define DRIVER(name, ...) check_driver(driver().name(__VA_ARGS__), #name)
#define CUBLASLT(name, ...) check_cublaslt(cublaslt().name(__VA_ARGS__), #name)
#define CUDNN(name, ...) check_cudnn(cudnn().name(__VA_ARGS__), #name)

}  // namespace cobia
