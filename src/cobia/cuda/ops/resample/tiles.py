"""The tiles of `resample_tiles.cu`."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from math import gcd, isclose, prod
from typing import NamedTuple

import numpy as np

from cobia.core.layout import Shape
from cobia.core.plan import Plan
from cobia.cuda.ops.resample.arrays import Arrays
from cobia.cuda.plan.kernel import ceil_div, run_length
from cobia.cuda.tuning.candidates import Candidate, Task
from cobia.driver.context import Context
from cobia.ops.resample import NEAREST, Axis, Resample

_LONGEST_PERIOD = 4  # In inputs and in outputs.
_EXACT_PRODUCTS = 1 << 18  # Up to so many outputs, rounding in float32 moves none to a later input.
_MOST_SOURCES = 256  # Of a gradient's smallest tile.


class Period(NamedTuple):
    """After so many inputs and outputs, the taps and weights along an axis repeat."""

    inputs: int
    outputs: int


def _period(op: Resample, axis: Axis) -> Period | None:
    ratio = Fraction(axis.scale).limit_denominator(_LONGEST_PERIOD)
    if not 0 < ratio.numerator <= _LONGEST_PERIOD or not isclose(ratio, axis.scale, rel_tol=1e-15):
        return None
    if op.filter == NEAREST and (float(np.float32(axis.scale)) < ratio or axis.outputs > _EXACT_PRODUCTS):
        return None  # PyTorch's rounding would break the pattern.
    return Period(ratio.numerator, ratio.denominator)


def has_tiles(arrays: Arrays) -> bool:
    op = arrays.op
    if op.antialias or not op.transposed:
        return not op.antialias
    return all(_period(op, axis) for axis in op.axes) and _smallest(arrays).sources <= _MOST_SOURCES


class Tile(NamedTuple):
    arrays: Arrays
    results: Shape  # Along each axis.
    planes: int = 1
    vec: int = 1

    @property
    def name(self) -> str:
        planes, channels = f" in {self.planes} planes" * (self.planes > 1), f" of {self.vec} channels"
        return (
            f"resample_tiles {'x'.join(map(str, self.results))}{channels * self.arrays.interleaved}{planes}"
        )

    @property
    def spans(self) -> list[Period]:
        """What it stands for along each axis, or zeros if that is not whole periods."""
        op, spans = self.arrays.op, []
        for axis, results in zip(op.axes, self.results, strict=True):
            period = _period(op, axis) or Period(0, 0)
            own = period[not op.transposed]
            count = results // own if own and results % own == 0 else 0
            spans.append(Period(count * period.inputs, count * period.outputs))
        return spans

    @property
    def sources(self) -> int:
        """About how many pixels it reads."""
        op = self.arrays.op
        if op.transposed:
            return prod(
                ceil_div((inputs + op.filter - 1) * outputs, inputs) for inputs, outputs in self.spans
            )
        pairs = zip(self.spans, self.results, strict=True)
        return prod(span.inputs + op.filter if span.inputs else n * op.filter for span, n in pairs)

    @property
    def values(self) -> int:
        return prod(self.results) * self.planes * self.vec

    @property
    def threads(self) -> int:
        return prod(map(ceil_div, self.arrays.result.shape, (1, self.planes, *self.results, self.vec)))

    @property
    def in_run(self) -> int:
        """Runs are read whole, so all must be inside the image."""
        source, own = self.arrays.source, self.spans[-1][self.arrays.op.transposed]
        tiles = ceil_div(self.arrays.result.shape[-1], self.results[-1])
        if self.arrays.interleaved or not own or tiles * own > source.shape[-1]:
            return 1
        return gcd(own, run_length(source, source.shape, source.strides))


def _smallest(arrays: Arrays) -> Tile:
    """Of one period along each axis that has any."""
    periods = [_period(arrays.op, axis) or Period(1, 1) for axis in arrays.op.axes]
    return Tile(arrays, tuple(period[not arrays.op.transposed] for period in periods))


def tiles(task: Task) -> Iterator[Candidate]:
    arrays = Arrays(task.problem)
    tile = _smallest(arrays)
    *outer, width = tile.results
    if arrays.interleaved:
        tile = tile._replace(vec=min(arrays.widest, max(64 >> (tile.values - 1).bit_length(), 1)))
    else:
        if outer:
            outer[-1] *= 4
        is_aligned = arrays.op.transposed or arrays.widest % width == 0
        tile = tile._replace(results=(*outer, width * 2 if is_aligned else min(arrays.widest, 2)))
    yield Candidate(tile.name, partial(_plan, task.context, tile))


def _plan(context: Context, tile: Tile, threads: int = 128) -> Plan:
    arrays = tile.arrays
    inputs, outputs = zip(*tile.spans, strict=True)
    run = 1 if arrays.interleaved else gcd(tile.results[-1], arrays.widest)
    step = arrays.source.strides[1 + len(inputs)]
    constants = {
        "TILE": tile.results,
        "INPUTS": inputs,
        "OUTPUTS": outputs,
        "CENTRED": arrays.op.centre > 0,
        "IN_RUN": tile.in_run,
        "OUT_RUN": run,
        "STEP": step if 0 < step <= arrays.problem.outputs[0].shape[1] else 0,
    }
    return arrays.plan(
        context,
        "resample_tiles",
        tile.name,
        constants,
        tile=tile.results,
        planes=tile.planes,
        vec=tile.vec,
        run=run,
        threads=threads,
    )
