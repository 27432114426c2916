"""The reductions of batch, group and instance norm."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cobia.core.host import NDArray
from cobia.cpu.registry import CACHED, Call, bind, blocks, in_sequence, run, store, widened
from cobia.ops.channel_norm import ChannelGradients, ChannelPasses, ChannelStatistics, Groups

Box = tuple[slice, ...]


def _boxes(x: NDArray, groups: Groups) -> Iterator[tuple[Box, Box]]:
    """Blocks of `x`, each with its entries in a table."""
    for box in blocks(x.shape, CACHED):
        yield box, (box[0] if groups.per_sample else slice(None), box[1])


def _sum(values: NDArray, groups: Groups) -> NDArray:
    """For each entry of a table. NumPy sums pairwise only along a dense last axis."""
    rows = values if groups.per_sample else values.swapaxes(0, 1)
    entries = rows.shape[:2] if groups.per_sample else (1, len(rows))
    sums = np.ascontiguousarray(rows, np.float64).reshape(*entries, -1).sum(-1)
    return np.reshape(sums, sums.shape + (1,) * (values.ndim - 2))


def _group_means(sums: NDArray, groups: Groups, x: NDArray) -> NDArray:
    totals = sums.reshape(-1, groups.width).sum(1).repeat(groups.width)
    return np.reshape(totals, sums.shape) / max(groups.count(x.shape), 1)


@run.register
def _statistics(op: ChannelStatistics, *arrays: NDArray) -> None:
    x, *running, mean, variance, rstd = arrays
    sums, squares = np.zeros(mean.shape), np.zeros(mean.shape)
    for box, entries in _boxes(x, op.groups):
        sums[entries] += _sum(widened(x[box]), op.groups)
    store(mean, _group_means(sums, op.groups, x))
    for box, entries in _boxes(x, op.groups):
        squares[entries] += _sum(np.square(widened(x[box]) - mean[entries]), op.groups)
    store(variance, _group_means(squares, op.groups, x))
    store(rstd, 1 / np.sqrt(variance + op.eps))
    if op.momentum is not None:
        count = op.groups.count(x.shape)
        for old, new in zip(running, (mean, variance * (count / (count - 1))), strict=True):
            store(old, widened(old) * (1 - op.momentum) + new.reshape(old.shape) * op.momentum)


@run.register
def _gradients(op: ChannelGradients, *arrays: NDArray) -> None:
    given = dict(zip((*op.takes, *op.gives), arrays, strict=True))
    x, mean, rstd = given["x"], given["mean"], given["rstd"]
    sums = {"d_bias": np.zeros(mean.shape), "d_weight": np.zeros(mean.shape)}
    for box, entries in _boxes(x, op.groups):
        dy = widened(given["dy"][box])
        sums["d_bias"][entries] += _sum(dy, op.groups)
        sums["d_weight"][entries] += _sum(dy * (widened(x[box]) - mean[entries]), op.groups) * rstd[entries]
    weight = widened(given["weight"]) if op.weight else 1
    store(given["scale"], rstd * weight)
    store(given["slope"], -_group_means(sums["d_weight"] * weight, op.groups, x) * rstd * rstd)
    store(given["offset"], -_group_means(sums["d_bias"] * weight, op.groups, x) * rstd)
    for role in sums.keys() & given.keys():
        store(given[role], sums[role].sum(0))


@bind.register
def _passes(op: ChannelPasses, *arrays: NDArray) -> Call:
    return in_sequence([bind(each, *inputs, *outputs) for each, inputs, outputs in op.apart(arrays)])
