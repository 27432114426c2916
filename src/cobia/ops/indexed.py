"""The Ops behind all indexing by integer arrays.

They work on a box of positions, which is the shape of each index array. One index array picks along each of
the table's `dims`. Its other dimensions follow the position's coordinates, in order: each is at least as long
as the box, or has size 1 and is broadcast. So with `dims == (0,)`, position (a, b) stands for the element
`table[index[a, b], a, b]`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import ClassVar, NamedTuple

from cobia.core import dispatch
from cobia.core.dtypes import DType
from cobia.core.errors import OutOfRangeError
from cobia.core.layout import Shape, Spec
from cobia.core.op import Gradients, Op, require_indices
from cobia.core.tensor import Tensor
from cobia.ops.conversion import Convert, Fill
from cobia.ops.elementwise import Elementwise
from cobia.ops.fused import Fused
from cobia.ops.program import Program
from cobia.ops.reduce import PROD_BACKWARD
from cobia.ops.strides import elementwise_order

REDUCTIONS = ("sum", "prod", "amax", "amin")


class Lookup(NamedTuple):
    """How index arrays address a table."""

    dims: Shape
    wraps: bool = False  # Negative indices count from the end.

    def check(self, table: Spec, indices: Sequence[Spec]) -> None:
        for dim, index in zip(self.dims, indices, strict=True):
            require_indices("indices", index)
            if index.numel and not table.shape[dim]:
                raise OutOfRangeError("every index is out of range for a dimension of size 0")

    def other_dims(self, ndim: int) -> list[int]:
        return [dim for dim in range(ndim) if dim not in self.dims]

    def origins(self, table: Spec, box: Shape) -> Spec:
        """For each position, the element that it would stand for if its indices were all zero."""
        dims = self.other_dims(table.ndim)
        return table.view(box, [table.strides[dim] if table.shape[dim] > 1 else 0 for dim in dims])


@dataclass(frozen=True)
class Gather(Op):
    """From a table and index arrays, to the element of each position."""

    lookup: Lookup
    padding: int | None = None  # An index that passes no gradient back.
    contiguous: bool = True  # If not, the result follows the table and the indices, as in `table[indices]`.

    takes_epilogue: ClassVar[bool] = True

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        table, *indices = inputs
        self.lookup.check(table, indices)
        box = indices[0].shape
        order = None if self.contiguous else elementwise_order([self.lookup.origins(table, box), *indices])
        return (table.fresh(box, order=order),)

    def loading(self, position: int, inputs: Sequence[Spec], dtype: DType) -> Op | None:
        widen = putting(inputs[0]._replace(dtype=dtype), inputs[0])
        return Fused(self, len(inputs), widen)

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return range(1, len(wanted))

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        (table, *indices, _), (cotangent,) = operands, cotangents
        assert cotangent is not None
        op = GatherBackward(self.lookup, table.spec.fresh(order=table.spec.order), self.padding)
        return [dispatch.apply(op, cotangent, *indices), *[None] * len(indices)]


@dataclass(frozen=True)
class GatherBackward(Op):
    """From a value for each position and the index arrays, to a table of the sum at each element."""

    lookup: Lookup
    like: Spec
    padding: int | None = None

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (self.like,)

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return range(1, len(wanted))

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        (_, *indices, _), (cotangent,) = operands, cotangents
        assert cotangent is not None
        if self.padding is not None:
            cotangent = cotangent.clone()
            cotangent[self.padding] = 0
        return [dispatch.apply(Gather(self.lookup), cotangent, *indices), *[None] * len(indices)]


@dataclass(frozen=True)
class Update(Op):
    """An op that changes some elements of a table. Unless `in_place`, it first copies all the others."""

    in_place: bool = field(default=False, kw_only=True)  # The output is the table itself.

    updates: ClassVar[bool] = True

    @lru_cache(256)  # noqa: B019  It is on the path of every such call, and ops are small.
    def without_copy(self) -> Op:
        return replace(self, in_place=True)


@dataclass(frozen=True)
class Scatter(Update):
    """From a table, index arrays and the inputs of `program`, to the table with its results put in."""

    lookup: Lookup
    program: Program

    @property
    def name(self) -> str:
        return f"Scatter{'InPlace' * self.in_place}[{self.program}]"

    @property
    def first_source(self) -> int:
        return 1 + len(self.lookup.dims)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        table = inputs[0]
        self.lookup.check(table, inputs[1 : self.first_source])
        return (table.fresh(),)

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return range(1, self.first_source)

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        # Users only ever put in a number or a copy. The compiler makes the others, after gradients are taken.
        indices, (cotangent,) = operands[1 : self.first_source], cotangents
        assert cotangent is not None
        gradients: list[Tensor | None] = [None] * len(wanted)
        if wanted[0]:
            erase = Scatter(self.lookup, putting("0", cotangent.spec))
            gradients[0] = dispatch.apply(erase, cotangent, *indices)
        if any(wanted[self.first_source :]):
            gradients[-1] = dispatch.apply(Gather(self.lookup), cotangent, *indices)
        return gradients


@dataclass(frozen=True)
class ScatterReduce(Update):
    """From a table, index arrays and a value for each position, to the table with those combined in."""

    lookup: Lookup
    kind: str  # One of `REDUCTIONS`.

    @property
    def name(self) -> str:
        return f"Scatter{self.kind.title()}{'InPlace' * self.in_place}"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        self.lookup.check(inputs[0], inputs[1:-1])
        return (inputs[0].fresh(),)

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        count = len(wanted)
        return range(1, count - 1) if self.kind == "sum" else range(count + (self.kind != "prod"))

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        (table, *indices, values, result), (cotangent,) = operands, cotangents
        assert cotangent is not None

        def gathered(array: Tensor) -> Tensor:
            return dispatch.apply(Gather(self.lookup), array, *indices)

        def combined(kind: str, first: Tensor, others: Tensor) -> Tensor:
            wide = table.dtype.accumulator
            return dispatch.apply(ScatterReduce(self.lookup, kind), first.to(wide), *indices, others.to(wide))

        by_values: Tensor | None
        if self.kind == "sum":
            by_table, by_values = cotangent, gathered(cotangent) if wanted[-1] else None
        elif self.kind == "prod":
            zero, zeros = table == 0, values == 0
            totals = combined("prod", table + zero, values + zeros), combined("sum", zero, zeros), cotangent
            by_table, by_values = PROD_BACKWARD(table, *totals), PROD_BACKWARD(values, *map(gathered, totals))
        else:  # Those that tie have equal shares.
            picked, picks = table == result, values == gathered(result)
            share = cotangent / combined("sum", picked, picks)
            by_table, by_values = picked * share, picks * gathered(share)
        return [by_table, *[None] * len(indices), by_values]


def putting(source: Spec | str, table: Spec) -> Program:
    """The program that gives an array's elements, or a spelled number, in the table's dtype."""
    lowered = Fill(source, table).lower() if isinstance(source, str) else Convert(table.dtype).lower(source)
    assert isinstance(lowered.op, Elementwise)
    return lowered.op.program
