"""Decoding one sequence. All its state is on the device, so that every step replays the same graph."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

import cobia as cb
from cobia.models.llama.sampling import Rule, Sampling, choose
from cobia.models.llama.transformer import Cache, Transformer

# Chunked prefill: a prompt enters the KV cache in these sizes, so that few shapes are ever traced and tuned.
CHUNKS = (32, 128, 512)


def capacity_for(positions: int) -> int:
    """A power of two. Whole chunks fill it, so that the padding of the last one fits too."""
    return max(CHUNKS[-1], 1 << (positions - 1).bit_length())


class _State(NamedTuple):
    cache: Cache
    token: cb.Tensor  # The latest, (1, 1). It is not in the cache yet.
    position: cb.Tensor  # That token's, (1,).
    settings: cb.Tensor  # The temperature and top-p.


class Decoder:
    """A cache of `capacity` positions and the graphs that work on it. It serves one sequence at a time."""

    def __init__(self, network: Transformer, capacity: int) -> None:
        self.capacity, self._device = capacity, network.device
        zeros = partial(cb.zeros, device=network.device)
        self._state = _State(
            network.new_cache(capacity),
            token=zeros((1, 1), dtype=cb.int64),
            position=zeros((1,), dtype=cb.int64),
            settings=zeros((2,), dtype=cb.float64),
        )
        # Not methods: a cycle would keep a dropped decoder's cache until the next collection.
        self._prefill = cb.compile(partial(_prefill, network, self._state.cache))
        self.step = cb.compile(partial(_step, network, self._state))

    def start(self, prompt: np.ndarray[Any, Any], sampling: Sampling) -> None:
        """The prompt's last token is left to the first step, so that no other needs logits."""
        known = len(prompt) - 1
        for start in range(0, known, CHUNKS[-1]):
            ids = prompt[start : min(start + CHUNKS[-1], known)]
            size = next(size for size in CHUNKS if size >= len(ids))
            padding = size - len(ids)
            chunk = np.stack([np.pad(ids, (0, padding)), np.arange(start, start + size)])
            # With the padding first, the cache's length ends before it, and attention never reads it.
            chunk = np.roll(chunk, padding, 1)
            self._prefill(cb.asarray(chunk, device=self._device))
        self._state.token.copy_(prompt[-1:])
        self._state.position.copy_(np.array([known]))
        self._state.settings.copy_(np.array([sampling.temperature, sampling.top_p]))

    def token(self) -> int:
        """Waits for the latest step."""
        return int(self._state.token)


def _prefill(network: Transformer, cache: Cache, chunk: cb.Tensor) -> None:
    network.extend(cache, chunk[:1], chunk[1])


def _step(network: Transformer, state: _State, rule: Rule | None) -> None:
    cache, token, position, (temperature, top_p) = state
    logits = network.logits(network.extend(cache, token, position))
    token.copy_(choose(logits[0], rule, temperature, top_p))
    position += 1
