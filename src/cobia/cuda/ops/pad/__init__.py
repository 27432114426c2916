"""Padding, rolling and the gradient of padding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd
from typing import NamedTuple

import numpy as np

from cobia.core import dtypes
from cobia.core.backend import Problem
from cobia.core.layout import MAX_ALIGN, Spec
from cobia.core.plan import Plan
from cobia.cuda.plan.kernel import THREADS, ceil_div, kernel_plan, run_length
from cobia.cuda.plan.params import Params, named
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops.pad import MODES, Axis, Pad
from cobia.ops.program import fit, parse

_SHORT_ROW = 48
_INTEGERS = {dtype.itemsize: dtype for dtype in (dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64)}


@providers.register
def _(op: Pad, problem: Problem) -> Sequence[Provider]:
    return [pad]


def pad(task: Task) -> Iterator[Candidate]:
    yield Candidate("pad", lambda: _plan(task))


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


def _plan(task: Task) -> Plan:
    op, (x,), (y,), _ = task.problem
    assert isinstance(op, Pad)
    axes, x_strides, y_strides = zip(*_collapsed(op, x, y), strict=True)
    sources, sizes = [axis.inputs for axis in axes], [axis.outputs for axis in axes]
    if op.transposed:
        sources, sizes = sizes, sources
    row, is_dense = axes[-1], y.is_dense and min(y.strides) >= 0 and y.align == MAX_ALIGN
    length = min(MAX_ALIGN // y.dtype.itemsize, 8, 1 << sizes[-1].bit_length() - 1) if is_dense else 1
    if op.transposed and sizes[-1] < _SHORT_ROW:  # A run in two rows takes two passes, and so does its warp.
        length = gcd(length, sizes[-1])
    is_shifted = not row.is_padded or (op.mode in ("constant", "circular") and not op.transposed)
    is_aligned = is_shifted and gcd(run_length(x, sources, x_strides), *row) >= length
    constants = {
        "T": x.dtype if op.transposed else _INTEGERS[x.dtype.itemsize],
        "MODE": MODES.index(op.mode),
        "RANK": len(axes),
        "PADDED": [int(axis.is_padded) for axis in axes],
        "DENSE": is_dense,
        "VEC": length,
        "ALIGNED": is_aligned,
        "UNIT_STRIDE": x_strides[-1] == 1,
    }
    fields: Params = {"count": y.numel, "sizes": sizes, "axes": [axis._asdict() for axis in axes]}
    params: Params = {**named([x, y], "x y"), "p": {**fields, "x_strides": x_strides, "y_strides": y_strides}}
    if op.transposed:
        margin = max(abs(row.before), abs(row.outputs - row.inputs - row.before)) + 1
        params, grid = {**params, "margin": margin}, ceil_div(y.numel, THREADS * length)
        return kernel_plan(task.context, "pad_backward", constants=constants, params=params, grid=grid)
    runs = 1 if y.numel < task.context.sm_count * 2048 * length else 2 if length > 2 else 4
    with np.errstate(over="ignore"):
        value = np.array(fit(parse(op.value), x.dtype), x.dtype.accumulator.numpy).astype(x.dtype.numpy)
    return kernel_plan(
        task.context,
        "pad",
        constants={**constants, "RUNS": runs},
        params={**params, "value": int(value.view(f"i{x.dtype.itemsize}"))},
        grid=ceil_div(y.numel, THREADS * length * runs),
    )
