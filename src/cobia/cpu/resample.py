"""Resampling, one axis after another, as a product with a sparse matrix."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from cobia.core.host import NDArray
from cobia.cpu.registry import CACHED, blocks, run, store, widened
from cobia.ops.resample import LINEAR, NEAREST, Axis, Resample

_MOST_TERMS = 16  # Of one sum in float32.


@run.register
def _resample(op: Resample, x: NDArray, out: NDArray) -> None:
    # Those that shrink the array go first.
    dims = sorted(range(2, x.ndim), key=lambda dim: out.shape[dim] / x.shape[dim])
    tables = [_Table.of(op, op.axes[dim - 2]) for dim in dims]
    plane = max(prod(x.shape[2:]), prod(out.shape[2:]))
    copies = op.filter == NEAREST and not op.transposed
    for block in blocks(x.shape[:2], CACHED // plane):
        planes = x[block]
        for dim, table in zip(dims, tables, strict=True):
            planes = planes.take(table.sources[0], dim) if copies else table.apply(widened(planes), dim)
        store(out[block], planes)


class _Table(NamedTuple):
    """Each array has a row for each tap, and a column for each destination."""

    sources: NDArray
    weights: NDArray
    exists: NDArray

    @staticmethod
    def of(op: Resample, axis: Axis) -> _Table:
        destinations, sources, weights = _taps(op, axis)
        if op.transposed:
            order = np.argsort(sources, kind="stable")
            destinations, sources, weights = sources[order], destinations[order], weights[order]
        counts = np.bincount(destinations, minlength=axis.inputs if op.transposed else axis.outputs)
        taps = np.arange(counts.max())[:, None]
        places = np.minimum(counts.cumsum() - counts + taps, len(sources) - 1)
        return _Table(sources[places], weights[places], taps < counts)

    def apply(self, x: NDArray, dim: int) -> NDArray:
        dtype = np.float64 if len(self.sources) > _MOST_TERMS else x.dtype
        trailing = (..., *[None] * (x.ndim - dim - 1))
        terms = x.take(self.sources, dim) * self.weights.astype(dtype)[trailing]
        return np.asarray(terms.sum(dim, where=bool(self.exists.all()) or self.exists[trailing]))


def _taps(op: Resample, axis: Axis) -> tuple[NDArray, NDArray, NDArray]:
    """The output, the input and the weight of each, in the order of the outputs."""
    outputs, last = np.arange(axis.outputs), axis.inputs - 1
    if op.filter == NEAREST:
        positions = (outputs.astype(np.float32) + op.centre) * np.float32(axis.scale)
        return outputs, np.minimum(positions.astype(np.intp), last), np.ones(axis.outputs)
    positions, support = (outputs[:, None] + op.centre) * axis.scale - op.centre, op.support(axis)
    inputs = np.floor(positions + 1 - support).astype(np.intp) + np.arange(
        np.ceil(2 * support), dtype=np.intp
    )
    weights = _filter(op, np.abs(inputs - positions) * (op.filter / 2 / support))
    kept = np.ones(inputs.shape, bool)
    if op.antialias:
        kept = (inputs >= 0) & (inputs <= np.minimum(positions + support, last))
        weights /= weights.sum(1, keepdims=True, where=kept)
    return np.broadcast_to(outputs[:, None], kept.shape)[kept], inputs.clip(0, last)[kept], weights[kept]


def _filter(op: Resample, distance: NDArray) -> NDArray:
    """A triangle, or Keys' cubic."""
    if op.filter == LINEAR:
        return np.asarray(np.maximum(1 - distance, 0))
    a, beyond = -0.5 if op.antialias else -0.75, np.maximum(2 - distance, 0)
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.asarray(np.where(distance < 1, near, a * (distance - 1) * beyond**2))
