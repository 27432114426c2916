"""From logits to the next token, on the device."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cobia as cb
from cobia.core.errors import ArgumentError
from cobia.models.checks import as_integer, as_number

_MIN_TEMPERATURE = 1e-5  # Below this the best token is all but certain, and the scaled logits could overflow.


@dataclass(frozen=True)
class Rule:
    """The part of sampling that shapes a graph. The rest comes as tensors."""

    candidates: int  # How many of the likeliest tokens are drawn from.
    nucleus: bool  # Whether top-p cuts them further.


class Sampling(NamedTuple):
    rule: Rule
    temperature: float
    top_p: float


def check_sampling(temperature: Any, top_k: Any, top_p: Any, vocabulary: int) -> Sampling:
    temperature = as_number(temperature, "temperature")
    if not 0 <= temperature < math.inf:
        raise ArgumentError(f"temperature must be finite and at least 0, got {temperature}")
    top_p = 1.0 if top_p is None else as_number(top_p, "top_p")
    if not 0 < top_p <= 1:
        raise ArgumentError(f"top_p must be above 0 and at most 1, got {top_p}")
    candidates = vocabulary if top_k is None else min(as_integer(top_k, "top_k", least=1), vocabulary)
    greedy = temperature < _MIN_TEMPERATURE or candidates == 1
    return Sampling(Rule(1, False) if greedy else Rule(candidates, top_p < 1), temperature, top_p)


def choose(logits: cb.Tensor, rule: Rule, temperature: cb.Tensor, top_p: cb.Tensor) -> cb.Tensor:
    """A token `(B, 1)` for each row of `logits`. As in transformers: temperature, top-k, then top-p."""
    if rule.candidates == 1:
        return cb.argmax(logits, -1, keepdim=True)
    tokens = None
    if rule.nucleus or rule.candidates < logits.shape[-1]:
        logits, tokens = cb.topk(logits, rule.candidates)
    probabilities = cb.softmax(logits.to(temperature.dtype) / temperature, -1)
    if rule.nucleus:  # A token stays unless the likelier ones exceed top-p without it.
        probabilities = cb.masked_fill(probabilities, cb.cumsum(probabilities, -1) - probabilities > top_p, 0)
    drawn = cb.multinomial(probabilities, 1)
    return drawn if tokens is None else cb.gather(tokens, -1, drawn)
