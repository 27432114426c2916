"""The entry points of an exported Llama. They share a KV cache and the position of its next token."""

from __future__ import annotations

from typing import Any

import cobia as cb
from cobia.models.llama.decoder import CHUNKS
from cobia.models.llama.transformer import Transformer


def entry_points(network: Transformer, capacity: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The functions and their example arguments, as `cb.export` takes them."""
    device, cache = network.device, network.new_cache(capacity)
    position = cb.zeros((1,), dtype=cb.int64, device=device)

    def prompt(ids: cb.Tensor, length: cb.Tensor) -> None:
        """Append the first `length` tokens."""
        counts = cb.arange(len(ids) + 1, device=device)
        length = cb.index_select(counts, 0, length)  # So one that is too long is reported.
        order = (counts[:-1] + length) % len(ids)  # The padding comes first: see `Transformer.extend`.
        is_token, positions = order < length, position + order
        # Only a step can need the last place, so padding may go there.
        positions = cb.where(is_token, positions, cb.clamp(positions, max=capacity - 1))
        network.extend(cache, cb.where(is_token, ids[order], 0)[None], positions[None])
        position.add_(length)

    def step(token: cb.Tensor) -> dict[str, cb.Tensor]:
        """Append one token. Gives the likeliest next one, and the logits of all."""
        logits = network.logits(network.extend(cache, token[None], position[None]))
        position.add_(1)
        return {"token": cb.argmax(logits, -1), "logits": logits[0].to(network.wide)}

    def ones(count: int) -> cb.Tensor:
        return cb.ones((count,), dtype=cb.int64, device=device)

    chunks = [(ones(size), ones(1)) for size in CHUNKS if size <= max(capacity, CHUNKS[0])]
    functions = {"step": cb.compile(step), "prompt": cb.compile(prompt)}  # As `Decoder`'s, with no `freeze`.
    return functions, {"step": (ones(1),), "prompt": chunks}
