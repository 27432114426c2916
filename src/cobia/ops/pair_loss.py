"""The sum or mean of a function of an input and a target, whose eager gradient reads one array and not both.

Under `vjp` the forward kernel also stores each term's derivative by the input, its *slope*. The two passes
together move no more bytes for that, and the tape keeps one array alive in place of two.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cobia.core.dtypes import float16
from cobia.core.layout import Spec
from cobia.core.op import Gradients, Op
from cobia.core.subgraph import Subgraph, run_fused
from cobia.core.tensor import Tensor
from cobia.ops.elementwise import Formula
from cobia.ops.reduce import mean
from cobia.ops.reduce import sum as reduce_sum

_SCALED = Formula(lambda slope, dy, scale: slope * (dy * scale))


class Terms(NamedTuple):
    """Functions of the input and the target."""

    values: Callable[[Tensor, Tensor], Tensor]
    slopes: Callable[[Tensor, Tensor], Tensor]


def has_slopes(input: Tensor, target: Tensor, reduction: str) -> bool:
    """Whether `pair_loss` takes these. float16 lacks the range for a slope that is yet to be scaled."""
    are_alike = (input.shape, input.dtype) == (target.shape, target.dtype)
    return are_alike and reduction != "none" and input.dtype is not float16 and input.numel() > 0


def pair_loss(terms: Terms, input: Tensor, target: Tensor, reduction: str) -> Tensor:
    return run_fused(_loss, terms, input, target, reduction, kind=_Loss)[0]


def _loss(terms: Terms, input: Tensor, target: Tensor, reduction: str) -> list[Tensor]:
    return [(mean if reduction == "mean" else reduce_sum)(terms.values(input, target)).to(input.dtype)]


def _loss_and_slopes(terms: Terms, input: Tensor, target: Tensor, reduction: str) -> list[Tensor]:
    return [*_loss(terms, input, target, reduction), terms.slopes(input, target)]


class _Loss(Subgraph):
    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        """With no trace, since a tape asks at every call."""
        return (inputs[0].fresh(()),)

    def for_gradient(self, wanted: Sequence[bool]) -> Op:
        return self if wanted[1] else _LossAndSlopes(_loss_and_slopes, self.arguments)


class _LossAndSlopes(Subgraph):
    def for_gradient(self, wanted: Sequence[bool]) -> Op:
        """For an outer tape, on which the slopes have a gradient too."""
        return Subgraph(self.body, self.arguments)

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return (3,)

    def fuses_gradient(self, operands: Sequence[Spec], wanted: Sequence[bool]) -> bool:
        return False

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        slopes, dy, reduction = operands[3], cotangents[0], self.arguments[-1]
        assert dy is not None
        return [_SCALED(slopes, dy, 1 / slopes.numel() if reduction == "mean" else 1.0), None]
