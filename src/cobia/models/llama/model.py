"""Language models of the Llama family, as `cobia.models.load` gives them."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

import cobia as cb
from cobia.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    FileFormatError,
    OutOfMemoryError,
    OutOfRangeError,
)
from cobia.models.checks import as_integer
from cobia.models.io.checkpoint import Checkpoint
from cobia.models.io.config import Config
from cobia.models.io.quantized import read_quantization
from cobia.models.io.text import Tokenizer
from cobia.models.io.weights import Weights
from cobia.models.llama.batching import Request, decode
from cobia.models.llama.config import read_architecture, read_end_tokens
from cobia.models.llama.decoder import Decoder, capacity_for
from cobia.models.llama.exported import entry_points
from cobia.models.llama.sampling import Sampling, check_sampling
from cobia.models.llama.transformer import EMBEDDING, HEAD, Transformer

NDArray = np.ndarray[Any, Any]


class Llama:
    """Maps token ids `(B, T)` to logits `(B, T, V)`, and generates text."""

    def __init__(
        self, checkpoint: Checkpoint, config: Config, device: str, dtype: Any, quantize: str | None = None
    ) -> None:
        architecture, quantized = read_architecture(config), read_quantization(config)
        if quantize and quantized:
            raise ArgumentError(f"{checkpoint} is quantised already; leave `quantize` out")
        generation = checkpoint.optional_config("generation_config.json")
        self.end_tokens = read_end_tokens(generation) or read_end_tokens(config)
        weights = Weights(checkpoint, device, config)
        if not quantized and any(name.endswith(".qweight") for name in weights.names):
            raise FileFormatError(
                f"{checkpoint} is quantised by GPTQ or AWQ, but its config.json has no quantization_config; "
                "add one with the quant_method, the bits and the group_size"
            )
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
        parameter = partial(weights.parameter, dtype=self.dtype)
        self._network = Transformer(
            architecture, parameter, quantize, quantized and partial(quantized, weights)
        )
        if quantized:
            weights.drop_zeros(".bias")  # AutoGPTQ gives every layer one.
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
        seed: int | None = None,
    ) -> Iterator[int]:
        """The ids of the tokens that follow a prompt, one by one, up to but without an end token.

        temperature: 0 takes the likeliest token. Above it tokens are drawn.
        top_k, top_p: draw from the k likeliest and their ties, then from the fewest with that probability.
        end_tokens: by default the checkpoint's. With `()`, only `max_new_tokens` ends the text.
        seed: repeats the draws. Without one they come from cobia's generator, which `cb.manual_seed` sets.
        """
        request = self._request(0, _as_list(prompt_ids, "prompt_ids"), max_new_tokens, seed)
        sampling = check_sampling(temperature, top_k, top_p, self._vocabulary)
        return _tokens_of(self._decode([request], 1, sampling, self._ends(end_tokens)))

    def generate_batch(
        self,
        prompts: Iterable[Any],
        max_new_tokens: int | Iterable[int],
        seeds: Iterable[int | None] | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        end_tokens: Iterable[int] | None = None,
        batch_size: int = 32,
    ) -> Iterator[tuple[int, int]]:
        """`generate` for many prompts at once. It yields each token after its prompt's index.

        max_new_tokens, seeds: one for each prompt. A single `max_new_tokens` serves all.
        batch_size: the most that are decoded together. The others wait for one of those to end.
        """
        prompts = _as_items(prompts, "prompts", "lists of token ids")

        def for_each(values: Any, name: str) -> list[Any]:
            if len(items := _as_items(values, name, "integers")) != len(prompts):
                raise ArgumentError(f"there are {len(prompts)} prompts, but {len(items)} {name}")
            return items

        is_single = not isinstance(max_new_tokens := _plain(max_new_tokens), Iterable)
        counts = for_each([max_new_tokens] * len(prompts) if is_single else max_new_tokens, "max_new_tokens")
        seeds = for_each([None] * len(prompts) if seeds is None else seeds, "seeds")
        requests = []
        for number, (prompt, count, seed) in enumerate(zip(prompts, counts, seeds, strict=True)):
            try:
                requests.append(self._request(number, _as_list(prompt, "a prompt"), count, seed))
            except cb.Error as error:
                error.op = f"prompt {number}"
                raise
        sampling = check_sampling(temperature, top_k, top_p, self._vocabulary)
        rows = as_integer(batch_size, "batch_size", least=1)
        return self._decode(requests, rows, sampling, self._ends(end_tokens))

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

    def _request(self, number: int, ids: list[int], count: Any, seed: Any) -> Request:
        prompt = self._in_range(np.array(ids, object))
        if not len(prompt):
            raise ArgumentError("the prompt must have at least one token")
        count = as_integer(count, "max_new_tokens", least=0)
        self._check_length(len(prompt) + count, f"a prompt of {len(prompt)} tokens and {count} new ones")
        if seed is not None and not -(2**63) <= (seed := as_integer(seed, "a seed")) < 2**64:
            raise ArgumentError(f"a seed must fit in 64 bits, got {seed}")
        return Request(number, prompt, count, seed)

    def _ends(self, end_tokens: Iterable[int] | None) -> frozenset[int]:
        return self.end_tokens if end_tokens is None else frozenset(_as_list(end_tokens, "end_tokens"))

    def _decode(
        self, requests: list[Request], rows: int, sampling: Sampling, ends: frozenset[int]
    ) -> Generator[tuple[int, int], None, None]:
        if requests := [each for each in requests if each.count]:
            positions = max(len(each.prompt) + each.count for each in requests)
            rows = min(rows, 1 << (len(requests) - 1).bit_length())  # So that few sizes are ever traced.
            with self._decoder(rows, positions) as decoder:
                yield from decode(decoder, requests, sampling, ends, self.device)

    @contextmanager
    def _decoder(self, rows: int, positions: int) -> Iterator[Decoder]:
        """A decoder that no other generator has, on any thread: a deque's `pop` and `append` are atomic."""
        decoder = None
        with suppress(IndexError):
            decoder = self._idle.pop()
        if decoder is None or decoder.rows != rows or decoder.capacity < positions:
            del decoder  # Its memory can serve the next.
            try:
                decoder = Decoder(self._network, rows, capacity := capacity_for(positions))
            except OutOfMemoryError as error:
                remedy = "lower batch_size or max_new_tokens" if rows > 1 else "lower max_new_tokens"
                error.op = f"a cache of {rows} x {capacity} positions ({remedy})"
                raise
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


def _tokens_of(pairs: Generator[tuple[int, int], None, None]) -> Iterator[int]:
    with closing(pairs):
        yield from (token for _, token in pairs)


def _plain(values: Any) -> Any:
    return values.tolist() if isinstance(values, np.ndarray | cb.Tensor) else values


def _as_items(values: Any, name: str, kind: str) -> list[Any]:
    """From a list, an array or a tensor."""
    values = _plain(values)
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        hint = "; see `model.tokenizer`" * ("token" in kind)
        raise ArgumentTypeError(f"{name} must be a sequence of {kind}, got {type(values).__name__}{hint}")
    return list(values)


def _as_list(ids: Any, name: str) -> list[int]:
    """One row of integers."""
    items = _as_items(ids, name, "token ids")
    if len(items) == 1 and isinstance(items[0], list):  # A batch of one.
        items = items[0]
    # Checking each of a long prompt's would take a millisecond.
    return (
        items if set(map(type, items)) == {int} else [as_integer(item, f"each of {name}") for item in items]
    )
