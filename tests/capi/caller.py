"""A user of the C library, through ctypes. It runs in a process of its own, on a GPU or on the stand-ins."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, c_int, c_int32, c_size_t, c_void_p

import numpy as np

from tests.capi.building import STAND_INS
from tests.capi.table import CONV_DIRECTIONS, DTYPES, assert_close

GUARD = 256  # Bytes on either side of a tensor.
library = driver = cudnn = None


def load(path, stand_ins):
    global library, driver, cudnn
    if stand_ins:  # Once they are loaded, they answer to the real libraries' names.
        driver, cudnn, _ = (ctypes.CDLL(f"{stand_ins}/{name}") for name in STAND_INS)
    else:
        from cobia.cuda.libraries.cublaslt import api
        from cobia.cudnn import loader

        api.library()
        driver, cudnn = ctypes.CDLL("libcuda.so.1"), loader.load().dll
    library = bind(path)
    cuda("cuInit", 0)
    use_device(0)


def bind(path):
    bound = ctypes.CDLL(str(path))
    bound.cobia_last_error.restype = bound.cobia_version.restype = c_char_p
    bound.cobia_conv_plan_workspace_size.restype = c_size_t
    return bound


def cuda(name, *arguments):
    status = getattr(driver, name)(*arguments)
    assert status == 0, f"{name} failed with {status}"


def created(name, *arguments):
    result = c_void_p()
    cuda(name, byref(result), *arguments)
    return result


def use_device(ordinal):
    cuda("cuCtxSetCurrent", created("cuDevicePrimaryCtxRetain", ordinal))


def counter(stand_in, name):
    return c_int.in_dll(stand_in, name).value


def check(status):
    assert status == 0, library.cobia_last_error().decode()


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def in_threads(count, function):
    """`function(number)` in so many new threads, which start together."""
    barrier = threading.Barrier(count)

    def work(number):
        use_device(0)
        barrier.wait()
        function(number)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, range(count)))


@contextmanager
def new_stream():
    stream = created("cuStreamCreate", 1)  # It does not wait for the default stream.
    yield stream
    cuda("cuStreamDestroy_v2", stream)


class Memory(ExitStack):
    """An array on the device, `offset` elements off alignment, between guards of NaN."""

    def __init__(self, array, offset=0):
        super().__init__()
        self.like, self.start = array, GUARD + offset * array.itemsize
        self.bytes = np.full(self.start + array.nbytes + GUARD, 0xFF, np.uint8)
        self.bytes[self.start : -GUARD] = array.ravel().view(np.uint8)
        self.base = created("cuMemAlloc_v2", c_size_t(self.bytes.size))
        self.callback(cuda, "cuMemFree_v2", self.base)
        self.pointer = c_void_p(self.base.value + self.start)
        cuda("cuMemcpyHtoD_v2", self.base, c_void_p(self.bytes.ctypes.data), c_size_t(self.bytes.size))
        cuda("cuStreamSynchronize", None)

    def read(self):
        cuda("cuMemcpyDtoH_v2", c_void_p(self.bytes.ctypes.data), self.base, c_size_t(self.bytes.size))
        assert {*self.bytes[: self.start], *self.bytes[-GUARD:]} == {0xFF}, "a write went outside the tensor"
        return (
            self.bytes[self.start : -GUARD].view(self.like.dtype).reshape(self.like.shape).astype(np.float64)
        )


class Call(ExitStack):
    """One function on one case, with its tensors on the device. The result starts out as rubbish."""

    def __init__(self, case, direction, dtype, offsets=(0, 0, 0, 0), tensors=None):
        super().__init__()
        self.case, self.direction, self.dtype = case, direction, dtype
        tensors = tensors or case.tensors(dtype)
        *inputs, self.expected = (tensors[name] for name in case.directions[direction])
        self.out = tensors["y"].shape[2:]
        arrays = [array.astype(DTYPES[dtype]) for array in (*inputs, np.full(self.expected.shape, 77.0))]
        self.memories = [self.enter_context(Memory(*each)) for each in zip(arrays, offsets, strict=False)]

    def pointers(self, workspace, size):
        extra = [] if self.case.pools else [workspace, c_size_t(size)]
        return [*(memory.pointer for memory in self.memories), *extra]

    def run(self, stream=None, workspace=None, size=0, prefix="cobia_", out=None):
        function = getattr(library, prefix + self.case.name(self.direction, self.dtype))
        check(function(*self.case.integers(out or self.out), *self.pointers(workspace, size), stream))

    def run_plan(self, plan, stream=None, workspace=None, size=0):
        check(library.cobia_conv_plan_run(plan, *self.pointers(workspace, size), stream))

    def plan(self):
        plan = c_void_p()
        check(library.cobia_conv_plan_create(problem_of(self.case, self.direction, self.dtype), byref(plan)))
        self.callback(library.cobia_conv_plan_destroy, plan)
        return plan

    def result(self, stream=None):
        cuda("cuStreamSynchronize", stream)
        return self.memories[-1].read()

    def verify(self, stream=None):
        assert_close(self.result(stream), self.expected, self.dtype, (self.case, self.direction, self.dtype))


def verify(case, direction, dtype, offsets=(0, 0, 0, 0), stream=None, **options):
    with Call(case, direction, dtype, offsets) as call:
        call.run(stream, **options)
        call.verify(stream)


def problem_of(case, direction, dtype):
    """A `cobia_conv_problem`."""
    arrays = (case.image, (), case.kernel, case.stride, case.pad, case.dilation, case.output_pad)
    kind = (
        case.family != "conv",
        len(case.image),
        [*CONV_DIRECTIONS].index(direction),
        [*DTYPES].index(dtype),
    )
    sizes = [size for array in arrays for size in (*array, 0, 0, 0)[:3]]
    return (c_int32 * 29)(*kind, case.batch, case.c_in, case.c_out, *sizes, case.groups)
