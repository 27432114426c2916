"""Reductions."""

from __future__ import annotations

import numpy as np

from cobia.core.host import NDArray
from cobia.core.layout import Shape
from cobia.cpu.registry import run, store, widened
from cobia.ops.reduce import Reduce, SoftmaxNormalizer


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
            total = fold(np.add, np.exp(x - maximum))
            is_split = isinstance(op, SoftmaxNormalizer)
            result = np.stack([maximum, total], -1) if is_split else np.log(total) + maximum
        case "l1_norm":
            result = fold(np.add, np.abs(x))
        case "l2_norm":
            result = np.sqrt(fold(np.add, np.square(x, dtype=wide)))
        case "max_norm":
            result = fold(np.maximum, np.abs(x))
    store(out, result)


def _as_rows(x: NDArray, dims: Shape) -> NDArray:
    """`x` with `dims` flattened into a last dimension."""
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    return x.transpose(*kept, *dims).reshape(*(x.shape[dim] for dim in kept), -1)
