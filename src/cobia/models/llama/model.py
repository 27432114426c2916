"""Language models of the Llama family, as `cobia.models.load` gives them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

import cobia as cb
from cobia.core.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from cobia.models.checks import as_integer
from cobia.models.io.checkpoint import Checkpoint
from cobia.models.io.config import Config
from cobia.models.io.text import Tokenizer
from cobia.models.io.weights import Weights
from cobia.models.llama.config import read_architecture, read_end_tokens
from cobia.models.llama.decoder import Decoder, capacity_for
from cobia.models.llama.exported import entry_points
from cobia.models.llama.sampling import Sampling, check_sampling
from cobia.models.llama.transformer import EMBEDDING, HEAD, Transformer

NDArray = np.ndarray[Any, Any]


class Llama:
    """Maps token ids `(B, T)` to logits `(B, T, V)`, and generates text."""

    def __init__(self, checkpoint: Checkpoint, config: Config, device: str, dtype: Any) -> None:
        architecture = read_architecture(config)
        generation = checkpoint.optional_config("generation_config.json")
        self.end_tokens = read_end_tokens(generation) or read_end_tokens(config)
        weights = Weights(checkpoint, device, config)
        if EMBEDDING.removeprefix("model.") in weights.names:  # It was saved from the model without a head.
            weights.rename({name: f"model.{name}" for name in weights.names if name != HEAD})
        # A tied pair may be stored under either name, or both. If they differ, transformers uses both.
        if architecture.tied and HEAD in weights.names:
            if EMBEDDING not in weights.names:
                weights.rename({HEAD: EMBEDDING})
            elif not weights.drop_if_copy(HEAD, EMBEDDING):
                architecture = replace(architecture, tied=False)
        self.device = device
        self.dtype = dtype or weights.dtype(EMBEDDING)
        self.context_length = architecture.context
        self._network = Transformer(architecture, partial(weights.parameter, dtype=self.dtype))
        for suffix in (".weight", ".bias"):
            weights.refuse_unused(suffix)
        self._checkpoint, self._config, self._vocabulary = checkpoint, config, architecture.vocabulary
        self._idle: deque[Decoder] = deque(maxlen=1)  # The last to finish, with its cache and its graphs.

    def __call__(self, ids: Any) -> Any:
        """A NumPy array is moved to the model's device, and gives NumPy logits. A tensor must be there."""
        if isinstance(ids, np.ndarray):
            if ids.dtype.kind not in "iu":
                raise ArgumentTypeError(f"token ids must be integers, got {ids.dtype}")
            logits = self(cb.asarray(self._in_range(ids), device=self.device))
            return logits.to(self._network.wide).numpy()
        if not isinstance(ids, cb.Tensor):
            raise ArgumentTypeError(f"token ids must be a NumPy array or a Tensor, got {type(ids).__name__}")
        if ids.ndim != 2:
            raise ArgumentError(f"token ids must have shape (B, T), got {ids.shape}")
        if ids.dtype not in (cb.int32, cb.int64):
            raise ArgumentTypeError(f"token ids must be int32 or int64, got {ids.dtype}")
        if ids.device != self.device:
            raise ArgumentError(f"the model is on {self.device}, but the ids are on {ids.device}; use .to()")
        self._check_length(ids.shape[1], f"{ids.shape[1]} tokens")
        return self._network.logits(self._network.forward(ids))

    def generate(
        self,
        prompt_ids: Any,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        end_tokens: Iterable[int] | None = None,
    ) -> Iterator[int]:
        """The ids of the tokens that follow a prompt, one by one, up to but without an end token.

        temperature: 0 takes the likeliest token. Above it tokens are drawn; `cb.manual_seed` repeats them.
        top_k, top_p: draw from the k likeliest and their ties, then from the fewest with that probability.
        end_tokens: by default the checkpoint's. With `()`, only `max_new_tokens` ends the text.
        """
        prompt = self._in_range(np.array(_as_list(prompt_ids, "prompt_ids"), object))
        if not len(prompt):
            raise ArgumentError("the prompt must have at least one token")
        count = as_integer(max_new_tokens, "max_new_tokens", least=0)
        self._check_length(len(prompt) + count, f"a prompt of {len(prompt)} tokens and {count} new ones")
        sampling = check_sampling(temperature, top_k, top_p, self._vocabulary)
        ends = self.end_tokens if end_tokens is None else _as_list(end_tokens, "end_tokens")
        return self._decode(prompt, count, sampling, frozenset(ends))

    def export(self, path: Any, *, context: int | None = None, libraries: bool = True) -> None:
        """Write a program with the entry points `prompt` and `step`, whose cache has `context` positions."""
        context = (
            min(self.context_length, 4096) if context is None else as_integer(context, "context", least=2)
        )
        self._check_length(context, f"{context} positions")
        metadata = {"context": str(context), "end_tokens": " ".join(map(str, sorted(self.end_tokens)))}
        cb.export(*entry_points(self._network, context), path, libraries=libraries, metadata=metadata)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._checkpoint, self._config)

    def _decode(self, prompt: NDArray, count: int, sampling: Sampling, ends: frozenset[int]) -> Iterator[int]:
        if not count:
            return
        with self._decoder(len(prompt) + count) as decoder:
            decoder.start(prompt, sampling)
            decoder.step(sampling.rule)
            for left in reversed(range(count)):
                token = decoder.token()
                if token in ends:
                    return
                if left:  # The GPU works on the next token while the caller handles this one.
                    decoder.step(sampling.rule)
                yield token

    @contextmanager
    def _decoder(self, positions: int) -> Iterator[Decoder]:
        """A decoder that no other generator has, on any thread: a deque's `pop` and `append` are atomic."""
        decoder = None
        with suppress(IndexError):
            decoder = self._idle.pop()
        if decoder is None or decoder.capacity < positions:
            del decoder  # Its memory can serve the next.
            decoder = Decoder(self._network, capacity_for(positions))
        try:
            yield decoder
        finally:
            self._idle.append(decoder)

    def _in_range(self, ids: NDArray) -> NDArray:
        out_of_range = ids[(ids < 0) | (ids >= self._vocabulary)]
        if out_of_range.size:
            raise OutOfRangeError(
                f"token id {out_of_range[0]} is outside the vocabulary of {self._vocabulary}"
            )
        return ids.astype(np.int64)

    def _check_length(self, length: int, what: str) -> None:
        if length > self.context_length:
            raise ArgumentError(f"{what} do not fit the model's context of {self.context_length}")


def _as_list(ids: Any, name: str) -> list[int]:
    """One row of integers, from a list, an array or a tensor."""
    ids = ids.tolist() if isinstance(ids, np.ndarray | cb.Tensor) else ids
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise ArgumentTypeError(
            f"{name} must be a sequence of token ids, got {type(ids).__name__}; see `model.tokenizer`"
        )
    items = list(ids)
    if len(items) == 1 and isinstance(items[0], list):  # A batch of one.
        items = items[0]
    return [as_integer(item, f"each of {name}") for item in items]
