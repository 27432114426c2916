"""What the config.json of a Mimi codec says, with transformers' defaults."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cobia.core.errors import FileFormatError
from cobia.models.io.attention_config import read_heads, read_rope
from cobia.models.io.config import MAX_LAYERS, Config

# Settings that would change the results, each with the one value that is honoured.
_FIXED = {
    "use_causal_conv": True,
    "trim_right_ratio": 1,
    "use_conv_shortcut": False,
    "attention_bias": False,
    "hidden_act": "gelu",
    "quantization_config": None,
}

# A weight's shape vouches for most sizes. These cost memory that the size of the file does not show.
_MAX_WIDTH = 8192
_MAX_REACH = 1 << 16  # Of attention's window, and of a dilation.
_MAX_FRAME = 1 << 20
_MAX_PROJECTED = 1 << 28  # Elements of all codebooks, at the model's width.


@dataclass(frozen=True)
class Architecture:
    sampling_rate: int
    channels: int
    width: int
    # The convolutions.
    filters: int
    ratios: tuple[int, ...]  # The decoder's strides. The encoder has them in reverse.
    kernel: int
    last_kernel: int
    residual_kernel: int
    dilations: tuple[int, ...]  # Of the residual blocks beside each stride.
    compress: int
    replicate: bool  # Whether they pad with the first sample, or with zeros.
    steps: int  # Of a transformer, in one frame.
    upsample_groups: int
    # The transformers.
    layers: int
    mlp_width: int
    heads: int
    key_heads: int
    head_size: int
    window: int
    epsilon: float
    frequencies: tuple[float, ...]
    scale: float  # Of attention's scores.
    # The quantiser.
    codebooks: int
    semantic_codebooks: int
    codebook_size: int
    codebook_width: int

    @property
    def frame_size(self) -> int:
        return math.prod(self.ratios) * self.steps


def read_architecture(config: Config) -> Architecture:
    for key, value in _FIXED.items():
        config.fixed(key, value)
    rate, ratios = config.count("sampling_rate", 24000), config.counts("upsampling_ratios", [8, 6, 5, 4])
    width, groups = config.count("hidden_size", 512, _MAX_WIDTH), config.count("upsample_groups", 512)
    if width % groups:
        raise FileFormatError(f"{config.path}: upsample_groups {groups} must divide hidden_size {width}")
    heads = config.count("num_attention_heads", 8)
    key_heads, head_size = read_heads(config, width // heads, heads, default_key_heads=8)
    rope = read_rope(config, head_size, config.count("max_position_embeddings", 8000))
    codebooks, semantic = (
        config.count("num_quantizers", 32, MAX_LAYERS),
        config.count("num_semantic_quantizers", 1),
    )
    if semantic >= codebooks:
        raise FileFormatError(
            f"{config.path}: num_semantic_quantizers {semantic} must be below num_quantizers {codebooks}"
        )
    growth = config.count("dilation_growth_rate", 2)
    blocks = config.get(
        "num_residual_layers", 1, lambda value: type(value) is int and 0 <= value <= 16, "from 0 to 16"
    )
    config.limit("the dilation that dilation_growth_rate leads to", growth ** max(blocks - 1, 0), _MAX_REACH)
    codebook_size = config.count("codebook_size", 2048)
    projected = codebooks * codebook_size * width
    config.limit("num_quantizers * codebook_size * hidden_size", projected, _MAX_PROJECTED)
    return Architecture(
        sampling_rate=rate,
        channels=config.count("audio_channels", 1),
        width=width,
        filters=config.count("num_filters", 64),
        ratios=tuple(ratios),
        kernel=config.count("kernel_size", 7),
        last_kernel=config.count("last_kernel_size", 3),
        residual_kernel=config.count("residual_kernel_size", 3),
        dilations=tuple(growth**index for index in range(blocks)),
        compress=config.count("compress", 2),
        replicate=config.choice("pad_mode", ("constant", "replicate"), "constant") == "replicate",
        steps=_steps(config, rate, math.prod(ratios)),
        upsample_groups=groups,
        layers=config.count("num_hidden_layers", 8, MAX_LAYERS),
        mlp_width=config.count("intermediate_size", 2048),
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        window=config.count("sliding_window", 250, _MAX_REACH),
        epsilon=config.positive("norm_eps", 1e-5),
        frequencies=rope.frequencies,
        scale=rope.scale,
        codebooks=codebooks,
        semantic_codebooks=semantic,
        codebook_size=codebook_size,
        codebook_width=config.count("vector_quantization_hidden_dimension", 256),
    )


def _steps(config: Config, sampling_rate: int, hop: int) -> int:
    """transformers rounds the rate of the steps up, and their number in a frame down."""
    config.limit("the product of upsampling_ratios", hop, _MAX_FRAME)
    key = "frame_rate" if "frame_rate" in config else "_frame_rate"
    step_rate = math.ceil(sampling_rate / hop)
    frame_rate = config.positive(key, sampling_rate / (2 * hop))
    if frame_rate > step_rate / 2:
        raise FileFormatError(f"{config.path}: {key} must be at most {step_rate / 2}, but is {frame_rate}")
    config.limit(f"the number of samples in a frame at this {key}", step_rate / frame_rate * hop, _MAX_FRAME)
    return int(step_rate / frame_rate)
