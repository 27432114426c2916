"""Resampling, one axis after another, as a product with a sparse matrix."""

from __future__ import annotations

import numpy as np

from cobia.core.host import NDArray
from cobia.cpu.registry import run, store
from cobia.ops.resample import LINEAR, NEAREST, Axis, Resample


@run.register
def _resample(op: Resample, x: NDArray, out: NDArray) -> None:
    # Those that shrink the array go first.
    growth = [out.shape[dim] / x.shape[dim] for dim in range(2, x.ndim)]
    for dim in np.argsort(growth) + 2:
        outputs, inputs, weights = _taps(op, op.axes[dim - 2])
        if op.transposed:
            order = np.argsort(inputs, kind="stable")
            x = _weighted_sums(x, dim, out.shape[dim], inputs[order], outputs[order], weights[order])
        elif op.filter == NEAREST:
            x = x.take(inputs, dim)
        else:
            x = _weighted_sums(x, dim, out.shape[dim], outputs, inputs, weights)
    store(out, x)


def _weighted_sums(
    x: NDArray, dim: int, size: int, targets: NDArray, sources: NDArray, weights: NDArray
) -> NDArray:
    """`targets` are in order. The sums are in float64, since one may have any number of terms."""
    x = np.ascontiguousarray(np.moveaxis(x, dim, 0), np.float64)  # Then NumPy moves whole planes at a time.
    reached, starts = np.unique(targets, return_index=True)
    sums = np.zeros((size, *x.shape[1:]))
    sums[reached] = np.add.reduceat(x[sources] * weights.reshape(-1, *[1] * (x.ndim - 1)), starts)
    return np.moveaxis(sums, 0, dim)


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
