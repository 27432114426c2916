"""Attention and its gradient, a block of queries at a time.

As in FlashAttention, the backward pass recomputes the probabilities from each row's log-sum-exp.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cobia.core import host
from cobia.core.host import NDArray
from cobia.cpu.creation import with_words
from cobia.cpu.registry import Call, bind, blocks, is_low_precision, run, store, unbroadcast, widened
from cobia.ops.attention import Attention, AttentionBackward

_SCORES = 1 << 20  # In one block.

Box = tuple[slice, ...]


class _Dropout(NamedTuple):
    """The mask of a part of the batch."""

    threshold: int
    state: NDArray
    counters: NDArray  # The first of each row.

    def dropped(self, box: Box, keys: slice) -> NDArray:
        first, end = keys.start // 8, -(-keys.stop // 8)
        counters = self.counters[box] + np.arange(first, end, dtype=np.uint64)
        dropped = np.empty((counters.size, 8), np.bool_)
        for block, words in with_words(dropped, self.state.flat[:2], counters.reshape(-1)):
            block[...] = words.astype("<u4").view("<u2") < self.threshold
        rows = dropped.reshape(*counters.shape[:-1], 8 * (end - first))
        return rows[..., keys.start - 8 * first : keys.stop - 8 * first]


@bind.register
def _attention(op: Attention, *arrays: NDArray) -> Call:
    return partial(_attend, op, _batches(op, _arranged(op, arrays)))


def _attend(op: Attention, batches: Sequence[Sequence[NDArray]]) -> None:
    for q, k, v, mask, dropout, (out, *statistics) in _by_length(op, batches):
        for box, visible, scores in _scores(op, q, k, mask):
            row_max = scores.max(-1, keepdims=True, initial=-np.inf)
            row_max[row_max == -np.inf] = 0
            scores -= row_max
            total = np.exp(scores, out=scores).sum(-1, keepdims=True)
            if dropout:
                np.copyto(scores, 0, where=dropout.dropped(box, visible[-1]))
                scores *= op.dropout_scale
            store(out[box], np.where(total == 0, 0, scores @ v[visible] / total))
            if statistics:
                log_sum = np.log(np.where(total == 0, 1, total))
                statistics[0][box] = (
                    np.concatenate([row_max, log_sum], -1) if op.has_mask else row_max + log_sum
                )


@run.register
def _backward(backward: AttentionBackward, *arrays: NDArray) -> None:
    op = backward.forward
    views = _arranged(op, arrays)
    at = op.arity + 4  # Of dk and dv, which are summed in the type of the arithmetic.
    results = [view[..., :1, :, :] for view in views[at : at + 2]]
    views[at : at + 2] = sums = [np.zeros(each.shape, views[op.arity + 1].dtype) for each in results]
    if backward.for_mask:
        views[-1][...] = 0
    for q, k, v, mask, dropout, rest in _by_length(op, _batches(op, views)):
        out, statistics, dout, dq, dk, dv, *dmask = rest
        for box, visible, weights in _scores(op, q, k, mask):
            for column in range(statistics.shape[-1]):
                weights -= statistics[box][..., column, None]
            np.exp(weights, out=weights)
            cotangent = _for_blas(dout[box])
            d_scores = cotangent @ v[visible].swapaxes(-1, -2)
            if dropout:
                dropped = dropout.dropped(box, visible[-1])
                d_scores = np.where(dropped, 0, d_scores * op.dropout_scale)
            d_scores -= (cotangent * widened(out[box])).sum(-1, keepdims=True)
            d_scores *= weights
            if dropout:
                weights = np.where(dropped, 0, weights * op.dropout_scale)
            if dmask:
                dmask[0][(*box, visible[-1])] = d_scores
            store(dq[box], d_scores @ k[visible] * op.scale)
            shared = (*visible[:-2], slice(None), visible[-1])
            dk[shared] += (d_scores.swapaxes(-1, -2) @ q[box]).sum(-3, keepdims=True) * op.scale
            dv[shared] += (weights.swapaxes(-1, -2) @ cotangent).sum(-3, keepdims=True)
    for result, total in zip(results, sums, strict=True):
        store(result, total)


def _arranged(op: Attention, arrays: Sequence[NDArray]) -> list[NDArray]:
    specs = op.arrange([host.from_numpy(array).spec for array in arrays])
    return [
        as_strided(array, spec.shape, [stride * array.itemsize for stride in spec.strides])
        for array, spec in zip(arrays, specs, strict=True)
    ]


def _batches(op: Attention, views: Sequence[NDArray]) -> list[Sequence[NDArray]]:
    """The views of each part of the batch that has one key length. Dropout's counters follow them."""
    q, k, _, _, lengths = op.unpack(views)
    if op.has_dropout:
        numbers = np.arange(prod(q.shape[:-1]), dtype=np.uint64).reshape(*q.shape[:-1], 1)
        views = [*views, numbers * -(-k.shape[-2] // 8)]
    if lengths is None:
        return [views]
    shape = unbroadcast(lengths, lengths.ndim - 2).shape[:-2]
    parts = (
        tuple(slice(at, at + 1) if size > 1 else slice(None) for at, size in zip(index, shape, strict=True))
        for index in np.ndindex(shape)
    )
    return [[view[part] for view in views] for part in parts]


def _by_length(
    op: Attention, batches: Sequence[Sequence[NDArray]]
) -> Iterator[tuple[NDArray, NDArray, NDArray, NDArray | None, _Dropout | None, Sequence[NDArray]]]:
    """For each of `batches`: query, valid keys and values, mask, dropout, and the rest."""
    for views in batches:
        q, k, v, mask, lengths = op.unpack(views)
        if lengths is not None:
            length = max(lengths.item(0), 0)
            k, v = k[..., :length, :], v[..., :length, :]
        rest = list(views[op.arity :])
        dropout = _Dropout(op.dropout_threshold, views[op.arity - 1], rest.pop()) if op.has_dropout else None
        yield _for_blas(q), _for_blas(k), _for_blas(v), mask, dropout, rest


def _scores(
    op: Attention, q: NDArray, k: NDArray, mask: NDArray | None
) -> Iterator[tuple[Box, Box, NDArray]]:
    """A block of the queries, the keys that they may see, and their scaled and masked scores."""
    keys = k.shape[-2]
    offset = keys - q.shape[-2] if op.bottom_right else 0
    window = min(op.window or keys + q.shape[-2], keys + q.shape[-2])
    for box in blocks(q.shape[:-1], _SCORES // max(keys, 1)):
        own = range(box[-1].start + offset, box[-1].stop + offset)  # The key at which each query stands.
        edges = (own.start + 1 - window, own.stop) if op.causal else (0, keys)
        first, end = (min(max(edge, 0), keys) for edge in edges)
        visible = (*box[:-1], slice(first, end))
        scores = q[box] @ k[visible].swapaxes(-1, -2)
        scores *= op.scale
        if mask is not None:
            part = mask[(*box, visible[-1])]
            if part.dtype == np.bool_:
                np.copyto(scores, -np.inf, where=~part)
            else:
                scores += widened(part)
        if op.causal and len(own) > 1:  # A lone query sees all of its range.
            distance = np.arange(own.start, own.stop)[:, None] - np.arange(first, end)
            np.copyto(scores, -np.inf, where=(distance < 0) | (distance >= window))
        yield box, visible, scores


def _for_blas(matrices: NDArray) -> NDArray:
    """In the type of the arithmetic, with dense rows. What the batch repeats is converted once."""
    if not is_low_precision(matrices.dtype) and _has_dense_rows(matrices):
        return matrices
    plain = widened(unbroadcast(matrices, matrices.ndim - 2))
    return np.broadcast_to(plain if _has_dense_rows(plain) else np.ascontiguousarray(plain), matrices.shape)


def _has_dense_rows(matrices: NDArray) -> bool:
    (rows, columns), (pitch, step) = matrices.shape[-2:], matrices.strides[-2:]
    return bool(step == matrices.itemsize and (rows == 1 or pitch >= columns * step))
