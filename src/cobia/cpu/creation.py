"""Empty, arange and random arrays, and dropout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from cobia.core.host import NDArray
from cobia.cpu.registry import run, store, widened
from cobia.ops.creation import Arange, Empty
from cobia.ops.dropout import Dropout
from cobia.ops.program import parse
from cobia.ops.random import Random

_WORD = 0xFFFFFFFF
_BLOCK = 1 << 13  # Counters at a time, whose temporaries then stay in the cache.
_SPARE_BITS = {"float16": 13, "bfloat16": 16}  # Of float32's, which the dtype has no room for.


@run.register
def _empty(op: Empty, out: NDArray) -> None:
    pass


@run.register
def _arange(op: Arange, out: NDArray) -> None:
    store(out, parse(op.start) + np.arange(out.size, dtype=np.int64) * parse(op.step))


@run.register
def _random(op: Random, state: NDArray, out: NDArray) -> None:
    double = out.dtype == np.float64
    width = 2 if double else 4
    values = np.empty((-(-out.size // width), width), np.float64 if double else np.float32)
    for block, words in with_words(values, state):
        bits = words[:, ::2] | words[:, 1::2] << 32 if double else words
        block[...] = _normal(bits, block.dtype) if op.normal else _uniform(bits, block.dtype)
    if not op.normal and out.dtype.name in _SPARE_BITS:  # Rounding up could reach 1.
        values.view(np.int32)[...] &= -1 << _SPARE_BITS[out.dtype.name]
    store(out, values.reshape(-1)[: out.size].reshape(out.shape))


@run.register
def _dropout(op: Dropout, x: NDArray, state: NDArray, out: NDArray) -> None:
    x = widened(x)
    factors = np.empty((-(-x.size // 4), 4), x.dtype)
    for block, words in with_words(factors, state):
        block[...] = np.where(words >= op.threshold, op.scale, 0)
    store(out, x * factors.reshape(-1)[: x.size].reshape(x.shape))


def random_word(seed: NDArray, draws: NDArray, n: NDArray) -> NDArray:
    """The word that `Random` makes the nth element from, for one state."""
    state = np.array([seed.flat[0], draws.flat[0]])
    counters, places = np.unique(n.astype(np.uint64) // 4, return_inverse=True)
    words = np.empty((len(counters), 4), np.int64)
    for block, values in with_words(words, state, counters):
        block[...] = values
    return np.asarray(words[places.reshape(n.shape), n % 4])


def with_words(
    rows: NDArray, state: NDArray, counters: NDArray | None = None
) -> Iterator[tuple[NDArray, NDArray]]:
    """Blocks of `rows`, and for each row the four words of its counter, which by default is its index."""
    seed, draws = state.view(np.uint64).tolist()
    for start in range(0, len(rows), _BLOCK):
        block, stop = rows[start : start + _BLOCK], min(start + _BLOCK, len(rows))
        n = np.arange(start, stop, dtype=np.uint64) if counters is None else counters[start:stop]
        counter = [n & _WORD, n >> 32, np.full_like(n, draws & _WORD), np.full_like(n, draws >> 32)]
        yield block, np.stack(philox(counter, [seed & _WORD, seed >> 32]), axis=1)


def philox(counter: Sequence[NDArray], key: Sequence[int]) -> list[NDArray]:
    """Philox4x32-10 (Salmon and others, 2011), on 32-bit words that are held in uint64."""
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ low, second & _WORD, first >> 32 ^ d ^ high, first & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return [a, b, c, d]


def _uniform(bits: NDArray, dtype: np.dtype[np.floating]) -> NDArray:
    digits = np.finfo(dtype).nmant + 1
    return np.asarray((bits >> 8 * dtype.itemsize - digits) * 2.0**-digits)


def _normal(bits: NDArray, dtype: np.dtype[np.floating]) -> NDArray:
    """The Box-Muller transform. The radius uses all of its bits, for the sake of the tails."""
    fraction = (bits[:, ::2].astype(dtype) + 0.5) * 2.0 ** (-8 * dtype.itemsize)
    radius, angle = np.sqrt(-2 * np.log(fraction)), 2 * np.pi * _uniform(bits[:, 1::2], dtype)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=2).reshape(bits.shape)
