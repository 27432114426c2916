"""The calls that go to the driver: launch a kernel, copy, fill. Those of libraries are in `libraries/`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from cobia.core.device import Device
from cobia.core.errors import CudaError
from cobia.core.plan import Call, Launcher
from cobia.cuda.plan.sources import include_path
from cobia.driver import memory
from cobia.driver.context import Context, get_context
from cobia.driver.kernel import Attribute, Kernel, Launch, load_kernel
from cobia.driver.nvrtc import Source
from cobia.driver.streams import Stream
from cobia.driver.tensor_map import TensorMap


class KernelError(CudaError):
    """One of our own kernels does not compile or load. That is a bug, which no other candidate may hide."""


@dataclass(frozen=True)
class KernelLaunch(Call[Stream]):
    """The kernel's parameters are the addresses of the command's operands, `scalars` and `tensor_maps`."""

    kernel: str
    source: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int
    attributes: tuple[Attribute, ...]
    operands: int
    scalars: bytes
    bad_index_at: int | None = None  # Where in `scalars` the kernel wants the address of `driver.bad_index`.
    read_only_flags: tuple[tuple[int, int], ...] = ()  # An operand, and where in `scalars` its flag is.
    tensor_maps: tuple[tuple[int, TensorMap], ...] = ()  # Each after the operand that it describes.

    @property
    def code(self) -> Source:
        return Source(self.kernel, self.source, include_path(self.kernel))

    def kernel_on(self, context: Context) -> Kernel:
        return load_kernel(context, self.code)

    def load(self, device: Device) -> Launcher[Stream]:
        context, scalars = get_context(device.ordinal), bytearray(self.scalars)
        if (at := self.bad_index_at) is not None:
            scalars[at : at + 8] = context.bad_index.address().to_bytes(8, "little")
        try:
            kernel = self.kernel_on(context)
            settings = bytes(scalars), self.shared, self.attributes, self.tensor_maps
            return Launch(kernel, self.grid, self.block, self.operands, *settings).__call__
        except CudaError as error:
            raise KernelError(*error.args) from error

    def in_graph(self, read_only: tuple[bool, ...]) -> KernelLaunch:
        scalars = bytearray(self.scalars)
        for operand, at in self.read_only_flags:
            scalars[at] = read_only[operand]
        return self if scalars == self.scalars else replace(self, scalars=bytes(scalars))


@dataclass(frozen=True)
class Memcpy(Call[Stream]):
    """To the first operand from the second."""

    nbytes: int

    def load(self, device: Device) -> Launcher[Stream]:
        context, nbytes = get_context(device.ordinal), self.nbytes
        return lambda at, stream: memory.copy_on_device(context, at[0], at[1], nbytes, stream)


@dataclass(frozen=True)
class Memset(Call[Stream]):
    byte: int
    nbytes: int

    def load(self, device: Device) -> Launcher[Stream]:
        context, byte, nbytes = get_context(device.ordinal), self.byte, self.nbytes
        return lambda at, stream: memory.fill(context, at[0], byte, nbytes, stream)
