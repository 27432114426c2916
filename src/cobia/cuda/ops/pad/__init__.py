"""Padding, rolling and the gradient of padding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from cobia.core import dtypes
from cobia.core.backend import Problem
from cobia.core.layout import MAX_ALIGN, Spec
from cobia.core.plan import Plan
from cobia.cuda.plan.kernel import THREADS, ceil_div, kernel_plan, run_length, share_runs
from cobia.cuda.plan.params import Constant, Params, named
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops.pad import MODES, Axis, Pad
from cobia.ops.program import fit, parse

_WIDTH = 8  # The most elements in a run, or in all the runs of a thread of the gradient.
_LONG_ROW = 128  # In threads.
_INTEGERS = {dtype.itemsize: dtype for dtype in (dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64)}


@providers.register
def _(op: Pad, problem: Problem) -> Sequence[Provider]:
    return [pad]


def pad(task: Task) -> Iterator[Candidate]:
    op = task.problem.op
    assert isinstance(op, Pad)
    yield Candidate("pad", lambda: _backward(task, op) if op.transposed else _forward(task, op))


class _Dim(NamedTuple):
    axis: Axis
    x_stride: int
    y_stride: int


def _collapsed(op: Pad, x: Spec, y: Spec) -> list[_Dim]:
    """In the order of `y`. A dimension with no borders joins the one before, unless that would reverse it."""
    dims: list[_Dim] = []
    for dim in y.order:
        inner = _Dim(op.axes[dim], x.strides[dim], y.strides[dim])
        size = inner.axis.inputs
        if not inner.axis.is_padded and dims:
            outer = dims[-1]
            keeps_order = not outer.axis.is_padded or (
                op.mode in ("constant", "circular") and not op.transposed
            )
            if size == 1:
                continue
            if keeps_order and outer[1:] == (size * inner.x_stride, size * inner.y_stride):
                inner = inner._replace(axis=Axis(*(size * each for each in dims.pop().axis)))
        dims.append(inner)
    return dims


def _common(
    task: Task, op: Pad, dims: Sequence[_Dim], sizes: Sequence[int]
) -> tuple[dict[str, Constant], Params]:
    """The constants of pad.cuh, and the parameters that both kernels have."""
    axes, x_strides, y_strides = zip(*dims, strict=True)
    constants: dict[str, Constant] = {
        "MODE": MODES.index(op.mode),
        "RANK": len(axes),
        "PADDED": [int(axis.is_padded) for axis in axes],
        "UNIT_STRIDE": x_strides[-1] == 1,
    }
    fields: Params = {"count": prod(sizes), "sizes": sizes, "axes": [axis._asdict() for axis in axes]}
    fields = {**fields, "x_strides": x_strides, "y_strides": y_strides}
    return constants, {**named(task.problem.operands, "x y"), "p": fields}


def _forward(task: Task, op: Pad) -> Plan:
    x, y = task.problem.operands
    dims = _collapsed(op, x, y)
    axes, x_strides, _ = zip(*dims, strict=True)
    row, is_dense = axes[-1], y.is_dense and min(y.strides) >= 0 and y.align == MAX_ALIGN
    length = min(MAX_ALIGN // y.dtype.itemsize, _WIDTH, 1 << row.outputs.bit_length() - 1) if is_dense else 1
    is_shifted = not row.is_padded or op.mode in ("constant", "circular")
    piece = gcd(length, run_length(x, [axis.inputs for axis in axes], x_strides), *row) if is_shifted else 1
    runs = share_runs(task.context, ceil_div(y.numel, length), 2 * y.nbytes, 2 if length > 2 else 4)
    constants, params = _common(task, op, dims, [axis.outputs for axis in axes])
    constants |= {"T": _INTEGERS[x.dtype.itemsize], "DENSE": is_dense, "VEC": length, "PIECE": piece}
    with np.errstate(over="ignore"):
        value = np.array(fit(parse(op.value), x.dtype), x.dtype.accumulator.numpy).astype(x.dtype.numpy)
    return kernel_plan(
        task.context,
        "pad",
        constants={**constants, "RUNS": runs.per_thread},
        params={**params, "value": int(value.view(f"i{x.dtype.itemsize}"))},
        grid=runs.blocks,
        threads=runs.threads,
    )


def _backward(task: Task, op: Pad) -> Plan:
    x, y = task.problem.operands
    dims = _collapsed(op, x, y)
    axes, x_strides, y_strides = zip(*dims, strict=True)
    *sizes, row = (axis.inputs for axis in axes)
    length = min(run_length(y, [*sizes, row], y_strides), _WIDTH)
    runs = _WIDTH // length
    sizes.append(ceil_div(row, length * runs))
    constants, params = _common(task, op, dims, sizes)
    is_aligned = run_length(x, [axis.outputs for axis in axes], x_strides) >= length
    constants |= {"T": x.dtype, "VEC": length, "RUNS": runs, "ALIGNED": is_aligned}
    constants |= {"LONG_ROWS": sizes[-1] >= _LONG_ROW}
    margin = max(abs(axes[-1].before), abs(axes[-1].outputs - row - axes[-1].before)) + 1
    params, grid = {**params, "margin": margin}, ceil_div(prod(sizes), THREADS)
    return kernel_plan(task.context, "pad_backward", constants=constants, params=params, grid=grid)
