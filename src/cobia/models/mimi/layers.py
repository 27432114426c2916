"""The layers of Mimi. Signals are `(B, C, T)` and channels-last, so a transformer reads them as they lie."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import cobia as cb
from cobia.models.io.weights import Parameter, widened
from cobia.models.mimi.config import Architecture

Layer = Callable[[cb.Tensor], cb.Tensor]
Norm = tuple[cb.Tensor, cb.Tensor]  # Its weight and its bias.


@dataclass(frozen=True)
class Conv:
    """A causal convolution of whole signals."""

    weight: cb.Tensor
    bias: cb.Tensor | None
    stride: int
    dilation: int
    groups: int
    replicate: bool
    transposed: bool

    def __call__(self, x: cb.Tensor) -> cb.Tensor:
        length = x.shape[2]
        if self.transposed:
            y = cb.conv_transpose1d(x, self.weight, self.bias, self.stride, groups=self.groups)
            return y[..., : length * self.stride]
        widths = self.dilation * (self.weight.shape[2] - 1) + 1 - self.stride, -length % self.stride
        if any(widths):
            mode = "replicate" if self.replicate else "constant"
            x = cb.pad(x.transpose(1, 2), (0, 0, *widths), mode).transpose(1, 2)  # So it is channels-last.
        return cb.conv1d(x, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)

    def streamed(self, batch: int, chunk: int) -> cb.streaming.Conv1d | cb.streaming.ConvTranspose1d:
        return (cb.streaming.ConvTranspose1d if self.transposed else cb.streaming.Conv1d)(
            self.weight,
            self.bias,
            stride=self.stride,
            dilation=self.dilation,
            groups=self.groups,
            padding_mode="replicate" if self.replicate else "zeros",
            batch=batch,
            chunk=chunk,
        )


@dataclass(frozen=True)
class Residual:
    first: Layer
    second: Layer

    def __call__(self, x: cb.Tensor) -> cb.Tensor:
        return x + self.second(cb.elu(self.first(cb.elu(x))))


class Block(NamedTuple):
    attention_norm: Norm
    qkv: cb.Tensor
    output: cb.Tensor
    attention_scale: cb.Tensor
    mlp_norm: Norm
    up: cb.Tensor
    down: cb.Tensor
    mlp_scale: cb.Tensor


@dataclass(frozen=True)
class Transformer:
    architecture: Architecture
    blocks: list[Block]
    frequencies: cb.Tensor  # Of each head. Those of the values are 0, so one kernel rotates them all.
    cache: cb.streaming.RingCache | None = None

    def __call__(self, x: cb.Tensor) -> cb.Tensor:
        a, x = self.architecture, x.transpose(1, 2)
        batch, length, _ = x.shape
        tables = self._tables(length, widened(x.dtype))
        for index, block in enumerate(self.blocks):
            qkv = cb.linear(self._norm(x, block.attention_norm), block.qkv)
            qkv = cb.rope(qkv.reshape(batch, -1, a.head_size), *tables)
            qkv = qkv.reshape(batch, length, -1, a.head_size).transpose(1, 2)
            y = self._attend(index, qkv[:, : a.heads], qkv[:, a.heads :])
            y = y.transpose(1, 2).reshape(batch, length, -1)
            x = x + block.attention_scale * cb.linear(y, block.output)
            y = cb.gelu(cb.linear(self._norm(x, block.mlp_norm), block.up))
            x = x + block.mlp_scale * cb.linear(y, block.down)
        return x.transpose(1, 2)

    def new_cache(self, batch: int, chunk: int) -> cb.streaming.RingCache:
        a, like = self.architecture, self.blocks[0].qkv
        sizes = a.window, a.key_heads, a.head_size
        return cb.streaming.RingCache(
            *sizes, layers=a.layers, batch=batch, chunk=chunk, dtype=like.dtype, device=like.device
        )

    def _tables(self, length: int, dtype: Any) -> list[cb.Tensor]:
        """The rotation of each position and head. No table could hold all the positions of a stream."""
        positions = cb.arange(length, device=self.frequencies.device)[None]
        if self.cache is not None:
            positions = self.cache.position[:, None] + positions
        angles = positions[..., None, None] * self.frequencies  # float32 would be off within minutes.
        shape = len(angles), -1, angles.shape[-1]
        return [table.to(dtype).reshape(shape) for table in (cb.cos(angles), cb.sin(angles))]

    def _attend(self, layer: int, q: cb.Tensor, kv: cb.Tensor) -> cb.Tensor:
        scale, window = self.architecture.scale, self.architecture.window
        if self.cache is not None:
            return self.cache.attend(q, kv, layer=layer, scale=scale)
        k, v = cb.chunk(kv, 2, 1)
        return cb.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale, enable_gqa=True, window=window
        )

    def _norm(self, x: cb.Tensor, norm: Norm) -> cb.Tensor:
        return cb.layer_norm(x, x.shape[-1:], *norm, self.architecture.epsilon)


def load_encoder(a: Architecture, parameter: Parameter) -> list[Layer]:
    """From audio to one vector a frame."""
    conv, width = partial(_load_conv, a, parameter), a.filters
    layers: list[Layer] = [conv("encoder.layers.0", a.channels, width, a.kernel)]
    for ratio in reversed(a.ratios):
        for dilation in a.dilations:
            layers.append(_load_residual(a, conv, f"encoder.layers.{len(layers)}", width, dilation))
        layers += [cb.elu, conv(f"encoder.layers.{len(layers) + 1}", width, 2 * width, 2 * ratio, ratio)]
        width *= 2
    layers += [cb.elu, conv(f"encoder.layers.{len(layers) + 1}", width, a.width, a.last_kernel)]
    downsample = conv("downsample", a.width, a.width, 2 * a.steps, a.steps, biased=False, replicate=True)
    return [*layers, _load_transformer(a, parameter, "encoder_transformer"), downsample]


def load_decoder(a: Architecture, parameter: Parameter) -> list[Layer]:
    """From one vector a frame to audio."""
    conv, width = partial(_load_conv, a, parameter), a.filters << len(a.ratios)
    transposed = partial(conv, transposed=True)
    upsample = transposed(
        "upsample", a.width, a.width, 2 * a.steps, a.steps, groups=a.upsample_groups, biased=False
    )
    layers: list[Layer] = [conv("decoder.layers.0", a.width, width, a.kernel)]
    for ratio in a.ratios:
        width //= 2
        layers += [
            cb.elu,
            transposed(f"decoder.layers.{len(layers) + 1}", 2 * width, width, 2 * ratio, ratio),
        ]
        for dilation in a.dilations:
            layers.append(_load_residual(a, conv, f"decoder.layers.{len(layers)}", width, dilation))
    layers += [cb.elu, conv(f"decoder.layers.{len(layers) + 1}", width, a.channels, a.last_kernel)]
    return [upsample, _load_transformer(a, parameter, "decoder_transformer"), *layers]


def _load_conv(
    a: Architecture,
    parameter: Parameter,
    name: str,
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int = 1,
    *,
    dilation: int = 1,
    groups: int = 1,
    biased: bool = True,
    replicate: bool = False,
    transposed: bool = False,
) -> Conv:
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    weight = parameter(f"{name}.conv.weight", (*channels, kernel))
    weight = weight.transpose(1, 2).contiguous().transpose(1, 2)
    bias = parameter(f"{name}.conv.bias", (outputs,)) if biased else None
    replicate = (replicate or a.replicate) and not transposed
    return Conv(weight, bias, stride, dilation, groups, replicate, transposed)


def _load_residual(
    a: Architecture, conv: Callable[..., Conv], name: str, width: int, dilation: int
) -> Residual:
    inner = width // a.compress
    first = conv(f"{name}.block.1", width, inner, a.residual_kernel, dilation=dilation)
    return Residual(first, conv(f"{name}.block.3", inner, width, 1))


def _load_transformer(a: Architecture, parameter: Parameter, prefix: str) -> Transformer:
    blocks = [_load_block(a, parameter, f"{prefix}.layers.{index}") for index in range(a.layers)]
    frequencies = np.outer([1] * (a.heads + a.key_heads) + [0] * a.key_heads, a.frequencies)
    return Transformer(a, blocks, cb.asarray(frequencies, device=blocks[0].qkv.device))


def _load_block(a: Architecture, parameter: Parameter, prefix: str) -> Block:
    def vector(name: str) -> cb.Tensor:
        return parameter(f"{prefix}.{name}", (a.width,))

    def matrix(name: str, outputs: int, inputs: int = a.width) -> cb.Tensor:
        return parameter(f"{prefix}.{name}.weight", (outputs, inputs))

    heads = {"q": a.heads, "k": a.key_heads, "v": a.key_heads}
    return Block(
        attention_norm=(vector("input_layernorm.weight"), vector("input_layernorm.bias")),
        qkv=cb.cat([matrix(f"self_attn.{name}_proj", count * a.head_size) for name, count in heads.items()]),
        output=matrix("self_attn.o_proj", a.width, a.heads * a.head_size),
        attention_scale=vector("self_attn_layer_scale.scale"),
        mlp_norm=(vector("post_attention_layernorm.weight"), vector("post_attention_layernorm.bias")),
        up=matrix("mlp.fc1", a.mlp_width),
        down=matrix("mlp.fc2", a.width, a.mlp_width),
        mlp_scale=vector("mlp_layer_scale.scale"),
    )
