"""Blank, counting and random arrays, and dropout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from cobia.core import dtypes
from cobia.core.backend import Problem
from cobia.core.layout import MAX_ALIGN, collapse, dense_strides
from cobia.core.plan import Plan
from cobia.cuda.plan.kernel import THREADS, ceil_div, kernel_plan
from cobia.cuda.plan.params import Constant, Params, named, views
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops.creation import Arange, Empty
from cobia.ops.dropout import Dropout
from cobia.ops.program import parse
from cobia.ops.random import Random


@providers.register
def _(op: Empty | Arange | Random | Dropout, problem: Problem) -> Sequence[Provider]:
    return [creation]


def creation(task: Task) -> Iterator[Candidate]:
    op = task.problem.op
    if isinstance(op, Random):
        yield Candidate(
            "random",
            lambda: _plan(task, "random", {"NORMAL": op.normal}, {"state": views(task.problem.inputs)[0]}),
        )
    elif isinstance(op, Dropout):
        yield Candidate("dropout", lambda: _dropout(task, op))
    elif isinstance(op, Arange):
        start, step = parse(op.start), parse(op.step)
        exact = dtypes.int64 if isinstance(start, int) else dtypes.float64
        terms = {"start": start, "step": step}
        yield Candidate("arange", lambda: _plan(task, "arange", {"Exact": exact}, terms))
    else:
        yield Candidate(Plan.name, Plan)


def _plan(task: Task, file: str, constants: dict[str, Constant], params: Params) -> Plan:
    """A kernel that is built on `generate.cuh`."""
    (out,) = task.problem.outputs
    sizes, (strides,) = collapse(out.shape, [out.strides])
    length = MAX_ALIGN // max(out.dtype.itemsize, 2)
    is_flat = out.is_contiguous and out.align == MAX_ALIGN
    return kernel_plan(
        task.context,
        file,
        constants={**constants, "T": out.dtype, "VEC": length, "RANK": len(sizes), "IS_FLAT": is_flat},
        params={
            **params,
            "out": views(task.problem.operands)[-1],
            "layout": {"count": out.numel, "sizes": sizes, "strides": strides},
        },
        grid=ceil_div(out.numel, THREADS * length),
    )


def _dropout(task: Task, op: Dropout) -> Plan:
    x, _, out = task.problem.operands
    (*rows, length), strides = collapse(x.shape, [x.strides, out.strides])
    run = max(MAX_ALIGN // x.dtype.itemsize, 4)
    is_ragged = bool(rows) and length % run != 0  # Rows then start anywhere within a run.
    sizes = [*rows, ceil_div(length + is_ragged * (run - 1), run)]
    is_vector = not is_ragged and all(
        spec.align == MAX_ALIGN and step == 1 and not any(stride % run for stride in others)
        for spec, (*others, step) in zip((x, out), strides, strict=True)
    )
    order = sorted(range(len(sizes)), key=lambda dim: -abs(strides[1][dim]))
    to_rows = [[*each[:-1], 0] for each in (dense_strides([*rows, length]), *strides)]
    names = "sizes", "run_strides", "number_strides", "x_strides", "out_strides"
    tables = sizes, [0] * len(rows) + [1], *to_rows
    box = {name: [each[dim] for dim in order] for name, each in zip(names, tables, strict=True)}
    return kernel_plan(
        task.context,
        "dropout",
        constants={"T": x.dtype, "VEC": run, "RANK": len(sizes), "IS_VECTOR": is_vector},
        params={
            **named(task.problem.operands, "x state out"),
            "p": {
                "scale": op.scale,
                "threshold": op.threshold,
                "threads": prod(sizes),
                "length": length,
                "x_step": strides[0][-1],
                "out_step": strides[1][-1],
                **box,
            },
        },
        grid=ceil_div(prod(sizes), THREADS),
    )
