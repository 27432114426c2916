"""Layer and RMS norm, a block of rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from cobia.core.host import NDArray
from cobia.cpu.registry import CACHED, Call, bind, blocks, in_sequence, run, store, widened
from cobia.ops.layer_norm import RowNorm, RowNormBackward


def _row_blocks(x: NDArray) -> Iterator[tuple[slice, ...]]:
    return blocks(x.shape[:-1], CACHED // x.shape[-1])


def _mean(values: NDArray) -> NDArray:
    return np.asarray(np.add.reduce(values, -1, np.float64, keepdims=True) / values.shape[-1], values.dtype)


@bind.register
def _forward(op: RowNorm, *arrays: NDArray) -> Call:
    given = dict(zip(op.roles, arrays, strict=True))

    def cut(rows: tuple[slice, ...]) -> dict[str, NDArray]:
        return {role: array if role in ("weight", "bias") else array[rows] for role, array in given.items()}

    return in_sequence([partial(_normalize, op, cut(rows)) for rows in _row_blocks(given["x"])])


def _normalize(op: RowNorm, given: dict[str, NDArray]) -> None:
    x = widened(given["x"])
    mean = _mean(x) if op.about_mean else 0
    deviation = x - mean if op.about_mean else x
    rstd = 1 / np.sqrt(_mean(deviation * deviation) + op.eps)
    y = (deviation if op.center else x) * rstd
    if op.weight:
        y *= widened(given["weight"])
    if op.bias:
        y += widened(given["bias"])
    if op.statistics:
        given["mean"][...], given["rstd"][...] = mean, rstd
    store(given["y"], y)


@run.register
def _backward(op: RowNormBackward, *arrays: NDArray) -> None:
    given = dict(zip(op.roles, arrays, strict=True))
    sums = {role: np.zeros(given["x"].shape[-1]) for role in ("d_weight", "d_bias") if role in given}
    for rows in _row_blocks(given["x"]):
        x, dy, mean, rstd = (widened(given[role][rows]) for role in ("x", "dy", "mean", "rstd"))
        deviation = (x - mean) * rstd
        normalized = deviation if op.norm.center else x * rstd
        scaled = dy * widened(given["weight"]) if op.norm.weight else dy
        dx = scaled - deviation * _mean(scaled * normalized)
        store(given["dx"][rows], (dx - _mean(scaled) if op.norm.center else dx) * rstd)
        for role, total in sums.items():
            total += (dy * normalized if role == "d_weight" else dy).sum(tuple(range(x.ndim - 1)), np.float64)
    for role, total in sums.items():
        store(given[role], total)
