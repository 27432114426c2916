"""The library: its constants, its objects and its handles.

Its functions have no prototypes, which makes them quicker to call: a Python int goes as a C int, and anything
wider must be wrapped.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from ctypes import byref, c_float, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from cobia.core.dtypes import bfloat16, float16, float32, float64
from cobia.core.errors import CudaError, LibraryError
from cobia.driver import libraries

CUDA_R_32F = 0
CUDA_R_64F = 1
CUDA_R_16F = 2
CUDA_R_16BF = 14
CUBLAS_STATUS_NOT_SUPPORTED = 15
CUBLAS_COMPUTE_16F = 64
CUBLAS_COMPUTE_32F = 68
CUBLAS_COMPUTE_64F = 70
CUBLAS_COMPUTE_32F_FAST_TF32 = 77
CUBLAS_OP_N = 0
CUBLAS_OP_T = 1
CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5
CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6
CUBLASLT_MATMUL_DESC_TRANSA = 3
CUBLASLT_MATMUL_DESC_TRANSB = 4
CUBLASLT_MATMUL_DESC_EPILOGUE = 7
CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8
CUBLASLT_EPILOGUE_DEFAULT = 1
CUBLASLT_EPILOGUE_RELU = 2
CUBLASLT_EPILOGUE_BIAS = 4
CUBLASLT_EPILOGUE_GELU = 32
CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5  # Those of B, C and D follow.
CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_A_BYTES = 16  # Likewise.
CUBLASLT_REDUCTION_SCHEME_INPLACE = 1
CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2
CUBLASLT_ALGO_CONFIG_ID = 0
CUBLASLT_ALGO_CONFIG_TILE_ID = 1
CUBLASLT_ALGO_CONFIG_SPLITK_NUM = 2
CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME = 3
CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING = 4
CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION = 5
CUBLASLT_ALGO_CONFIG_STAGES_ID = 6
CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID = 8

# The cluster shapes of up to four blocks: automatic, 1x1, 2x1, 4x1, 1x2, 2x2, 1x4, 3x1 and 1x3.
SMALL_CLUSTERS = frozenset({0, 2, 3, 4, 5, 6, 8, 17, 32})

DATA_TYPES = {float16: CUDA_R_16F, bfloat16: CUDA_R_16BF, float32: CUDA_R_32F, float64: CUDA_R_64F}
ITEM_SIZES = {code: dtype.itemsize for dtype, code in DATA_TYPES.items()}

cublasLtMatmulAlgo_t = c_uint64 * 8


class cublasLtMatmulHeuristicResult_t(ctypes.Structure):
    _fields_ = (
        ("algo", cublasLtMatmulAlgo_t),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


@cache
def path() -> str:
    return str(libraries.find("cublasLt", "cuBLASLt").abs_path)


@cache
def library() -> ctypes.CDLL:
    try:
        dll = ctypes.CDLL(path())
    except OSError as error:
        raise LibraryError(f"{path()} could not be loaded: {error}. {libraries.INSTALL_HINT}") from error
    dll.cublasLtGetVersion.restype = c_size_t
    dll.cublasLtGetStatusName.restype = dll.cublasLtGetStatusString.restype = ctypes.c_char_p
    return dll


def version() -> tuple[int, int, int]:
    major, rest = divmod(library().cublasLtGetVersion(), 10000)
    return major, rest // 100, rest % 100


def failure(function: str, status: int) -> CudaError:
    name, meaning = library().cublasLtGetStatusName(status), library().cublasLtGetStatusString(status)
    return CudaError(f"{function} failed with {name.decode()}: {meaning.decode()}")


def call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        raise failure(function, status)


def read(function: str, algo: Any, attribute: int, c_type: Any = c_uint32) -> int:
    value = c_type()
    call(function, algo, attribute, byref(value), c_size_t(ctypes.sizeof(value)), byref(c_size_t()))
    return int(value.value)


class Descriptor:
    """An object of cuBLASLt's that frees itself. `kind` is the stem of its functions' names."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self.kind = kind
        self.pointer = c_void_p()
        call(f"{kind}Create", byref(self.pointer), *arguments)
        weakref.finalize(self, getattr(library(), f"{kind}Destroy"), self.pointer).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        call(
            f"{self.kind}SetAttribute", self.pointer, attribute, byref(value), c_size_t(ctypes.sizeof(value))
        )


_handles_lock = threading.Lock()
_handles: dict[int, Descriptor] = {}


def handle_for(ordinal: int) -> c_void_p:
    """The handle of a device, whose context must be current. Threads may share it."""
    with _handles_lock:
        if ordinal not in _handles:
            _handles[ordinal] = Descriptor("cublasLt")
        return _handles[ordinal].pointer
