"""`cat` as one op, for where writing each piece would be slow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cobia.core.layout import Spec
from cobia.core.op import Gradients, Op
from cobia.core.tensor import Tensor

MOST_PIECES = 16


@dataclass(frozen=True)
class Concatenate(Op):
    """Of arrays that have the dtype of `like`, and are dense in its order."""

    dim: int
    like: Spec

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (self.like,)

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return ()

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        assert cotangents[0] is not None
        return cotangents[0].split([x.shape[self.dim] for x in operands[:-1]], self.dim)
