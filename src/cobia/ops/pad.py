"""Padding and rolling as one gather, for where writing each piece would be slow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from cobia.core import dispatch
from cobia.core.layout import Shape, Spec
from cobia.core.op import Gradients, Op
from cobia.core.tensor import Tensor

MODES = "constant", "reflect", "replicate", "circular"


class Axis(NamedTuple):
    """Output i reads input `i - before`. The mode says what lies beyond the ends."""

    inputs: int
    outputs: int
    before: int

    @property
    def is_padded(self) -> bool:
        return self != (self.inputs, self.inputs, 0)


@dataclass(frozen=True)
class Pad(Op):
    axes: tuple[Axis, ...]
    mode: str
    order: Shape  # Of the result's dimensions in memory.
    value: str = "0"
    transposed: bool = False  # It is the gradient: each input sums the outputs that read it.

    keeps_layout: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return f"Pad{'Backward' * self.transposed}"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        shape = [axis.inputs if self.transposed else axis.outputs for axis in self.axes]
        return (inputs[0].fresh(shape, order=self.order),)

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return ()

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        (dy,), op = cotangents, replace(self, order=operands[0].spec.order, value="0")
        assert dy is not None
        is_roll = self.mode == "circular" and all(axis.inputs == axis.outputs for axis in self.axes)
        if self.mode == "constant" or is_roll:  # No input is read twice, so the gradient is another gather.
            op = replace(op, axes=tuple(Axis(axis.outputs, axis.inputs, -axis.before) for axis in self.axes))
        else:
            op = replace(op, transposed=not self.transposed)
        return [dispatch.apply(op, dy)]
