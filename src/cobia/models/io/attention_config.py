"""What a config.json says of attention's heads and its rotary embedding, in Llama and Mimi alike."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cobia.core.errors import FileFormatError
from cobia.models.io.config import MAX_SIZE, Config, is_number

_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": (
        *("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"),
        *("attention_factor", "mscale", "mscale_all_dim", "finetuned"),  # Nothing reads the last.
    ),
}


def read_heads(config: Config, default_size: int, heads: int, default_key_heads: int) -> tuple[int, int]:
    """The number of key heads, and the size of a head."""
    key_heads = config.count("num_key_value_heads", default_key_heads)
    if heads % key_heads:
        raise FileFormatError(f"{config.path}: {heads} attention heads cannot share {key_heads} key heads")
    head_size = config.count("head_dim", default_size)
    if head_size % 2 or head_size > 1 << 16:
        raise FileFormatError(f"{config.path}: head_dim must be even and at most 65536, but is {head_size}")
    return key_heads, head_size


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # In radians a position.
    scale: float  # Of attention's scores. YaRN lengthens both the queries and the keys.
    context: int  # YaRN is turned on to have a longer one, and configs often keep the old length.


def read_rope(config: Config, head_size: int, context: int) -> Rope:
    # transformers 5 writes `rope_parameters`. Before, it was `rope_scaling` beside `rope_theta`.
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", _ROPE_KEYS, "default")
    with np.errstate(all="ignore"):
        frequencies, length = _frequencies(config, rope, kind, head_size, context), 1.0
        if kind == "yarn":
            length, original = (
                _yarn_length(rope, context),
                rope.count("original_max_position_embeddings", context),
            )
            context = max(context, int(min(original * _yarn_factor(rope, context), MAX_SIZE)))
        if not np.isfinite(frequencies * context).all():
            raise FileFormatError(f"{config.path}: rope_theta or the rope's factor makes its angles overflow")
    return Rope(tuple(frequencies.tolist()), length * length / math.sqrt(head_size), context)


def _frequencies(
    config: Config, rope: Config, kind: str, head_size: int, context: int
) -> np.ndarray[Any, Any]:
    rope.fixed("partial_rotary_factor", 1)
    known = {"rope_type", "type", "rope_theta", "partial_rotary_factor", *_ROPE_KEYS[kind]}
    if unknown := [key for key in rope.keys if key in rope and key not in known]:
        raise FileFormatError(f"{config.path}: {unknown[0]:.80} is not supported with a rope_type of {kind}")

    base = rope.positive("rope_theta", config.positive("rope_theta", 10000.0))
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    if kind == "default":
        return frequencies
    if kind == "yarn":
        ramp = _yarn_ramp(rope, head_size, base, context)
        return np.asarray(frequencies * (1 - ramp + ramp / _yarn_factor(rope, context)))
    scaled = frequencies / rope.positive("factor")
    if kind == "linear":
        return scaled
    # Llama 3's RoPE scaling: high frequencies stay, low ones are scaled, and those between are interpolated.
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if low >= high:
        raise FileFormatError(f"{config.path}: low_freq_factor {low} must be below high_freq_factor {high}")
    rotations = frequencies * rope.count("original_max_position_embeddings", context) / (2 * math.pi)
    smooth = np.clip((rotations - low) / (high - low), 0, 1)
    return np.asarray(smooth * frequencies + (1 - smooth) * scaled)


def _yarn_factor(rope: Config, context: int) -> float:
    return rope.positive("factor", context / rope.count("original_max_position_embeddings", context))


def _yarn_ramp(rope: Config, head_size: int, base: float, context: int) -> np.ndarray[Any, Any]:
    """How far each frequency is scaled in YaRN (Peng et al.), by its turns within the original context."""
    original = rope.count("original_max_position_embeddings", context)
    turns = np.array([rope.positive("beta_fast", 32), rope.positive("beta_slow", 1)])
    low, high = head_size * np.log(original / (2 * math.pi * turns)) / (2 * np.log(base))
    if rope.flag("truncate", True):
        low, high = np.floor(low), np.ceil(high)
    low, high = max(low, 0), min(high, head_size - 1)
    return np.asarray(np.clip((np.arange(head_size // 2) - low) / (high - low or 0.001), 0, 1))


def _yarn_length(rope: Config, context: int) -> float:
    def length(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(_yarn_factor(rope, context), 1))

    weights = [rope.get(key, 0, _is_weight, "a number from 0 to 100") for key in ("mscale", "mscale_all_dim")]
    factor = rope.positive(
        "attention_factor", length(weights[0]) / length(weights[1]) if all(weights) else length(1)
    )
    rope.limit("attention_factor", factor, 1 << 16)
    return factor


def _is_weight(value: Any) -> bool:
    return is_number(value) and 0 <= value <= 100
