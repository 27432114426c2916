"""Loading kernels and launching them."""

from __future__ import annotations

import ctypes
import itertools
import math
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from cobia.core.cache import BoundedCache
from cobia.core.errors import ArgumentError, CudaError
from cobia.driver import api, nvrtc
from cobia.driver.api import check
from cobia.driver.context import Context
from cobia.driver.nvrtc import Source
from cobia.driver.streams import Stream
from cobia.driver.tensor_map import ALIGNMENT, NBYTES, MovableMaps, TensorMap

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
_CLUSTER_DIMENSION, _PORTABLE_CLUSTER = 4, 8  # An attribute's ID, and a number of blocks.

# A launch's `extra`: five words that point at the parameters and at their size, then that size.
_EXTRA = struct.Struct("6Q")
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0
# A CUlaunchConfig: grid, block, shared memory, stream, the address of the attributes, and their number.
_CONFIG = struct.Struct("7I2QI4x")
_STREAM_OFFSET, _AFTER_STREAM = 32, 40
_ATTRIBUTE = struct.Struct("I4x16I")  # A CUlaunchAttribute.


class Attribute(NamedTuple):
    """A `CUlaunchAttributeID`, and the leading 32-bit words of its value."""

    id: int
    words: tuple[int, ...]


# PDL: the kernel may start before the one ahead of it has ended, and must wait for that by itself.
PROGRAMMATIC_DEPENDENT_LAUNCH = Attribute(6, (1,))
# All blocks are resident at once, and so may wait for one another.
COOPERATIVE = Attribute(2, (1,))


def cluster(x: int, y: int = 1, z: int = 1) -> Attribute:
    """Thread block clusters of this shape, which must divide the grid's."""
    return Attribute(_CLUSTER_DIMENSION, (x, y, z))


class Kernel:
    """A function loaded on one device."""

    _module: Any = None

    def __init__(self, context: Context, name: str, image: bytes) -> None:
        driver = api.load()
        self.context = context
        self.name = name
        self._shared = 0
        self._lock = threading.Lock()
        with context, api.relaxed_capture_mode():
            self._module = check(driver.cuModuleLoadData(image))
            result = driver.cuModuleGetFunction(self._module, name.encode())
            if result[0]:
                raise CudaError(f"cannot load the kernel {name}: {api.describe(driver, result[0])}")
            self.function = result[1]
            self.parameter_starts: list[int] = []  # In bytes.
            self.parameter_ends: list[int] = []
            for index in itertools.count():
                result = driver.cuFuncGetParamInfo(self.function, index)
                if result[0].name == "CUDA_ERROR_INVALID_VALUE":  # The only way to learn their number.
                    break
                start, size = check(result)
                self.parameter_starts.append(start)
                self.parameter_ends.append(start + size)

    def __del__(self) -> None:
        if self._module is not None:
            self.context.retired.append(("cuModuleUnload", self._module))

    def allow_shared(self, nbytes: int) -> None:
        """Raise the limit on dynamic shared memory. It never falls, since launches share the kernel."""
        if not 0 <= nbytes <= self.context.max_shared:
            raise ArgumentError(
                f"the kernel {self.name} asks for {nbytes} bytes of shared memory, "
                f"but {self.context.name} allows {self.context.max_shared}"
            )
        driver = api.load()
        with self._lock:
            if nbytes > self._shared:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                with self.context:
                    check(driver.cuFuncSetAttribute(self.function, limit, nbytes))
                self._shared = nbytes

    def allow_large_clusters(self) -> None:
        driver = api.load()
        allowed = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        with self.context:
            check(driver.cuFuncSetAttribute(self.function, allowed, 1))


