"""A pool's operands, named alike in both directions."""

from __future__ import annotations

from typing import NamedTuple

from cobia.core.backend import Problem
from cobia.core.layout import Spec
from cobia.ops.pool import Pool, PoolBackward


class Operands(NamedTuple):
    pool: Pool
    backward: bool
    x: Spec  # Or their cotangents.
    y: Spec
    argmax: tuple[Spec, ...]  # One or none.


def operands_of(problem: Problem) -> Operands:
    op, inputs, outputs, _ = problem
    if isinstance(op, PoolBackward):
        return Operands(op.pool, True, outputs[0], inputs[0], inputs[1:])
    assert isinstance(op, Pool)
    return Operands(op, False, inputs[0], outputs[0], outputs[1:])
