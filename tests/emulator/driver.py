"""A stand-in for `cuda.bindings.driver`, with its types and statuses. Work is done when it is queued."""

import ctypes
import functools
import itertools
import math
import mmap
import threading
import time
import typing
from dataclasses import dataclass, field

from cuda.bindings import driver as real

from tests.emulator.machine import Function

NAME = b"Emulated GPU"
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 4,
    "L2_CACHE_SIZE": 1 << 20,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
}
CONTEXT = 0xC0
Mode = real.CUstreamCaptureMode


class Refusal(Exception):
    """A status other than success, by the end of its name."""


def require(condition, status="INVALID_VALUE"):
    if not condition:
        raise Refusal(status)


def call(method):
    """Give a method the bindings' convention: a status, then its results, which are None after a failure."""
    returns = method.__annotations__.get("return")
    count = 0 if returns is None else len(typing.get_args(returns)) or 1

    @functools.wraps(method)
    def wrapper(self, *arguments):
        self.counters[method.__name__] += 1
        try:
            result = method(self, *arguments)
        except Refusal as refusal:
            return (getattr(real.CUresult, f"CUDA_ERROR_{refusal}"), *[None] * count)
        return (real.CUresult.CUDA_SUCCESS, *(result if count > 1 else [result] * count))

    return wrapper


@dataclass(eq=False)
class Capture:
    origin: "Stream"
    mode: Mode
    thread: int = field(default_factory=threading.get_ident)
    steps: list = field(default_factory=list)
    ruined: bool = False

    def ruin(self, status="STREAM_CAPTURE_UNSUPPORTED"):
        self.ruined = True
        raise Refusal(status)


@dataclass(eq=False)
class Stream:
    capture: Capture | None = None
    unjoined: list = field(default_factory=list)


@dataclass
class Event:
    timing: bool
    time: float | None = None
    capture: Capture | None = None
    steps: list = field(default_factory=list)  # Of a forked stream, which whoever waits takes over.


@dataclass
class Module:
    function: Function
    handle: int  # The function's.


class Graph(list):
    """The steps of a finished capture."""


class Executable(list):
    """The steps of an instantiated graph."""


class PerThread(threading.local):
    context = 0
    outer_contexts = ()
    capture_mode = Mode.CU_STREAM_CAPTURE_MODE_GLOBAL


