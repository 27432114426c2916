"""What the config.json of a Llama, a Mistral or a Qwen2 says, with transformers' defaults."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cobia.core.errors import FileFormatError
from cobia.models.config import MAX_LAYERS, Config

# By `model_type`: the default context, and the default number of key heads.
FAMILY = {"llama": (2048, None), "mistral": (131072, 8), "qwen2": (32768, 32)}

# Settings that would change the results, each with the one value that is honoured.
_FIXED = {
    "quantization_config": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_sliding_window": False,
    "is_causal": True,
}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    context: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    frequencies: tuple[float, ...]  # Of the rotary embedding, in radians a position.
    window: int | None
    tied: bool  # Whether the embedding is also the head.
    biased: frozenset[str]  # The projections that have a bias.


def read_architecture(config: Config) -> Architecture:
    kind = config.choice("model_type", FAMILY)
    config.choice("hidden_act", ("silu", "swish"), "silu")
    for key, value in _FIXED.items():
        config.fixed(key, value)
    layers = config.count("num_hidden_layers", 32, MAX_LAYERS)
    config.get("layer_types", [], _is_all_full_attention, "full_attention throughout")

    default_context, default_key_heads = FAMILY[kind]
    context = config.count("max_position_embeddings", default_context)
    width, heads = config.count("hidden_size", 4096), config.count("num_attention_heads", 32)
    key_heads, head_size = read_heads(config, width, heads, default_key_heads or heads)
    return Architecture(
        vocabulary=config.count("vocab_size", 151936 if kind == "qwen2" else 32000),
        context=context,
        layers=layers,
        width=width,
        mlp_width=config.count("intermediate_size", 11008),
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        epsilon=config.positive("rms_norm_eps", 1e-6),
        frequencies=tuple(read_frequencies(config, head_size, context).tolist()),
        window=_window(config, kind),
        tied=config.flag("tie_word_embeddings", False),
        biased=_biased(config, kind),
    )


def read_heads(config: Config, width: int, heads: int, default_key_heads: int) -> tuple[int, int]:
    """The number of key heads, and the size of a head."""
    key_heads = config.count("num_key_value_heads", default_key_heads)
    if heads % key_heads:
        raise FileFormatError(f"{config.path}: {heads} attention heads cannot share {key_heads} key heads")
    head_size = config.count("head_dim", width // heads)
    if head_size % 2 or head_size > 1 << 16:
        raise FileFormatError(f"{config.path}: head_dim must be even and at most 65536, but is {head_size}")
    return key_heads, head_size


def read_end_tokens(config: Config) -> frozenset[int]:
    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    def is_valid(value: Any) -> bool:
        return all(type(token) is int for token in listed(value))

    return frozenset(listed(config.get("eos_token_id", [], is_valid, "a token id or a list of them")))


def _is_all_full_attention(kinds: Any) -> bool:
    return isinstance(kinds, list) and all(kind == "full_attention" for kind in kinds)


def _window(config: Config, kind: str) -> int | None:
    if kind == "llama":
        config.fixed("sliding_window", None)
    if kind != "mistral":  # Qwen2 names a window even when `use_sliding_window` turns it off.
        return None
    is_null = "sliding_window" in config.keys and "sliding_window" not in config  # Unlike absent, it is none.
    return None if is_null else config.count("sliding_window", 4096)


def _biased(config: Config, kind: str) -> frozenset[str]:
    attention = ["q", "k", "v"] if kind == "qwen2" else []
    if config.flag("attention_bias", False) and kind != "qwen2":
        attention = ["q", "k", "v", "o"]
    mlp = ["gate", "up", "down"] if config.flag("mlp_bias", False) else []
    return frozenset([f"self_attn.{name}_proj" for name in attention] + [f"mlp.{name}_proj" for name in mlp])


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
    slowed = frequencies / rope.positive("factor")
    if kind == "linear":
        return slowed
    # Pairs that turned often in the first training's context stay, those that turned little are slowed.
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if low >= high:
        raise FileFormatError(f"{config.path}: low_freq_factor {low} must be below high_freq_factor {high}")
    turns = frequencies * rope.count("original_max_position_embeddings", context) / (2 * math.pi)
    share = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(share * frequencies + (1 - share) * slowed)
