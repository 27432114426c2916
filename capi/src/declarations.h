// The little of cuda.h, cudnn.h and cublasLt.h that we use, so that a build needs none. A test compares them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace cobia {

using DeviceAddress = unsigned long long;

// F(result, symbol, parameters...). Handles are void*, and enums are int.
#define COBIA_DRIVER_FUNCTIONS(F)                                                                            \
  F(int, cuInit, unsigned)                                                                                   \
  F(int, cuGetErrorName, int, const char**)                                                                  \
  F(int, cuDeviceGet, int*, int)                                                                             \
  F(int, cuDeviceGetAttribute, int*, int, int)                                                               \
  F(int, cuDevicePrimaryCtxRetain, void**, int)                                                              \
  F(int, cuCtxGetCurrent, void**)                                                                            \
  F(int, cuCtxGetDevice, int*)                                                                               \
  F(int, cuCtxGetId, void*, unsigned long long*)                                                             \
  F(int, cuCtxPushCurrent_v2, void*)                                                                         \
  F(int, cuCtxPopCurrent_v2, void**)                                                                         \
  F(int, cuPointerGetAttribute, void*, int, DeviceAddress)                                                   \
  F(int, cuThreadExchangeStreamCaptureMode, int*)                                                            \
  F(int, cuMemPoolCreate, void**, const void*)                                                               \
  F(int, cuMemPoolSetAttribute, void*, int, void*)                                                           \
  F(int, cuMemAllocFromPoolAsync, DeviceAddress*, size_t, void*, void*)                                      \
  F(int, cuMemFreeAsync, DeviceAddress, void*)                                                               \
  F(int, cuModuleLoadData, void**, const void*)                                                              \
  F(int, cuModuleGetFunction, void**, void*, const char*)                                                    \
  F(int, cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, \
    void**, void**)                                                                                          \
  F(int, cuLaunchKernelEx, const void*, void*, void**, void**)                                               \
  F(int, cuModuleUnload, void*)                                                                              \
  F(int, cuFuncSetAttribute, void*, int, int)                                                                \
  F(int, cuTensorMapEncodeTiled, void*, int, uint32_t, void*, const uint64_t*, const uint64_t*,              \
    const uint32_t*, const uint32_t*, int, int, int, int)                                                    \
  F(int, cuTensorMapEncodeIm2col, void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const int*, \
    const int*, uint32_t, uint32_t, const uint32_t*, int, int, int, int)                                     \
  F(int, cuMemAlloc_v2, DeviceAddress*, size_t)                                                              \
  F(int, cuMemFree_v2, DeviceAddress)                                                                        \
  F(int, cuMemHostAlloc, void**, size_t, unsigned)                                                           \
  F(int, cuMemHostGetDevicePointer_v2, DeviceAddress*, void*, unsigned)                                      \
  F(int, cuMemFreeHost, void*)                                                                               \
  F(int, cuMemcpyAsync, DeviceAddress, DeviceAddress, size_t, void*)                                         \
  F(int, cuMemsetD8Async, DeviceAddress, unsigned char, size_t, void*)                                       \
  F(int, cuStreamCreate, void**, unsigned)                                                                   \
  F(int, cuStreamDestroy_v2, void*)                                                                          \
  F(int, cuStreamSynchronize, void*)                                                                         \
  F(int, cuStreamWaitEvent, void*, void*, unsigned)                                                          \
  F(int, cuStreamBeginCapture_v2, void*, int)                                                                \
  F(int, cuStreamEndCapture, void*, void**)                                                                  \
  F(int, cuEventCreate, void**, unsigned)                                                                    \
  F(int, cuEventRecord, void*, void*)                                                                        \
  F(int, cuEventDestroy_v2, void*)                                                                           \
  F(int, cuGraphInstantiateWithFlags, void**, void*, unsigned long long)                                     \
  F(int, cuGraphUpload, void*, void*)                                                                        \
  F(int, cuGraphLaunch, void*, void*)                                                                        \
  F(int, cuGraphDestroy, void*)                                                                              \
  F(int, cuGraphExecDestroy, void*)

// Those of CUDA 12.4, which only programs need.
#define COBIA_RECENT_DRIVER_FUNCTIONS(F) F(int, cuFuncGetParamInfo, void*, size_t, size_t*, size_t*)