class Driver:
    def __init__(self, heap, counters):
        self.heap = heap
        self.counters = counters
        # By handle. Of the default streams only the legacy one is here: the others may differ by thread.
        self._objects = {real.CU_STREAM_LEGACY: Stream()}
        self._handles = itertools.count(0x1000, 0x10)
        self._captures = []
        self._thread = PerThread()

    def __getattr__(self, name):
        if name.startswith("cu"):
            raise AttributeError(f"the emulated driver lacks {name}; add it to {__file__}")
        return getattr(real, name)

    def _add(self, thing):
        self._need_context()
        self._objects[handle := next(self._handles)] = thing
        return handle

    def _get(self, handle, kind):
        thing = self._objects.get(int(handle))
        require(isinstance(thing, kind), "INVALID_HANDLE")
        return thing

    def _remove(self, handle, kind):
        self._get(handle, kind)
        del self._objects[int(handle)]

    def _need_context(self):
        require(self._thread.context, "INVALID_CONTEXT")

    def _stream(self, handle):
        if int(handle) == real.CU_STREAM_LEGACY:
            self._need_context()
        return self._get(handle, Stream)

    def _queue(self, stream, step):
        if capture := self._stream(stream).capture:
            require(not capture.ruined, "STREAM_CAPTURE_INVALIDATED")
            # A forked stream's steps wait until it is joined, so that a missing dependency shows.
            is_forked = self._stream(stream) is not capture.origin
            (self._stream(stream).unjoined if is_forked else capture.steps).append(step)
        else:
            step()

    def _unsafe_in_captures(self):
        """Begin a call that CUDA forbids beside a capture, unless the modes allow it."""
        self._need_context()
        mode, relaxed = self._thread.capture_mode, Mode.CU_STREAM_CAPTURE_MODE_RELAXED
        for capture in list(self._captures):
            ours = capture.thread == threading.get_ident() and relaxed not in (mode, capture.mode)
            if ours or mode == capture.mode == Mode.CU_STREAM_CAPTURE_MODE_GLOBAL:
                capture.ruin()

    # The device.

    @call
    def cuGetErrorString(self, status) -> bytes:
        return status.name.removeprefix("CUDA_ERROR_").replace("_", " ").lower().encode()

    @call
    def cuDriverGetVersion(self) -> int:
        return 13000

    @call
    def cuDeviceGetCount(self) -> int:
        return 1

    @call
    def cuDeviceGet(self, ordinal) -> real.CUdevice:
        require(ordinal == 0, "INVALID_DEVICE")
        return real.CUdevice(0)

    @call
    def cuDeviceGetName(self, length, device) -> bytes:
        return NAME.ljust(length, b"\0")

    @call
    def cuDeviceGetAttribute(self, key, device) -> int:
        return ATTRIBUTES[key.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @call
    def cuDeviceTotalMem(self, device) -> int:
        return self.heap.capacity

    @call
    def cuDevicePrimaryCtxRetain(self, device) -> real.CUcontext:
        return real.CUcontext(CONTEXT)

    @call
    def cuCtxSetCurrent(self, context):
        self._thread.context = int(context)

    @call
    def cuCtxGetCurrent(self) -> real.CUcontext:
        return real.CUcontext(self._thread.context)

    @call
    def cuCtxPushCurrent(self, context):
        self._thread.outer_contexts += (self._thread.context,)
        self._thread.context = int(context)

    @call
    def cuCtxPopCurrent(self) -> real.CUcontext:
        self._need_context()
        popped, (*outer, self._thread.context) = self._thread.context, self._thread.outer_contexts
        self._thread.outer_contexts = tuple(outer)
        return real.CUcontext(popped)

    @call
    def cuCtxGetDevice(self) -> real.CUdevice:
        self._need_context()
        return real.CUdevice(0)

    @call
    def cuCtxResetPersistingL2Cache(self):
        self._need_context()

    @call
    def cuCtxSynchronize(self):
        self._need_context()
        for capture in list(self._captures):
            capture.ruin()

    # Memory.

    @call
    def cuMemGetInfo(self) -> tuple[int, int]:
        self._need_context()
        return max(self.heap.limit - self.heap.used, 0), self.heap.capacity

    @call
    def cuMemAlloc(self, size) -> real.CUdeviceptr:
        self._unsafe_in_captures()
        require(size > 0)
        require(address := self.heap.allocate(size), "OUT_OF_MEMORY")
        return real.CUdeviceptr(address)

    @call
    def cuMemFree(self, address):
        self._unsafe_in_captures()
        require(self.heap.free(int(address)))

    @call
    def cuPointerGetAttribute(self, key, address) -> int:
        require(key.name == "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL", "NOT_SUPPORTED")
        require(address >= 1 << 32)  # The heap is mapped far above this.
        return 0

    @call
    def cuMemHostAlloc(self, size, flags) -> int:
        self._unsafe_in_captures()
        self._add(pages := mmap.mmap(-1, size))
        pages.write(b"\xff" * size)
        return ctypes.addressof(ctypes.c_char.from_buffer(pages))

    @call
    def cuMemHostGetDevicePointer(self, address, flags) -> real.CUdeviceptr:
        self._need_context()
        return real.CUdeviceptr(address)

    @call
    def cuMemcpyAsync(self, destination, source, nbytes, stream):
        def copy():
            self.heap.check_range("a copy's read", int(source), nbytes)
            self.heap.check_range("a copy's write", int(destination), nbytes)
            ctypes.memmove(int(destination), int(source), nbytes)

        require(int(destination) and int(source))
        self._queue(stream, copy)

    @call
    def cuMemsetD8Async(self, address, byte, nbytes, stream):
        def fill():
            self.heap.check_range("a fill", int(address), nbytes)
            ctypes.memset(int(address), byte, nbytes)

        require(int(address))
        self._queue(stream, fill)

    # Streams and events.

    @call
    def cuStreamCreate(self, flags) -> real.CUstream:
        return real.CUstream(self._add(Stream()))

    @call
    def cuStreamDestroy(self, stream):
        self._remove(stream, Stream)

    @call
    def cuStreamGetCtx(self, stream) -> real.CUcontext:
        self._stream(stream)
        return real.CUcontext(CONTEXT)

    @call
    def cuStreamSynchronize(self, stream):
        if capture := self._stream(stream).capture:
            capture.ruin()
        self._unsafe_in_captures()

    @call
    def cuStreamWaitEvent(self, stream, event, flags):
        stream, event = self._stream(stream), self._get(event, Event)
        if stream.capture and stream.capture is not event.capture:
            stream.capture.ruin("STREAM_CAPTURE_ISOLATION")
        if event.capture in self._captures:
            stream.capture = event.capture
            (stream.capture.steps if stream is stream.capture.origin else stream.unjoined).extend(event.steps)
            event.steps.clear()

    @call
    def cuEventCreate(self, flags) -> real.CUevent:
        return real.CUevent(self._add(Event(not flags & int(real.CUevent_flags.CU_EVENT_DISABLE_TIMING))))

    @call
    def cuEventRecord(self, event, stream):
        event = self._get(event, Event)
        stream = self._stream(stream)
        event.capture, event.time = stream.capture, time.perf_counter()
        event.steps, stream.unjoined = stream.unjoined, []

    @call
    def cuEventRecordWithFlags(self, handle, stream, flags):
        event = self._get(handle, Event)
        require(flags == int(real.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL), "NOT_SUPPORTED")
        require(self._stream(stream).capture, "ILLEGAL_STATE")

        def record():
            event.capture, event.time = None, time.perf_counter()

        self._queue(stream, record)

    @call
    def cuEventQuery(self, event):
        if capture := self._get(event, Event).capture:
            capture.ruin("CAPTURED_EVENT")
        self._unsafe_in_captures()

    @call
    def cuEventSynchronize(self, event):
        Driver.cuEventQuery.__wrapped__(self, event)

    @call
    def cuEventElapsedTime(self, start, end) -> float:
        start, end = self._get(start, Event), self._get(end, Event)
        require(
            all(event.timing and event.time and not event.capture for event in (start, end)), "INVALID_HANDLE"
        )
        return (end.time - start.time) * 1000

    # Kernels.

    @call
    def cuModuleLoadData(self, image) -> real.CUmodule:
        require(image.startswith(b"emulated\0"), "INVALID_IMAGE")
        function = Function(*image.decode().split("\0")[1:])
        return real.CUmodule(self._add(Module(function, self._add(function))))

    @call
    def cuModuleUnload(self, module):
        self._remove(self._get(module, Module).handle, Function)
        self._remove(module, Module)

    @call
    def cuModuleGetFunction(self, module, name) -> real.CUfunction:
        module = self._get(module, Module)
        require(module.function.name == name.decode(), "NOT_FOUND")
        return real.CUfunction(module.handle)

    @call
    def cuFuncGetParamInfo(self, function, index) -> tuple[int, int]:
        parameters = self._get(function, Function).parameters
        require(index < len(parameters))
        return parameters[index]

    @call
    def cuFuncGetAttribute(self, key, function) -> int:
        require(key.name == "CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES", "NOT_SUPPORTED")
        return self._get(function, Function).static_shared

    @call
    def cuFuncSetAttribute(self, function, key, value):
        function = self._get(function, Function)
        require(key.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES", "NOT_SUPPORTED")
        require(function.static_shared + value <= ATTRIBUTES["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"])
        function.shared_limit = value

    @call
    def cuLaunchKernelEx(self, config, handle, *parameters):
        grid, block = ([getattr(config, f"{name}Dim{axis}") for axis in "XYZ"] for name in ("grid", "block"))
        cluster = 1
        for attribute in attributes_of(config):
            if attribute.id.name == "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION":
                shape = attribute.value.clusterDim
                cluster = shape.x
                require(shape.y == shape.z == 1, "NOT_SUPPORTED")
                require(0 < cluster <= 8 and grid[0] % cluster == 0, "INVALID_CLUSTER_SIZE")
            else:
                early = attribute.id.name == "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"
                require(early and attribute.value.programmaticStreamSerializationAllowed, "NOT_SUPPORTED")
        settings = *grid, *block, config.sharedMemBytes, config.hStream
        Driver.cuLaunchKernel.__wrapped__(self, handle, *settings, *parameters, cluster)

    @call
    def cuLaunchKernel(
        self, handle, gx, gy, gz, bx, by, bz, shared, stream, separate_parameters, extra, cluster=1
    ):
        function, grid, block = self._get(handle, Function), (gx, gy, gz), (bx, by, bz)
        require(not separate_parameters, "NOT_SUPPORTED")
        require(min(grid + block) > 0 and gx < 1 << 31 and max(gy, gz) < 1 << 16)
        require(math.prod(block) <= 1024 and bz <= 64 and shared <= function.shared_limit)
        parameters = unpack_extra(extra) if extra else b""  # A copy, which a graph keeps.
        require(len(parameters) == function.parameter_bytes)

        def launch():
            self._get(handle, Function)  # A graph may have outlived the module.
            self.counters["launches"] += 1
            try:
                function.run(grid, block, shared, parameters, cluster)
            finally:
                self.heap.check_guards(function.name, parameters)

        self._queue(stream, launch)

    # Graphs.

    @call
    def cuThreadExchangeStreamCaptureMode(self, mode) -> Mode:
        previous, self._thread.capture_mode = self._thread.capture_mode, mode
        return previous

    @call
    def cuStreamBeginCapture(self, handle, mode):
        require(int(handle) > 1, "STREAM_CAPTURE_UNSUPPORTED")
        stream = self._stream(handle)
        require(not stream.capture, "ILLEGAL_STATE")
        stream.capture = Capture(stream, mode)
        self._captures.append(stream.capture)

    @call
    def cuStreamIsCapturing(self, stream) -> real.CUstreamCaptureStatus:
        capture = self._stream(stream).capture
        status = "NONE" if not capture else "INVALIDATED" if capture.ruined else "ACTIVE"
        return getattr(real.CUstreamCaptureStatus, f"CU_STREAM_CAPTURE_STATUS_{status}")

    @call
    def cuStreamEndCapture(self, stream) -> real.CUgraph:
        stream = self._stream(stream)
        require(capture := stream.capture, "ILLEGAL_STATE")
        require(capture.origin is stream, "STREAM_CAPTURE_UNMATCHED")
        self._captures.remove(capture)
        for joined in list(self._objects.values()):
            if isinstance(joined, Stream) and joined.capture is capture:
                joined.capture = None
        require(not capture.ruined, "STREAM_CAPTURE_INVALIDATED")
        return real.CUgraph(self._add(Graph(capture.steps)))

    @call
    def cuGraphInstantiate(self, graph, flags) -> real.CUgraphExec:
        return real.CUgraphExec(self._add(Executable(self._get(graph, Graph))))

    @call
    def cuGraphLaunch(self, executable, stream):
        if capture := self._stream(stream).capture:
            capture.ruin()
        for step in self._get(executable, Executable):
            step()

    @call
    def cuGraphDestroy(self, graph):
        self._remove(graph, Graph)

    @call
    def cuGraphExecDestroy(self, executable):
        self._remove(executable, Executable)


def attributes_of(config):
    """`config.attrs` is empty where the config was made from an address."""
    first = ctypes.c_size_t.from_address(config.getPtr() + 40).value
    return [real.CUlaunchAttribute(_ptr=first + 72 * at) for at in range(config.numAttrs)]


def unpack_extra(address):
    words, options = ctypes.cast(address, ctypes.POINTER(ctypes.c_size_t)), {}
    while key := words[2 * len(options)]:
        options[key] = words[2 * len(options) + 1]
    size = ctypes.c_size_t.from_address(options[real.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT])
    return ctypes.string_at(options[real.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT], size.value)
