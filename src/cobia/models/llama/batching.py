"""Continuous batching, after Yu et al.'s Orca: a sequence that ends gives its row to one that waits."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

import cobia as cb
from cobia.models.llama.decoder import Decoder, NDArray
from cobia.models.llama.sampling import Sampling


@dataclass(frozen=True)
class Request:
    number: int  # Among the caller's prompts.
    prompt: NDArray
    count: int  # The most new tokens.
    seed: int | None

    def uniforms(self, device: str) -> cb.Tensor:
        """With a seed they are the same in any row, and on any device."""
        if self.seed is None:
            return cb.rand((self.count,), dtype=cb.float64, device=device)
        return cb.asarray(np.random.default_rng(self.seed % 2**64).random(self.count), device=device)


def decode(
    decoder: Decoder, requests: Sequence[Request], sampling: Sampling, ends: frozenset[int], device: str
) -> Iterator[tuple[int, int]]:
    """Each new token, after its request's number."""
    waiting, running = deque(requests), dict[int, tuple[int, int]]()  # By row: a number, and the tokens left.
    decoder.use(sampling)
    while waiting or running:
        for row in range(decoder.rows):
            if waiting and row not in running:
                request = waiting.popleft()
                decoder.start(row, request.prompt, request.uniforms(device) if sampling.rule else None)
                running[row] = request.number, request.count
        wait, current = decoder.tokens(), running
        running = {row: (number, left - 1) for row, (number, left) in current.items() if left > 1}
        # The next step is launched before these tokens are known, so the GPU never waits for the host.
        # A row that they end takes part in it for nothing.
        if running:
            decoder.step(running.keys())
        tokens = wait()
        running = {row: each for row, each in running.items() if tokens[row] not in ends}
        yield from ((number, tokens[row]) for row, (number, _) in current.items() if tokens[row] not in ends)
