"""What the config.json of a Llama, a Mistral or a Qwen says, with transformers' defaults."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cobia.models.io.attention_config import read_heads, read_rope
from cobia.models.io.config import MAX_LAYERS, Config

# By `model_type`: the default context, and the default number of key heads.
FAMILY = {"llama": (2048, None), "mistral": (131072, 8), "qwen2": (32768, 32), "qwen3": (32768, 32)}

# Settings that would change the results, each with the one value that is honoured.
_FIXED = {
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_sliding_window": False,
    "is_causal": True,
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
    scale: float  # Of attention's scores.
    normalizes_heads: bool  # Whether queries and keys have an RMSNorm before their rotation.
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
    key_heads, head_size = read_heads(
        config, 128 if kind == "qwen3" else width // heads, heads, default_key_heads or heads
    )
    rope = read_rope(config, head_size, context)
    return Architecture(
        vocabulary=config.count("vocab_size", 151936 if kind.startswith("qwen") else 32000),
        context=rope.context,
        layers=layers,
        width=width,
        mlp_width=config.count("intermediate_size", 22016 if kind.startswith("qwen") else 11008),
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        epsilon=config.positive("rms_norm_eps", 1e-6),
        frequencies=rope.frequencies,
        scale=rope.scale,
        normalizes_heads=kind == "qwen3",
        window=_window(config, kind),
        tied=config.flag("tie_word_embeddings", False),
        biased=_biased(config, kind),
    )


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
    if kind != "mistral":  # A Qwen names a window even when `use_sliding_window` turns it off.
        return None
    is_null = "sliding_window" in config.keys and "sliding_window" not in config  # Unlike absent, it is none.
    return None if is_null else config.count("sliding_window", 4096)


def _biased(config: Config, kind: str) -> frozenset[str]:
    attention = ["q", "k", "v"] if kind == "qwen2" else []
    if config.flag("attention_bias", False) and kind != "qwen2":
        attention = ["q", "k", "v", "o"]
    mlp = ["gate", "up", "down"] if config.flag("mlp_bias", False) else []
    return frozenset([f"self_attn.{name}_proj" for name in attention] + [f"mlp.{name}_proj" for name in mlp])
