"""Pooling and its gradient: tiles in registers for small windows, and a general kernel for the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cobia.core import dispatch
from cobia.core.backend import Problem
from cobia.cuda.ops.pool.general import general
from cobia.cuda.ops.pool.operands import operands_of
from cobia.cuda.ops.pool.tiles import tiles
from cobia.cuda.plan.composite import composite
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops.pool import Adaptive, MaxPool, Pool, PoolBackward
from cobia.ops.reduce import Reduce


@providers.register
def _(op: Pool | PoolBackward, problem: Problem) -> Sequence[Provider]:
    return [tiles, as_reduction, general] if all(spec.numel for spec in problem.operands) else [general]


def as_reduction(task: Task) -> Iterator[Candidate]:
    """A maximum over the whole image, which many threads can share."""
    pool, backward, x, _, argmax = operands_of(task.problem)
    pairs = zip(pool.windows, x.shape[2:], strict=True)
    whole = all(window == Adaptive(1) or (window[0], *window[2:4]) == (size, 0, 1) for window, size in pairs)
    if whole and isinstance(pool, MaxPool) and not backward and not argmax:
        op = Reduce("amax", tuple(range(2, x.ndim)), x.dtype)
        yield composite("as reduction", task, lambda x, y: dispatch.write(op, [x], y))
