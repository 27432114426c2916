"""Our kernel for depthwise convolutions by large windows, which keeps the filter in registers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import prod

from cobia.core.dtypes import float32
from cobia.core.plan import Plan
from cobia.cuda.ops.conv.operands import operands_of
from cobia.cuda.ops.program import bind_epilogue, epilogue_operands
from cobia.cuda.plan.kernel import ceil_div, kernel_plan
from cobia.cuda.plan.params import named
from cobia.cuda.tuning.candidates import Candidate, Task
from cobia.ops.conv import Conv, ConvBackwardFilter

_THREADS, _BLOCKS_AN_SM = 128, 3
_SIDES = range(4, 8)  # Smaller windows are bound by memory, and larger ones do not fit in registers.
_WIDTHS = (7, 8)


def sliding(task: Task) -> Iterator[Candidate]:
    op, _, w, _ = operands_of(task.problem)
    geometry, x, out = op.geometry, task.problem.inputs[0], task.problem.outputs[0]
    if isinstance(op, ConvBackwardFilter) or geometry.stride + geometry.dilation != (1, 1, 1, 1):
        return
    if x.shape[1] != out.shape[1]:
        return
    window = w.shape[2:]
    is_large = all(size in _SIDES and pad < size for size, pad in zip(window, geometry.before, strict=True))
    is_channels_last = x.strides[1] == out.strides[1] == 1 < x.shape[1] and x.strides[3] == x.shape[1]
    fits = x.dtype.accumulator is float32 and out.shape[3] >= min(_WIDTHS) and w.numel < 2**30
    if is_large and is_channels_last and fits and w.is_contiguous:
        yield Candidate("depthwise_sliding", partial(_plan, task, isinstance(op, Conv)))


def _plan(task: Task, is_forward: bool) -> Plan:
    problem = task.problem
    (x, w, *_), (batch, channels, height, columns) = problem.inputs, problem.outputs[0].shape
    window, padding = w.shape[2:], operands_of(problem)[0].geometry.before
    width = min(
        (each for each in _WIDTHS if each <= columns), key=lambda each: each * ceil_div(columns, each)
    )
    across = ceil_div(columns, width)
    # Cutting a strip in two reads the rows around the cut twice, so it is only to fill the GPU.
    wanted = task.context.sm_count * _BLOCKS_AN_SM * _THREADS // (batch * channels * across)
    strip_height = ceil_div(height, max(wanted, 1))
    counts = [batch, ceil_div(height, strip_height), across, channels]
    operands = epilogue_operands(problem)
    epilogue = bind_epilogue(problem, operands)
    return kernel_plan(
        task.context,
        "depthwise_sliding",
        constants={
            **epilogue.constants,
            # A run is no power of two, nor aligned.
            "ACCESS": ["STRIDED" if spec.strides[-1] else "SPLAT" for spec in operands],
            "T": x.dtype,
            "ROWS": window[0],
            "COLUMNS": window[1],
            "WIDTH": width,
            "CHANNELS": channels,
            "BACKWARD": not is_forward,
        },
        params={
            **named(problem.operands, "x w"),
            "epilogue": epilogue.operands,
            "p": {
                "threads": prod(counts),
                "counts": counts[:3],
                "strip_height": strip_height,
                "inputs": x.shape[2:],
                "results": (height, columns),
                "padding": padding
                if is_forward
                else [size - 1 - pad for size, pad in zip(window, padding, strict=True)],
                "x_strides": x.strides[::2],
            },
        },
        grid=ceil_div(prod(counts), _THREADS),
        threads=_THREADS,
        code=epilogue.code,
    )
