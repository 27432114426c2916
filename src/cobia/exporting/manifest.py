"""What a file of version 1 says about its program. `docs/export-format.md` describes each field.

Users keep these files, so the names of the fields are fixed, and so are those of the records inside them.
"""

from __future__ import annotations

from math import prod
from typing import Any, Literal, NamedTuple

from cobia.compiler.branches import Branch
from cobia.core.dtypes import DType
from cobia.core.plan import Pointer
from cobia.cuda.libraries.cublaslt.gemm import Product
from cobia.cudnn.description import GraphDescription
from cobia.driver.context import Context
from cobia.driver.kernel import Attribute
from cobia.driver.tensor_map import TensorMap


class Port(NamedTuple):
    """An input or an output. It is dense, in row-major order."""

    name: str
    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Block(NamedTuple):
    """Memory that outlives a call. Each instance has its own, unless it is constant."""

    role: Literal["constant", "state", "random"]
    nbytes: int
    data: str | None  # The container's array with its first contents. With none it starts as zeros.


class Module(NamedTuple):
    kernel: str
    cubin: str  # An array of the container, as is the next.
    ptx: str | None  # None if it has instructions that no later GPU has.


class Launch(NamedTuple):
    """See `KernelLaunch`."""

    module: int
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared: int
    attributes: tuple[Attribute, ...]
    operands: int
    scalars: bytes
    bad_index_at: int | None
    read_only_flags: tuple[tuple[int, int], ...]
    tensor_maps: tuple[tuple[int, TensorMap], ...]


class Copy(NamedTuple):
    nbytes: int


class Fill(NamedTuple):
    byte: int
    nbytes: int


class Cudnn(NamedTuple):
    """See `CudnnExecute`."""

    graph: GraphDescription
    engine: int
    knobs: tuple[tuple[int, int], ...]
    workspace: int
    facts: tuple[str, ...]
    plan: str | None  # The array with the kernels that cuDNN compiled for it, if it did.


class Cublaslt(NamedTuple):
    """See `CublasLtMatmul`."""

    product: Product
    algorithm: bytes
    workspace: int


StoredCall = Launch | Copy | Fill | Cudnn | Cublaslt


class Step(NamedTuple):
    call: int
    operands: tuple[Pointer, ...]


class Entry(NamedTuple):
    """A function at one set of shapes. Its bases are its inputs, its outputs, and then all the blocks."""

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    commands: tuple[Step, ...]
    branches: tuple[Branch, ...]
    writes: tuple[int, ...]  # Bases.
    # For Python's callers alone:
    parameters: tuple[str, ...]  # The names of the positional arguments.
    fixed: dict[str, str]  # The arguments that were no arrays, and so are compiled in, by their `ascii`.
    result: Any  # Lists and dicts, around None and the positions of outputs.


class Versions(NamedTuple):
    """Of the machine that tuned it. A library that the program does not use has 0."""

    cobia: str
    arch: str
    sms: int
    cudnn: int
    cublaslt: int

    def is_like(self, context: Context) -> bool:
        return (self.arch, self.sms) == (context.arch, context.sm_count)


class Manifest(NamedTuple):
    versions: Versions
    metadata: dict[str, str]
    arena: int
    blocks: tuple[Block, ...]
    modules: tuple[Module, ...]
    calls: tuple[StoredCall, ...]
    entries: tuple[Entry, ...]
