"""Interpolation and its gradient: tiles in registers where taps are fixed, else a general kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from math import ceil, gcd, prod

from cobia.core.backend import Problem
from cobia.core.plan import Plan
from cobia.cuda.ops.resample.arrays import Arrays
from cobia.cuda.ops.resample.tiles import has_tiles, tiles
from cobia.cuda.plan.kernel import power_of_two
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops.resample import NEAREST, Axis, Resample

_MOST_TAPS = 4  # That a thread takes at a time along a row.
_MOST_TERMS = 256  # Of a sum that is not compensated.


@providers.register
def _(op: Resample, problem: Problem) -> Sequence[Provider]:
    return [tiles if has_tiles(Arrays(problem)) else general]


def general(task: Task) -> Iterator[Candidate]:
    arrays = Arrays(task.problem)
    result = arrays.result
    if arrays.interleaved:
        shapes = [(arrays.widest, planes) for planes in (2, 1, 4)]
    else:  # A wide run stores more at once, but spreads out a warp's loads.
        shapes = [(2, 4), (2, 16), (1, 16)] if arrays.op.filter == NEAREST else [(1, 8), (1, 16)]
    # Planes that share a thread must leave enough threads.
    spare = power_of_two(min(result.shape[1], result.numel // (task.context.sm_count * 4096)))
    for width, planes in dict.fromkeys((gcd(width, arrays.widest), min(n, spare)) for width, n in shapes):
        name = f"resample {planes} x {width}"
        yield Candidate(name, partial(_plan, task, name, arrays, width, planes))


def _usual_taps(op: Resample, axis: Axis) -> int:
    """How many sources a destination has along an axis, at most but for the edges."""
    if not op.transposed:
        return ceil(2 * op.support(axis))
    return min(ceil(2 * op.support(axis) / axis.scale), axis.outputs) if axis.scale else axis.outputs


def _plan(task: Task, name: str, arrays: Arrays, width: int, planes: int) -> Plan:
    taps = [_usual_taps(arrays.op, axis) for axis in arrays.op.axes]
    run, vec = (1, width) if arrays.interleaved else (width, 1)
    constants = {"RUN": run, "TAPS": min(taps[-1], _MOST_TAPS), "LONG": prod(taps) > _MOST_TERMS}
    tile = (*[1] * (len(taps) - 1), run)
    return arrays.plan(task.context, "resample", name, constants, tile=tile, planes=planes, vec=vec, run=run)
