"""Products together with more than `Fused` can hold. Only the compiler makes them, and only for a GPU.

One kernel on tensor cores may run the whole. It races the ops that the whole was made of.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import ClassVar

from cobia.core.dtypes import DType
from cobia.core.layout import Spec
from cobia.core.op import Op
from cobia.ops import fused
from cobia.ops.conv import Conv, Convolution
from cobia.ops.products import Matmul
from cobia.ops.program import Program

SKINNY_ROWS = 32  # Up to which a product with a layer's weights is bound by reading those.
_FEWEST_ROWS = 9  # With fewer, the matrix-vector kernel is faster.
_FEWEST_MULTIPLICATIONS = 1 << 20  # With fewer, the launch is all the time.


def column_dim(op: Op, inputs: Sequence[Spec]) -> int | None:
    """If `op`, under any epilogue, is a product for tensor cores: the dimension of its result's columns."""
    core, operands, _, _ = fused.split(op, inputs)
    return _column_dim(core, *operands) if core.takes_epilogue else None


@lru_cache(256)
def _column_dim(core: Op, *operands: Spec) -> int | None:
    dims = core.channel_dims(operands)
    if not dims or not operands[0].dtype.is_low_precision or not all(spec.numel for spec in operands):
        return None
    if isinstance(core, Convolution) and core.geometry.groups > 1:
        return None
    (result,), weights = core.infer(*operands), operands[1]
    depth = weights.numel // weights.shape[dims[1]] if isinstance(core, Convolution) else weights.shape[-2]
    is_large = result.numel >= max(_FEWEST_ROWS * result.shape[dims[0]], _FEWEST_MULTIPLICATIONS / depth)
    return dims[0] if is_large else None


def is_skinny(op: Op, inputs: Sequence[Spec]) -> bool:
    """Whether `op`, under any epilogue, multiplies a few 16-bit rows by weights laid out as in `linear`."""
    core, operands = core_of(op, inputs)
    if not isinstance(core, Matmul) or not operands[0].dtype.is_half:
        return False
    a, b = operands
    return prod(a.shape[:-1]) <= SKINNY_ROWS and prod(b.shape[:-2]) == 1 and b.strides[-2] == 1 < b.shape[-1]


def core_of(op: Op, inputs: Sequence[fused.Operand]) -> tuple[Op, Sequence[fused.Operand]]:
    """The op under all epilogues, and its inputs."""
    if isinstance(op, fused.Fused | ExtendedEpilogue):
        return core_of(op.op, inputs[: op.arity])
    return op, inputs


def with_core(op: Op, core: Op, fewer: int = 0) -> Op:
    """`core` under the epilogues of `op`. It takes so many inputs fewer than the op that it replaces."""
    if isinstance(op, fused.Fused | ExtendedEpilogue):
        return replace(op, op=with_core(op.op, core, fewer), arity=op.arity - fewer)
    return core


def is_one_matrix(op: Op, inputs: Sequence[Spec]) -> bool:
    """Of such a product: whether all its rows have the same weights. Only then can it sum its columns."""
    core, (_, weights), _, _ = fused.split(op, inputs)
    if isinstance(core, Convolution):
        return isinstance(core, Conv) or prod(core.geometry.stride) == 1
    return prod(weights.shape[:-2]) == 1


@dataclass(frozen=True)
class ExtendedEpilogue(Op):
    """`op` takes the first `arity` inputs. `program` takes its result, and then the rest.

    The outputs are the result of `op` if it is kept, those of `program` that are stored, and the sums.
    """

    op: Op  # A product, which may have an epilogue of its own.
    arity: int
    dim: int  # That of the columns.
    program: Program
    keeps: bool = False
    halves: bool = False  # The program takes the two halves of the columns as two inputs, as a gate does.
    sums: tuple[DType, ...] = ()  # So many of the program's last results are only summed, over all but `dim`.

    @property
    def name(self) -> str:
        notes = (
            ["kept"] * self.keeps + ["halves"] * self.halves + [str(self.program)] + ["sum"] * len(self.sums)
        )
        return f"{self.op.name}[{', '.join(notes)}]"

    @property
    def stored(self) -> int:
        return len(self.program.results) - len(self.sums)

    def intermediate_bytes(self, inputs: Sequence[Spec]) -> int:
        (result,) = self.op.infer(*inputs[: self.arity])
        return result.nbytes * (not self.keeps) + result.numel * sum(
            dtype.itemsize for dtype in self.program.dtypes[self.stored :]
        )

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (result,) = self.op.infer(*inputs[: self.arity])
        shape = list(result.shape)
        shape[self.dim] //= 1 + self.halves
        stored = (result.fresh(shape, dtype, result.order) for dtype in self.program.dtypes[: self.stored])
        row = [size if dim == self.dim else 1 for dim, size in enumerate(shape)]
        return (*[result] * self.keeps, *stored, *(result.fresh(row, dtype) for dtype in self.sums))


@dataclass(frozen=True)
class BackToBack(Op):
    """Two matrix products, each with any epilogue. `first` takes the first `arity` inputs.

    `second` takes its result, contiguous and seen with the shape `hidden`, and then the rest.
    """

    first: Op
    arity: int
    hidden: tuple[int, ...]
    second: Op

    WIDEST: ClassVar[int] = 192  # Of the input and the output. A thread's accumulators must hold its share.

    @property
    def name(self) -> str:
        return f"{self.first.name} then {self.second.name}"

    def intermediate_bytes(self, inputs: Sequence[Spec]) -> int:
        return inputs[0].fresh(self.hidden).nbytes

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.second.infer(inputs[0].fresh(self.hidden), *inputs[self.arity :])