#define COBIA_CUBLASLT_FUNCTIONS(F)                                                                         \
  F(size_t, cublasLtGetVersion)                                                                             \
  F(const char*, cublasLtGetStatusName, int)                                                                \
  F(int, cublasLtCreate, void**)                                                                            \
  F(int, cublasLtDestroy, void*)                                                                            \
  F(int, cublasLtMatmulDescCreate, void**, int, int)                                                        \
  F(int, cublasLtMatmulDescSetAttribute, void*, int, const void*, size_t)                                   \
  F(int, cublasLtMatmulDescDestroy, void*)                                                                  \
  F(int, cublasLtMatrixLayoutCreate, void**, int, uint64_t, uint64_t, int64_t)                              \
  F(int, cublasLtMatrixLayoutSetAttribute, void*, int, const void*, size_t)                                 \
  F(int, cublasLtMatrixLayoutDestroy, void*)                                                                \
  F(int, cublasLtMatmulPreferenceCreate, void**)                                                            \
  F(int, cublasLtMatmulPreferenceSetAttribute, void*, int, const void*, size_t)                             \
  F(int, cublasLtMatmulPreferenceDestroy, void*)                                                            \
  F(int, cublasLtMatmulAlgoGetHeuristic, void*, void*, void*, void*, void*, void*, void*, int, void*, int*) \
  F(int, cublasLtMatmulAlgoConfigGetAttribute, const void*, int, void*, size_t, size_t*)                    \
  F(int, cublasLtMatmul, void*, void*, const void*, const void*, void*, const void*, void*, const void*,    \
    const void*, void*, void*, void*, const void*, void*, size_t, void*)

#define COBIA_CUDNN_FUNCTIONS(F)                                              \
  F(size_t, cudnnGetVersion)                                                  \
  F(const char*, cudnnGetErrorString, int)                                    \
  F(void, cudnnGetLastErrorString, char*, size_t)                             \
  F(int, cudnnCreate, void**)                                                 \
  F(int, cudnnSetStream, void*, void*)                                        \
  F(int, cudnnBackendCreateDescriptor, int, void**)                           \
  F(int, cudnnBackendDestroyDescriptor, void*)                                \
  F(int, cudnnBackendSetAttribute, void*, int, int, int64_t, const void*)     \
  F(int, cudnnBackendGetAttribute, void*, int, int, int64_t, int64_t*, void*) \
  F(int, cudnnBackendFinalize, void*)                                         \
  F(int, cudnnBackendExecute, void*, void*, void*)

struct MemoryPoolProperties {  // CUmemPoolProps
  int allocation_type, handle_types, location_type, device;
  unsigned char rest[72] = {};
};

struct LaunchAttribute {  // CUlaunchAttribute
  int id;
  alignas(8) unsigned words[16];
};

struct LaunchConfig {  // CUlaunchConfig
  unsigned grid[3], block[3], shared;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct HeuristicResult {  // cublasLtMatmulHeuristicResult_t
  uint64_t algorithm[8];
  size_t workspace;
  int state, rest[5];
};

enum : int {
  CUDA_ERROR_INVALID_VALUE = 1,
  CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  CU_MEM_ALLOCATION_TYPE_PINNED = 1,
  CU_MEM_LOCATION_TYPE_DEVICE = 1,
  CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4,
  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
  CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3,
  CU_STREAM_CAPTURE_MODE_RELAXED = 2,
  CU_STREAM_NON_BLOCKING = 1,
  CU_EVENT_DISABLE_TIMING = 2,
  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14,
  CU_LAUNCH_ATTRIBUTE_COOPERATIVE = 2,
  CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4,
  CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
  CU_TENSOR_MAP_DATA_TYPE_UINT16 = 1,
  CU_TENSOR_MAP_INTERLEAVE_NONE = 0,
  CU_TENSOR_MAP_SWIZZLE_32B = 1,
  CU_TENSOR_MAP_SWIZZLE_64B = 2,
  CU_TENSOR_MAP_SWIZZLE_128B = 3,
  CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0,

  CUDA_R_32F = 0,
  CUDA_R_64F = 1,
  CUDA_R_16F = 2,
  CUDA_R_16BF = 14,
  CUBLAS_STATUS_NOT_SUPPORTED = 15,
  CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5,
  CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6,
  CUBLASLT_MATMUL_DESC_TRANSA = 3,
  CUBLASLT_MATMUL_DESC_TRANSB = 4,
  CUBLASLT_MATMUL_DESC_EPILOGUE = 7,
  CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8,
  CUBLASLT_EPILOGUE_BIAS = 4,
  CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1,
  CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5,
  CUBLASLT_REDUCTION_SCHEME_INPLACE = 1,
  CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2,
  CUBLASLT_ALGO_CONFIG_ID = 0,
  CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME = 3,
  CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID = 8,

