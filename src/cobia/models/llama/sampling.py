"""From logits to the next token, on the device."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cobia as cb
from cobia.core.errors import ArgumentError
from cobia.models.checks import as_integer, as_number
from cobia.models.io.weights import widened

_MIN_TEMPERATURE = 1e-5  # Below this the best token is all but certain, and the scaled logits could overflow.
_KEY_BITS = 24
_LEAST_SPAN, _MOST_SPAN = 1e-30, 40  # Tokens further below the best hold too little for any top-p to keep.
_FEW_SCORES = 1 << 19


@dataclass(frozen=True)
class Rule:
    """The part of sampling that shapes a graph. The rest comes as tensors."""

    top_k: int  # How many of the likeliest tokens are drawn from, besides those that tie with the last.
    nucleus: bool  # Whether top-p cuts them further.


class Sampling(NamedTuple):
    rule: Rule | None  # None takes the likeliest token.
    temperature: float
    top_p: float


def check_sampling(temperature: Any, top_k: Any, top_p: Any, vocabulary: int) -> Sampling:
    temperature = as_number(temperature, "temperature")
    if not 0 <= temperature < math.inf:
        raise ArgumentError(f"temperature must be finite and at least 0, got {temperature}")
    top_p = 1.0 if top_p is None else as_number(top_p, "top_p")
    if not 0 <= top_p <= 1:
        raise ArgumentError(f"top_p must be from 0 to 1, got {top_p}")
    top_k = 0 if top_k is None else as_integer(top_k, "top_k", least=0)
    greedy = temperature < _MIN_TEMPERATURE or top_p == 0
    rule = None if greedy else Rule(min(top_k or vocabulary, vocabulary), top_p < 1)
    return Sampling(rule, temperature, top_p)


def choose(
    logits: cb.Tensor, rule: Rule | None, temperature: cb.Tensor, top_p: cb.Tensor, uniforms: cb.Tensor | None
) -> cb.Tensor:
    """A token `(B, 1)` for each row of `logits`. As in transformers: temperature, top-k, then top-p.

    `uniforms`, `(B, 1)`, are the random numbers that a rule needs.
    """
    if rule is None:
        return cb.argmax(logits, -1, keepdim=True)
    assert uniforms is not None
    scores, tokens = logits.to(widened(logits.dtype)), None
    scores = scores / temperature.to(scores.dtype)
    if rule.top_k < scores.shape[-1]:
        scores, tokens = _top_k(scores, rule.top_k)
    weights = cb.softmax(scores, -1)
    if rule.nucleus:
        most = (1 - top_p).to(weights.dtype)
        weights = _unsorted_nucleus(scores, weights, most) if tokens is None else _nucleus(weights, 0, most)
    drawn = _draw(weights, uniforms)
    return drawn if tokens is None else cb.gather(tokens, -1, drawn)


def _draw(weights: cb.Tensor, uniforms: cb.Tensor) -> cb.Tensor:
    """Inverse transform sampling. Neighbouring sums round differently, so a zero weight must be ruled out."""
    sums = cb.where(weights > 0, cb.cumsum(weights, -1, dtype=cb.float64), -1)
    return cb.argmax((sums >= uniforms * cb.amax(sums, -1, keepdim=True)).to(cb.uint8), -1, keepdim=True)


def _top_k(scores: cb.Tensor, k: int) -> tuple[cb.Tensor, cb.Tensor]:
    """The best `k` scores and those that tie with the last, and their tokens. But for -inf, they descend."""
    best, tokens = cb.topk(scores, k)
    # Any number may tie, so the whole vocabulary follows, unsorted. `topk` took the first of equal scores.
    vocabulary = cb.arange(scores.shape[-1], device=scores.device).expand(*scores.shape)
    ties = cb.where((scores == best[:, -1:]) & (vocabulary > tokens[:, -1:]), scores, -math.inf)
    return cb.cat([best, ties], -1), cb.cat([tokens, vocabulary], -1)


def _nucleus(probabilities: cb.Tensor, rest: cb.Tensor | float, most: cb.Tensor) -> cb.Tensor:
    """Of probabilities that descend, all but a tail of at most `most`, which `rest` is part of. One stays."""
    # It rounds as transformers does, to have the same boundary.
    sums = cb.cumsum(probabilities, -1, dtype=cb.float64)
    before = sums - probabilities
    tail = (sums[:, -1:] - before + rest).to(probabilities.dtype)
    return cb.masked_fill(probabilities, (tail <= most) & (before > 0), 0)


def _unsorted_nucleus(scores: cb.Tensor, probabilities: cb.Tensor, most: cb.Tensor) -> cb.Tensor:
    """`_nucleus` for any order. A radix search finds the score at the boundary, a digit in each pass.

    Its keys divide the scores' range into 2^24 steps, as finely as float32 does. Equal keys are ties.
    """
    best = cb.amax(scores, -1, keepdim=True)
    span = cb.clamp(best - cb.amin(scores, -1, keepdim=True), _LEAST_SPAN, _MOST_SPAN)
    keys = cb.floor(cb.clamp(1 + (scores - best) / span, min=0) * (2**_KEY_BITS - 1))
    # A GPU has the width to try many digits at once, and each pass costs it launches.
    bits = 1 if scores.device == "cpu" else 4 if math.prod(scores.shape) <= _FEW_SCORES else 2
    digits = cb.arange(1, 2**bits, dtype=keys.dtype, device=keys.device)
    boundary = cb.zeros_like(best)  # The greatest key whose lesser ones can all go.
    for shift in reversed(range(0, _KEY_BITS, bits)):
        trials = boundary + digits * 2**shift
        tails = cb.where(keys[:, None] < trials[..., None], probabilities[:, None], 0).sum(-1)
        boundary = cb.amax(cb.where(tails <= most, trials, boundary), -1, keepdim=True)
    # Sums that round differently from pass to pass could leave it between two keys.
    boundary = cb.amin(cb.where(keys >= boundary, keys, math.inf), -1, keepdim=True)
    rest = cb.where(keys < boundary, probabilities, 0).sum(-1, keepdim=True, dtype=cb.float64)
    ties = _nucleus(cb.where(keys == boundary, probabilities, 0), rest, most)
    return cb.where(keys > boundary, probabilities, ties)
