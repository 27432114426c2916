"""Local response normalisation and its gradient."""

from __future__ import annotations

from collections.abc import Iterator

from cobia.core.host import NDArray
from cobia.cpu.registry import CACHED, blocks, run, store, widened
from cobia.ops.local_response import LocalResponse, LocalResponseBackward


def _whole_channels(x: NDArray) -> Iterator[tuple[slice, ...]]:
    for samples, *positions in blocks((x.shape[0], *x.shape[2:]), CACHED // x.shape[1]):
        yield samples, slice(None), *positions


def _window_sums(values: NDArray, before: int, after: int) -> NDArray:
    sums = values.copy()
    for shift in range(1, before + 1):
        sums[:, shift:] += values[:, :-shift]
    for shift in range(1, after + 1):
        sums[:, :-shift] += values[:, shift:]
    return sums


def _scales(op: LocalResponse, x: NDArray) -> NDArray:
    return op.k + op.alpha / op.size * _window_sums(x * x, *op.reach(x.shape[1]))


@run.register
def _local_response(op: LocalResponse, x: NDArray, y: NDArray) -> None:
    for box in _whole_channels(x):
        values = widened(x[box])
        store(y[box], values * _scales(op, values) ** -op.beta)


@run.register
def _local_response_backward(op: LocalResponseBackward, x: NDArray, dy: NDArray, dx: NDArray) -> None:
    norm = op.norm
    before, after = norm.reach(x.shape[1])
    for box in _whole_channels(x):
        values = widened(x[box])
        scales = _scales(norm, values)
        direct = widened(dy[box]) * scales**-norm.beta
        cross_terms = _window_sums(direct * values / scales, after, before)
        store(dx[box], direct - 2 * norm.alpha * norm.beta / norm.size * values * cross_terms)
