"""What a config.json says of attention's heads and its rotary embedding, in Llama and Mimi alike."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cobia.core.errors import FileFormatError
from cobia.models.io.config import Config

_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def read_heads(config: Config, width: int, heads: int, default_key_heads: int) -> tuple[int, int]:
    """The number of key heads, and the size of a head."""
    key_heads = config.count("num_key_value_heads", default_key_heads)
    if heads % key_heads:
        raise FileFormatError(f"{config.path}: {heads} attention heads cannot share {key_heads} key heads")
    head_size = config.count("head_dim", width // heads)
    if head_size % 2 or head_size > 1 << 16:
        raise FileFormatError(f"{config.path}: head_dim must be even and at most 65536, but is {head_size}")
    return key_heads, head_size


def read_frequencies(config: Config, head_size: int, context: int) -> np.ndarray[Any, Any]:
    with np.errstate(all="ignore"):
        frequencies = _frequencies(config, head_size, context)
        if not np.isfinite(frequencies * context).all():
            raise FileFormatError(f"{config.path}: rope_theta or the rope's factor makes its angles overflow")
    return frequencies


def _frequencies(config: Config, head_size: int, context: int) -> np.ndarray[Any, Any]:
    # transformers 5 writes `rope_parameters`. Before, it was `rope_scaling` beside `rope_theta`.
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", _ROPE_KEYS, "default")
    rope.fixed("partial_rotary_factor", 1)
    known = {"rope_type", "type", "rope_theta", "partial_rotary_factor", *_ROPE_KEYS[kind]}
    if unknown := [key for key in rope.keys if key in rope and key not in known]:
        raise FileFormatError(f"{config.path}: {unknown[0]:.80} is not supported with a rope_type of {kind}")

    base = rope.positive("rope_theta", config.positive("rope_theta", 10000.0))
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    if kind == "default":
        return frequencies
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
