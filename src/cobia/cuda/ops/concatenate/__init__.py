"""Joining dense arrays in one launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import gcd, prod

from cobia.core.backend import Problem
from cobia.core.layout import MAX_ALIGN
from cobia.core.plan import Plan
from cobia.cuda.plan.kernel import ceil_div, kernel_plan, share_runs
from cobia.cuda.plan.params import views
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops.concatenate import Concatenate


@providers.register
def _(op: Concatenate, problem: Problem) -> Sequence[Provider]:
    return [concatenate]


def concatenate(task: Task) -> Iterator[Candidate]:
    yield Candidate("concatenate", lambda: _plan(task))


def _plan(task: Task) -> Plan:
    op, inputs, (y,), _ = task.problem
    assert isinstance(op, Concatenate)
    rows = prod(y.shape[dim] for dim in y.order[: y.order.index(op.dim)])
    widths = [spec.nbytes // rows for spec in inputs]
    word = gcd(MAX_ALIGN, *widths, *(spec.align for spec in task.problem.operands))
    *starts, width = accumulate((each // word for each in widths), initial=0)
    length = min(y.align // word, 8, 1 << width.bit_length() - 1)
    runs = share_runs(task.context, ceil_div(rows * width, length), 2 * y.nbytes, 2)
    *sources, out = views(task.problem.operands)
    return kernel_plan(
        task.context,
        "concatenate",
        constants={"WORD": word, "PIECES": len(inputs), "VEC": length, "RUNS": runs.per_thread},
        params={
            "arrays": {"x": sources, "y": out},
            "p": {"count": rows * width, "width": width, "starts": [*starts, width]},
        },
        grid=runs.blocks,
        threads=runs.threads,
    )
