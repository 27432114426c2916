"""Running compiled kernels: Python's side of runtime.cpp."""

import ctypes
import functools
import itertools
import threading

from tests.emulator import build

TIME_LIMIT = 300.0  # Seconds of processor time for one launch. pytest-timeout cannot interrupt a kernel.
Dim3 = ctypes.c_uint * 3
_turn = threading.RLock()


class KernelFault(BaseException):
    """A kernel broke a rule. Not an `Exception`, so that no fall-back to another candidate can hide it."""


class _Kernel(ctypes.Structure):
    _fields_ = [
        ("run_thread", ctypes.c_void_p),
        ("shared_begin", ctypes.c_size_t),
        ("shared_end", ctypes.c_size_t),
        ("offsets", ctypes.POINTER(ctypes.c_uint)),
        ("sizes", ctypes.POINTER(ctypes.c_uint)),
    ]


@functools.cache
def _launcher():
    launch = ctypes.CDLL(str(build.runtime()), ctypes.RTLD_GLOBAL).emulator_launch  # Kernels link to it.
    size = ctypes.c_size_t
    shape = Dim3, Dim3, ctypes.c_int, size
    launch.argtypes = [ctypes.POINTER(_Kernel), *shape, ctypes.c_char_p, size, ctypes.c_double]
    launch.restype = ctypes.c_char_p
    return launch


class Function:
    """A loaded kernel."""

    def __init__(self, name, path):
        with _turn:
            self._launch = _launcher()
        self.name = name
        self._kernel = kernel = _Kernel.in_dll(ctypes.CDLL(str(path)), "emulated_kernel")
        self.static_shared = kernel.shared_end - kernel.shared_begin
        self.shared_limit = max((48 << 10) - self.static_shared, 0)  # Dynamic, until the driver raises it.
        self.parameters = list(zip(kernel.offsets, itertools.takewhile(bool, kernel.sizes), strict=False))
        self.parameter_bytes = sum(self.parameters[-1]) if self.parameters else 0

    def run(self, grid, block, shared, packed, cluster=1):
        with _turn:
            fault = self._launch(
                self._kernel, Dim3(*grid), Dim3(*block), cluster, shared, packed, len(packed), TIME_LIMIT
            )
        if fault:
            raise KernelFault(f"kernel {self.name}: {fault.decode()}")