  CUDNN_DATA_FLOAT = 0,
  CUDNN_DATA_DOUBLE = 1,
  CUDNN_DATA_HALF = 2,
  CUDNN_DATA_BFLOAT16 = 9,

  CUDNN_CROSS_CORRELATION = 1,

  CUDNN_HEUR_MODE_FALLBACK = 2,
  CUDNN_HEUR_MODE_A = 3,

  CUDNN_TYPE_HANDLE = 0,
  CUDNN_TYPE_DATA_TYPE = 1,
  CUDNN_TYPE_INT64 = 3,
  CUDNN_TYPE_FLOAT = 4,
  CUDNN_TYPE_DOUBLE = 5,
  CUDNN_TYPE_VOID_PTR = 6,
  CUDNN_TYPE_CONVOLUTION_MODE = 7,
  CUDNN_TYPE_HEUR_MODE = 8,
  CUDNN_TYPE_KNOB_TYPE = 9,
  CUDNN_TYPE_NUMERICAL_NOTE = 11,
  CUDNN_TYPE_BACKEND_DESCRIPTOR = 15,
  CUDNN_TYPE_BEHAVIOR_NOTE = 19,
  CUDNN_TYPE_CHAR = 24,

  CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR = 1,
  CUDNN_BACKEND_ENGINE_DESCRIPTOR = 2,
  CUDNN_BACKEND_ENGINECFG_DESCRIPTOR = 3,
  CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR = 4,
  CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR = 5,
  CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR = 7,
  CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR = 10,
  CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR = 11,
  CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR = 12,
  CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR = 15,
  CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR = 16,
  CUDNN_BACKEND_TENSOR_DESCRIPTOR = 17,

  CUDNN_ATTR_CONVOLUTION_COMP_TYPE = 100,
  CUDNN_ATTR_CONVOLUTION_CONV_MODE = 101,
  CUDNN_ATTR_CONVOLUTION_DILATIONS = 102,
  CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES = 103,
  CUDNN_ATTR_CONVOLUTION_POST_PADDINGS = 104,
  CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS = 105,
  CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS = 106,
  CUDNN_ATTR_ENGINEHEUR_MODE = 200,
  CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH = 201,
  CUDNN_ATTR_ENGINEHEUR_RESULTS = 202,
  CUDNN_ATTR_ENGINECFG_ENGINE = 300,
  CUDNN_ATTR_ENGINECFG_KNOB_CHOICES = 302,
  CUDNN_ATTR_EXECUTION_PLAN_HANDLE = 400,
  CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG = 401,
  CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE = 402,
  CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION = 405,
  CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE = 600,
  CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE = 601,
  CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA = 700,
  CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA = 701,
  CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC = 702,
  CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W = 703,
  CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X = 704,
  CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y = 705,
  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA = 706,
  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA = 707,
  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC = 708,
  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W = 709,
  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX = 710,
  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY = 711,
  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA = 712,
  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA = 713,
  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC = 714,
  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW = 715,
  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X = 716,
  CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY = 717,
  CUDNN_ATTR_OPERATIONGRAPH_HANDLE = 800,
  CUDNN_ATTR_OPERATIONGRAPH_OPS = 801,
  CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT = 900,
  CUDNN_ATTR_TENSOR_DATA_TYPE = 901,
  CUDNN_ATTR_TENSOR_DIMENSIONS = 902,
  CUDNN_ATTR_TENSOR_STRIDES = 903,
  CUDNN_ATTR_TENSOR_UNIQUE_ID = 906,
  CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS = 1000,
  CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS = 1001,
  CUDNN_ATTR_VARIANT_PACK_WORKSPACE = 1003,
  CUDNN_ATTR_ENGINE_OPERATION_GRAPH = 1300,
  CUDNN_ATTR_ENGINE_GLOBAL_INDEX = 1301,
  CUDNN_ATTR_ENGINE_NUMERICAL_NOTE = 1303,
  CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE = 1305,

  CUDNN_NUMERICAL_NOTE_TENSOR_CORE = 0,
  CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS = 1,
  CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION = 2,
  CUDNN_NUMERICAL_NOTE_FFT = 3,
  CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC = 4,
  CUDNN_NUMERICAL_NOTE_WINOGRAD = 5,
  CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4 = 6,
  CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6 = 7,
  CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13 = 8,

  CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION = 0,

  CUDNN_KNOB_TYPE_SPLIT_K = 0,
  CUDNN_KNOB_TYPE_SPLIT_K_SLC = 17,
  CUDNN_KNOB_TYPE_WORKSPACE = 25,
};

}  // namespace cobia
