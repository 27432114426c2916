"""Decoding a batch of sequences. All state is on the device, so that every step replays the same graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import cobia as cb
from cobia.models.llama.sampling import Rule, Sampling, choose
from cobia.models.llama.transformer import Cache, Transformer

NDArray = np.ndarray[Any, Any]

# Chunked prefill: a prompt enters the KV cache in these sizes, so that few shapes are ever traced and tuned.
CHUNKS = (32, 128, 512)
_LONG_CHUNK = 2048  # It is quicker for each token, but worth no more padding than the others can have.


def capacity_for(positions: int) -> int:
    """A power of two. Whole chunks fill it, so that the padding of the last one fits too."""
    return max(CHUNKS[-1], 1 << (positions - 1).bit_length())


def chunks_of(length: int) -> Iterator[tuple[int, int]]:
    """Where each chunk of a prompt starts, and its size with any padding."""
    start = 0
    while (left := length - start) > 0:
        size = next((size for size in CHUNKS if size >= left), CHUNKS[-1])
        size = _LONG_CHUNK if left > _LONG_CHUNK - CHUNKS[-1] + CHUNKS[-2] else size
        yield start, size
        start += size


class _State(NamedTuple):
    cache: Cache
    tokens: cb.Tensor  # The latest, (rows, 1). They are not in the cache yet.
    positions: cb.Tensor  # Theirs. A row at 0 is idle, and stays there.
    uniforms: cb.Tensor  # (rows, capacity): the random number that picks the token after each position.
    settings: cb.Tensor  # The temperature and top-p.


class Decoder:
    """A cache of `rows` sequences of `capacity` positions, and the graphs that work on it."""

    def __init__(self, network: Transformer, rows: int, capacity: int) -> None:
        self.rows, self.capacity, self._device = rows, capacity, network.device
        zeros = partial(cb.zeros, device=network.device)
        self._state = state = _State(
            network.new_cache(capacity, rows),
            tokens=zeros((rows, 1), dtype=cb.int64),
            positions=zeros((rows, 1), dtype=cb.int64),
            uniforms=zeros((rows, capacity), dtype=cb.float64),
            settings=zeros((2,), dtype=cb.float64),
        )
        self._sampling, self._busy = Sampling(None, 0, 0), set[int]()
        self._reader = nullcontext() if self._device == "cpu" else cb.cuda.Stream(device=self._device)
        # Not methods: a cycle would keep a dropped decoder's cache until the next collection.
        self._prefill = cb.compile(partial(_prefill, network, state.cache.rotations))
        self._pick = cb.compile(partial(_pick, network, state.settings))
        self._step = cb.compile(partial(_step, network, state))

    def use(self, sampling: Sampling) -> None:
        if sampling.rule and sampling != self._sampling:
            self._state.settings.copy_(np.array([sampling.temperature, sampling.top_p]))
        self._sampling = sampling

    def start(self, row: int, prompt: NDArray, uniforms: cb.Tensor | None) -> None:
        """Give a row a prompt, and pick its first token. Sampling needs a uniform number for each token."""
        state, length = self._state, len(prompt)
        for start, size in chunks_of(length):
            # With the padding first, the cache's length ends before it, and attention never reads it.
            positions = start + (np.arange(size) + min(length - start, size)) % size
            chunk = np.array(
                [np.where(positions < length, prompt.take(positions, mode="clip"), 0), positions]
            )
            hidden = self._prefill(state.cache.entries[:, row, None], cb.asarray(chunk, device=self._device))
        state.tokens[row] = self._pick(
            hidden, None if uniforms is None else uniforms[None, :1], self._sampling.rule
        )[0]
        self._busy.add(row)
        state.positions[row] = length
        if uniforms is not None:
            state.uniforms[row, length - 1 : length - 1 + len(uniforms)] = uniforms

    def step(self, rows: Set[int]) -> None:
        """Advance these rows. The others become idle."""
        for row in self._busy - rows:
            self._state.positions[row] = 0
        self._busy &= rows
        self._step(self._sampling.rule)

    def tokens(self) -> Callable[[], list[int]]:
        """What waits for each row's latest token, and not for any step that is launched after this."""
        tokens = self._state.tokens.to(
            cb.int32
        )  # A copy, so that the next step need not wait for the reader.
        with self._reader:
            tokens = tokens.reshape(-1).clone()  # So the reader's stream is ordered now, and only now.

        def wait() -> list[int]:
            with self._reader:
                return list(tokens.tolist())

        return wait


def _prefill(network: Transformer, rotations: cb.Tensor, entries: cb.Tensor, chunk: cb.Tensor) -> cb.Tensor:
    return network.extend(Cache(entries, rotations), chunk[:1], chunk[1:])


def _pick(
    network: Transformer,
    settings: cb.Tensor,
    hidden: cb.Tensor,
    uniforms: cb.Tensor | None,
    rule: Rule | None,
) -> cb.Tensor:
    temperature, top_p = settings
    return choose(network.logits(hidden), rule, temperature, top_p, uniforms)


def _step(network: Transformer, state: _State, rule: Rule | None) -> None:
    cache, tokens, positions, uniforms, settings = state
    hidden = network.extend(cache, tokens, positions)
    tokens.copy_(_pick(network, settings, hidden, cb.gather(uniforms, 1, positions), rule))
    positions += positions > 0
