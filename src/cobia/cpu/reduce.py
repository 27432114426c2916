"""Reductions."""

from __future__ import annotations

import numpy as np

from cobia.core.host import NDArray
from cobia.core.layout import Shape
from cobia.cpu.registry import run, store, widened
from cobia.ops.reduce import EXTREMES, Reduce, ReduceWithStatistics


@run.register
def _reduce(op: Reduce, x: NDArray, out: NDArray) -> None:
    # NumPy sums pairwise only along the innermost dimension. Along the others float32 would drift.
    wide = np.float64 if op.dtype.is_floating_point else op.dtype.numpy

    def fold(function: np.ufunc, terms: NDArray) -> NDArray:
        return np.asarray(function.reduce(terms, op.dims, wide, keepdims=True))

    match op.kind:
        case "sum":
            result = fold(np.add, x)
        case "mean":
            result = fold(np.add, x) / op.divisor(x.shape)
        case "prod":
            result = fold(np.multiply, x)
        case "amax" | "amin" | "any" | "all":
            result = getattr(np, op.kind)(widened(x), op.dims, keepdims=True)
        case "argmax" | "argmin":
            result = getattr(np, op.kind)(_as_rows(widened(x), op.dims), -1).reshape(out.shape)
        case "var":
            mean = fold(np.add, x) / op.count(x.shape)
            result = fold(np.add, np.square(x - mean)) / op.divisor(x.shape)
        case "logsumexp":
            x = x.astype(wide)
            maximum = np.nan_to_num(np.amax(x, op.dims, keepdims=True, initial=-np.inf), posinf=0, neginf=0)
            result = np.log(fold(np.add, np.exp(x - maximum))) + maximum
        case "l1_norm":
            result = fold(np.add, np.abs(x))
        case "l2_norm":
            result = np.sqrt(fold(np.add, np.square(x, dtype=wide)))
        case "max_norm":
            result = fold(np.maximum, np.abs(x))
    store(out, result)


@run.register
def _with_statistics(whole: ReduceWithStatistics, x: NDArray, out: NDArray, *statistics: NDArray) -> None:
    op, first = whole.op, statistics[0]
    if op.kind in EXTREMES:
        _reduce(op, x, out)
        store(first, 1 / np.sum(widened(x) == widened(out), op.dims, keepdims=True))
    elif op.kind == "var":
        _reduce(op, x, out)
        mean = np.add.reduce(x, op.dims, np.float64, keepdims=True) / op.count(x.shape)
        store(first, mean)
        store(statistics[1], mean - first)
    else:
        _reduce(op, x, first)
        store(out, first)


def _as_rows(x: NDArray, dims: Shape) -> NDArray:
    """`x` with `dims` flattened into a last dimension."""
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    return x.transpose(*kept, *dims).reshape(*(x.shape[dim] for dim in kept), -1)