class Launch:
    """A kernel call with all but its addresses and its stream fixed.

    The kernel's parameters are `pointers` addresses, then `scalars`, which are already packed, and last
    one array of `tensor_maps`. Each of those comes with the position of its address.
    """

    def __init__(
        self,
        kernel: Kernel,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        pointers: int,
        scalars: bytes = b"",
        shared: int = 0,
        attributes: Sequence[Attribute] = (),
        tensor_maps: Sequence[tuple[int, TensorMap]] = (),
    ) -> None:
        self.kernel = kernel
        self.grid = _dimensions(kernel, "grid", grid, MAX_GRID)
        self.block = _dimensions(kernel, "block", block, MAX_BLOCK)
        if math.prod(self.block) > MAX_THREADS:
            raise ArgumentError(f"the block {self.block} of {kernel.name} has over {MAX_THREADS} threads")
        kernel.allow_shared(shared)
        if math.prod(dict(attributes).get(_CLUSTER_DIMENSION, ())) > _PORTABLE_CLUSTER:
            kernel.allow_large_clusters()
        ends = [0, *kernel.parameter_ends]
        before_maps = ends[-2 if tensor_maps else -1]  # The driver says how that array is aligned.
        if (given := 8 * pointers + len(scalars)) != before_maps:
            raise CudaError(f"the kernel {kernel.name} takes {before_maps} bytes of parameters, not {given}")
        with kernel.context:
            maps = b"".join([each.encode() for _, each in tensor_maps])
        self._parameters = (bytes(8 * pointers) + scalars).ljust(ends[-1] - len(maps), b"\0") + maps
        self._mapped = tuple([position for position, _ in tensor_maps])
        self._pack = _packer(pointers)
        self._shared, self._attributes = shared, attributes
        self._launch, self._function = kernel.context.guard(api.load().cuLaunchKernelEx), kernel.function
        self._local = threading.local()  # The driver reads the parameters with the GIL released.

    def __call__(self, addresses: tuple[int, ...], stream: Stream) -> None:
        if api.forked:
            api.refuse_fork()
        try:
            memory, at, rest, config, each, extra, move_maps = self._local.packet
        except AttributeError:
            memory, at, rest, config, each, extra, move_maps = self._local.packet = self._new_packet()
        self._pack(memory, at, stream.handle, rest, *addresses)
        if move_maps:
            move_maps(addresses)
        (status,) = self._launch(config, self._function, each, extra)
        if status:
            raise CudaError(
                f"cannot launch {self.kernel.name} on a grid of {self.grid} and blocks of {self.block}: "
                f"{api.describe(api.load(), status)}"
            )

    def _new_packet(self) -> tuple[bytearray, int, bytes, Any, int, int, Any]:
        """This thread's configuration, parameters, attributes and `extra` as one piece, and ways into it."""
        context, size = self.kernel.context, len(self._parameters)
        context.bind()
        maps_at = _CONFIG.size + size - NBYTES * len(self._mapped)
        attributes_at = _CONFIG.size + size + -size % 8
        extra_at = attributes_at + _ATTRIBUTE.size * len(self._attributes)
        # A graph refuses a cooperative launch with `extra`: it needs a pointer to each parameter.
        starts = self.kernel.parameter_starts if COOPERATIVE in self._attributes else []
        memory = bytearray(ALIGNMENT + extra_at + _EXTRA.size + 8 * len(starts))
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        lead = -(address + maps_at) % ALIGNMENT if self._mapped else 0
        start = address + lead
        extra, parameters = start + extra_at, start + _CONFIG.size
        attributes = start + attributes_at, len(self._attributes)
        packet = _CONFIG.pack(*self.grid, *self.block, self._shared, 0, *attributes) + self._parameters
        packet = packet.ljust(attributes_at, b"\0")
        for code, words in self._attributes:
            packet += _ATTRIBUTE.pack(code, *words, *[0] * (16 - len(words)))
        packet += _EXTRA.pack(_BUFFER_POINTER, parameters, _BUFFER_SIZE, extra + 40, _END, size)
        packet += struct.pack(f"{len(starts)}Q", *[parameters + at for at in starts])
        memory[lead : lead + len(packet)] = packet
        return (
            memory,
            lead + _STREAM_OFFSET,
            packet[_AFTER_STREAM : _CONFIG.size],
            api.load().CUlaunchConfig(_ptr=start),
            extra + _EXTRA.size if starts else 0,
            extra if size and not starts else 0,
            self._mapped and context.guard(MovableMaps(start + maps_at, self._mapped).move),
        )


@cache
def _packer(pointers: int) -> Callable[..., None]:
    """For the stream, the rest of the configuration as it is, and the addresses."""
    return struct.Struct(f"Q{_CONFIG.size - _AFTER_STREAM}s{pointers}Q").pack_into


_kernels: BoundedCache[tuple[Context, Source], Kernel] = BoundedCache(2048)


def image_of(source: Source, context: Context) -> bytes:
    return nvrtc.cubin(source, context.arch)


def load_kernel(context: Context, source: Source) -> Kernel:
    api.load()
    kernel = _kernels.get((context, source))
    if kernel is None:
        if len(_kernels) >= _kernels.capacity:
            context.tidy()
        kernel = Kernel(context, source.entry, image_of(source, context))
        _kernels.put((context, source), kernel)
    return kernel


def _dimensions(
    kernel: Kernel, what: str, sizes: int | Sequence[int], limits: tuple[int, ...]
) -> tuple[int, ...]:
    given = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    if len(given) > 3 or not all(1 <= size <= limit for size, limit in zip(given, limits, strict=False)):
        raise ArgumentError(f"the {what} {given} of {kernel.name} must lie between (1, 1, 1) and {limits}")
    return (*given, 1, 1, 1)[:3]
