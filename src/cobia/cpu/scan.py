"""Running sums and products, sorting, and multinomial sampling."""

from __future__ import annotations

import numpy as np

from cobia.core.host import NDArray
from cobia.cpu.registry import run, store, widened
from cobia.ops.order import TopK
from cobia.ops.scan import Cumprod, Cumsum, Draw


@run.register
def _cumsum(op: Cumsum, x: NDArray, out: NDArray) -> None:
    if op.reverse:
        x, out = np.flip(x, op.dim), np.flip(out, op.dim)
    scan = np.cumprod if isinstance(op, Cumprod) else np.cumsum
    # One term after another, float32 would drift.
    store(out, scan(x, op.dim, np.float64 if op.dtype.is_floating_point else op.dtype.numpy))


@run.register
def _topk(op: TopK, x: NDArray, values: NDArray, indices: NDArray) -> None:
    x, values, indices = (np.moveaxis(array, op.dim, -1) for array in (x, values, indices))
    x = x.reshape(-1, x.shape[-1])  # NumPy sorts no more than 32 dimensions.
    if op.largest:  # Negating would leave NaN last. Reversing twice keeps equal elements in their order.
        order = x.shape[-1] - 1 - np.argsort(widened(x)[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(widened(x), kind="stable")
    store(indices, order[:, : op.k].reshape(indices.shape))
    store(values, np.take_along_axis(x, order[:, : op.k], -1).reshape(values.shape))


@run.register
def _draw(op: Draw, weights: NDArray, sums: NDArray, uniform: NDArray, out: NDArray) -> None:
    for row in np.ndindex(out.shape[:-1]):
        positive = np.flatnonzero(weights[row] > 0)
        found = np.searchsorted(sums[row][positive], uniform[row] * sums[row][-1], side="right")
        out[row] = positive.take(found, mode="clip") if positive.size else 0
