"""Blank, counting and random arrays, and dropout."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from math import prod

from cobia.core import dtypes
from cobia.core.backend import Plan, Problem
from cobia.core.layout import MAX_ALIGN, collapse, dense_strides
from cobia.cuda.plan.kernel import THREADS, Constant, KernelPlan, ceil_div, divisors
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
        yield Candidate("random", lambda: _plan(task, "random", {"NORMAL": op.normal}, []))
    elif isinstance(op, Dropout):
        yield Candidate("dropout", lambda: _dropout(task, op))
    elif isinstance(op, Arange):
        start, step = parse(op.start), parse(op.step)
        exact, form = (dtypes.int64, "2q") if isinstance(start, int) else (dtypes.float64, "2d")
        terms = [[struct.pack(form, start, step)]]
        yield Candidate("arange", lambda: _plan(task, "arange", {"Exact": exact}, terms))
    else:
        yield Candidate(Plan.name, Plan)


def _plan(task: Task, file: str, constants: dict[str, Constant], params: list[list[bytes]]) -> Plan:
    """A kernel that is built on `generate.cuh`."""
    (out,) = task.problem.outputs
    sizes, (strides,) = collapse(out.shape, [out.strides])
    length = MAX_ALIGN // max(out.dtype.itemsize, 2)
    is_flat = out.is_contiguous and out.align == MAX_ALIGN
    return KernelPlan(
        task.context,
        file,
        task.problem.operands,
        constants={**constants, "T": out.dtype, "VEC": length, "RANK": len(sizes), "IS_FLAT": is_flat},
        params=[*params, [out.numel, divisors(sizes), strides]],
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
    box, *tables = ([each[dim] for dim in order] for each in (sizes, [0] * len(rows) + [1], *to_rows))
    numbers, steps = struct.pack("dQ", op.scale, op.threshold), [each[-1] for each in strides]
    return KernelPlan(
        task.context,
        "dropout",
        task.problem.operands,
        constants={"T": x.dtype, "VEC": run, "RANK": len(box), "IS_VECTOR": is_vector},
        params=[[numbers, prod(box), length, steps, divisors(box), tables]],
        grid=ceil_div(prod(box), THREADS),
    )
