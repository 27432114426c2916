"""One description of each array library, so that a test is written once for all."""

import importlib
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import cobia as cb
from cobia.core.interceptor import current_interceptor
from tests.conftest import REAL_GPU


class PyTorch:
    mutable, kind = True, torch.Tensor

    def __init__(self, device):
        self.device = device

    def make(self, values):
        if values.dtype.name == "bfloat16":
            return self.make(values.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(values.copy()).to(self.device)

    def read(self, array):
        if array.dtype is torch.bfloat16:
            return self.read(array.view(torch.int16)).view(cb.bfloat16.numpy)
        return array.detach().cpu().numpy()

    def address(self, array):
        return array.data_ptr()

    def bytes_in_use(self):
        return torch.cuda.memory_allocated()

    @contextmanager
    def stream(self):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            yield stream.cuda_stream

    def capture(self, work):
        # A thread of JAX's polls its streams, which invalidates a capture in the stricter mode.
        mode = "thread_local" if "jax" in sys.modules else "global"
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode=mode):
            result = work()
        return graph.replay, result


class CuPy:
    mutable, device = True, "cuda"

    def __init__(self):
        if not REAL_GPU:
            sys.modules["cupy"] = importlib.import_module("tests.interop.fake_cupy")
        self.cupy = pytest.importorskip("cupy")
        self.kind = self.cupy.ndarray

    def make(self, values):
        return self.cupy.asarray(values)

    def read(self, array):
        return array.get()

    def address(self, array):
        return array.data.ptr

    def bytes_in_use(self):
        return self.cupy.get_default_memory_pool().used_bytes()

    @contextmanager
    def stream(self):
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            yield stream.ptr

    def capture(self, work):
        cb.cuda.synchronize()
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                result = work()
            finally:
                graph = stream.end_capture()
        return graph.launch, result


class Jax:
    mutable = False

    def __init__(self, device):
        self.device, self.jax = device, importlib.import_module("jax")
        self.kind, self._where = self.jax.Array, self.jax.devices("cpu" if device == "cpu" else "gpu")[0]

    def make(self, values):
        return self.jax.device_put(values, self._where)

    def read(self, array):
        return np.asarray(array)

    def address(self, array):
        return array.unsafe_buffer_pointer()


class Numba:
    mutable, kind, device = True, cb.Tensor, "cuda"

    def __init__(self):
        self.cuda, self._stream = pytest.importorskip("numba.cuda"), 0

    def make(self, values):
        return self.cuda.to_device(values, stream=self._stream)

    def read(self, array):
        return array.numpy() if isinstance(array, cb.Tensor) else array.copy_to_host()

    def address(self, array):
        return array.__cuda_array_interface__["data"][0]

    @contextmanager
    def stream(self):
        ours = cb.cuda.Stream()  # Numba's own streams wait for the default one, which would hide a race.
        self._stream = self.cuda.external_stream(ours.handle)
        yield ours.handle


class OnlyDlpack:
    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **asked):
        with current_interceptor.override(None):  # If the array is ours, it must not let on.
            return self.array.__dlpack__(**asked)


class OnlyInterface:
    def __init__(self, array):
        self.array = array

    @property
    def __cuda_array_interface__(self):
        with current_interceptor.override(None):
            return self.array.__cuda_array_interface__


class Stranger:
    """Arrays of which nothing is known but one protocol. They are CuPy's on a GPU, and else our own."""

    mutable, kind = True, cb.Tensor

    def __init__(self, disguise, device):
        self._disguise, self.device = disguise, device
        self._maker = CuPy() if REAL_GPU and device == "cuda" else None

    def make(self, values):
        real = self._maker.make(values) if self._maker else cb.asarray(values.copy(), device=self.device)
        return self._disguise(real)

    def read(self, array):
        return cb.asarray(array).numpy()

    def address(self, array):
        return cb.asarray(array.array).address

    def stream(self):
        return self._maker.stream()


_MAKERS = {
    "torch-cpu": lambda: PyTorch("cpu"),
    "torch": lambda: PyTorch("cuda"),
    "cupy": CuPy,
    "jax-cpu": lambda: Jax("cpu"),
    "jax": lambda: Jax("cuda"),
    "numba": Numba,
    "dlpack-cpu": lambda: Stranger(OnlyDlpack, "cpu"),
    "dlpack": lambda: Stranger(OnlyDlpack, "cuda"),
    "interface": lambda: Stranger(OnlyInterface, "cuda"),
}


def library_named(name):
    return _MAKERS[name]()


def libraries(*names, without=()):
    """Run a test with each of these as its `library`, by default with all."""
    chosen = [name for name in names or _MAKERS if name not in without]
    params = [
        pytest.param(name, marks=[pytest.mark.gpu] * (name in ("torch", "jax", "numba"))) for name in chosen
    ]
    return pytest.mark.parametrize("library", params, indirect=True)
