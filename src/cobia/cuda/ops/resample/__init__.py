"""Interpolation and its gradient, which are one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from math import ceil, gcd, prod

from cobia.core.backend import Problem
from cobia.core.layout import MAX_ALIGN, Spec, channels_last, collapse, image_order
from cobia.core.plan import Plan
from cobia.cuda.ops.program import bind_epilogue, epilogue_operands
from cobia.cuda.plan.kernel import THREADS, ceil_div, kernel_plan, power_of_two, run_length
from cobia.cuda.plan.params import Params, named
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops import fused
from cobia.ops.resample import NEAREST, Axis, Resample

_MOST_TAPS = 4  # That a thread takes at a time along a row.
_MOST_TERMS = 256  # Of a sum that is not compensated.
_BURST_BYTES = 512 << 10
_FEW_CHANNELS = 8  # With fewer, a thread takes a pixel's one by one, as if they were planes.


@providers.register
def _(op: Resample, problem: Problem) -> Sequence[Provider]:
    return [resample]


def resample(task: Task) -> Iterator[Candidate]:
    op, (x,), _, _ = fused.split(task.problem.op, task.problem.inputs)
    assert isinstance(op, Resample)
    (out,) = task.problem.outputs
    interleaved = out.shape[1] >= _FEW_CHANNELS and image_order(out) == channels_last(out.ndim)
    specs = _by_coordinates([x, *epilogue_operands(task.problem)], interleaved)
    source, result = specs[0], specs[-1]
    if interleaved:
        width = min(run_length(source, source.shape, source.strides), 8)
        tiles = [(width, 2), (width, 1), (width, 4)]
    else:
        widest = (
            gcd(result.shape[-1], min(MAX_ALIGN // x.dtype.itemsize, 8)) if result.strides[-1] == 1 else 1
        )
        tiles = [(min(width, widest), planes) for width, planes in _planar_tiles(op)]
    # Planes that share a thread must leave enough threads.
    spare = power_of_two(min(result.shape[1], out.numel // (task.context.sm_count * 4096)))
    for width, planes in dict.fromkeys((width, min(planes, spare)) for width, planes in tiles):
        name = f"resample {planes} x {width}"
        yield Candidate(name, partial(_plan, task, name, op, specs, width, planes))


def _planar_tiles(op: Resample) -> list[tuple[int, int]]:
    """Widths, with planes. A wide run stores more at once, but spreads out a warp's loads."""
    if not op.transposed and not op.antialias:
        return [(4, 4), (8, 4), (2, 8), (1, 16)]
    return [(2, 4), (2, 16), (1, 16)] if op.filter == NEAREST else [(1, 8), (1, 16)]


def _by_coordinates(specs: Sequence[Spec], interleaved: bool) -> list[Spec]:
    """Views as (group, plane, spatial...), with the channels last if `interleaved`."""
    if interleaved:
        return [spec.permute(channels_last(spec.ndim)).unsqueeze(0) for spec in specs]
    sizes, strides = collapse(specs[0].shape[:2], [spec.strides[:2] for spec in specs])
    return [
        spec.view((*[1, *sizes][-2:], *spec.shape[2:]), (*[0, *steps][-2:], *spec.strides[2:]))
        for spec, steps in zip(specs, strides, strict=True)
    ]


def _usual_taps(op: Resample, axis: Axis) -> int:
    """How many sources a destination has along an axis, at most but for the edges."""
    if not op.transposed:
        return ceil(2 * op.support(axis))
    return min(ceil(2 * op.support(axis) / axis.scale), axis.outputs) if axis.scale else axis.outputs


def _bind_axis(op: Resample, axis: Axis) -> Params:
    inverse = 1 / axis.scale if axis.scale else 2.0**40
    return {
        "scale": axis.scale,
        "shift": op.centre * (axis.scale - 1),
        "support": op.support(axis),
        "inverse_scale": inverse,
        "nearest_scale": axis.scale,
        "nearest_inverse": inverse,
        "centre": op.centre,
        "inputs": axis.inputs,
        "outputs": axis.outputs,
    }


def _plan(task: Task, name: str, op: Resample, specs: Sequence[Spec], width: int, planes: int) -> Plan:
    source, *operands = specs
    groups, count, *sizes = operands[-1].shape
    sizes = [groups, ceil_div(count, planes), *sizes[:-1], sizes[-1] // width]
    taps, interleaved = [_usual_taps(op, axis) for axis in op.axes], source.ndim > 2 + len(op.axes)
    grid, burst = ceil_div(prod(sizes), THREADS), _BURST_BYTES // source.dtype.itemsize
    # A thread's planes are read side by side, so they must lie within one burst.
    in_order = source.is_contiguous and planes * source.strides[1] <= burst
    epilogue = bind_epilogue(task.problem, operands, width)
    return kernel_plan(
        task.context,
        "resample",
        constants={
            **epilogue.constants,
            "T": source.dtype,
            "RANK": len(op.axes),
            "FILTER": op.filter,
            "ANTIALIAS": op.antialias,
            "BACKWARD": op.transposed,
            "RUN": 1 if interleaved else width,
            "VEC": width if interleaved else 1,
            "PLANES": planes,
            "TAPS": min(taps[-1], _MOST_TAPS),
            "BURST": burst if in_order and source.numel < operands[-1].numel else 0,
            "LONG": prod(taps) > _MOST_TERMS,
        },
        params={
            **named(task.problem.inputs, "x"),
            "epilogue": epilogue.operands,
            "p": {
                "axes": [_bind_axis(op, axis) for axis in op.axes],
                "threads": prod(sizes),
                "planes": count,
                "sizes": sizes,
                "strides": source.strides,
                "elements": source.numel,
                "blocks_per_burst": ceil_div(grid * burst, max(source.numel, burst)),
            },
        },
        grid=grid,
        code=epilogue.code,
        name=name,
    )
