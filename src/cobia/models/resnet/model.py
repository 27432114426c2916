"""ResNet for image classification, with the config and the weight names that transformers uses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

import cobia as cb
from cobia.core.errors import ArgumentError, ArgumentTypeError, FileFormatError
from cobia.models.checks import as_integer
from cobia.models.io.checkpoint import Checkpoint
from cobia.models.io.config import MAX_LAYERS, Config
from cobia.models.io.preprocessor import Preprocessor
from cobia.models.io.weights import Weights, widened

Activation = Callable[[cb.Tensor], cb.Tensor]

_ACTIVATIONS: dict[str, Activation] = {
    "relu": cb.relu,
    "gelu": cb.gelu,
    "gelu_new": partial(cb.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(cb.gelu, approximate="tanh"),
    "silu": cb.silu,
    "swish": cb.silu,
    "sigmoid": cb.sigmoid,
    "tanh": cb.tanh,
}
_STEM = "resnet.embedder.embedder"
_HEAD = "classifier.1"
_USUAL_SIZE = 224


@dataclass(frozen=True)
class ConvNorm:
    """A convolution and its batch norm."""

    weight: cb.Tensor
    mean: cb.Tensor
    variance: cb.Tensor
    scale: cb.Tensor
    shift: cb.Tensor
    stride: int
    padding: int

    def __call__(self, x: cb.Tensor) -> cb.Tensor:
        x = cb.conv2d(x, self.weight, None, self.stride, self.padding)
        return cb.batch_norm(x, self.mean, self.variance, self.scale, self.shift)


@dataclass(frozen=True)
class Block:
    """A few convolutions, added to their input."""

    convs: list[ConvNorm]
    shortcut: ConvNorm | None
    activation: Activation

    def __call__(self, x: cb.Tensor) -> cb.Tensor:
        residual = self.shortcut(x) if self.shortcut else x
        for conv in self.convs[:-1]:
            x = cb.relu(conv(x))  # In a block, transformers applies `hidden_act` only after the sum.
        return self.activation(cb.add(self.convs[-1](x), residual))


class ResNet:
    """Maps normalised pixels `(N, C, H, W)` to logits `(N, len(labels))`."""

    def __init__(self, checkpoint: Checkpoint, config: Config, device: str, dtype: Any) -> None:
        self._checkpoint = checkpoint
        self._channels = config.count("num_channels", 3)
        self._activation = _ACTIVATIONS[config.choice("hidden_act", _ACTIVATIONS, "relu")]
        weights = Weights(checkpoint, device, config)
        self.device = device
        self.dtype = dtype or weights.dtype(f"{_STEM}.convolution.weight")

        conv = partial(_load_conv, weights, self.dtype)
        width = config.count("embedding_size", 64)
        self._stem = conv(_STEM, self._channels, width, kernel=7, stride=2)
        self._blocks = _load_blocks(config, conv, width, self._activation)
        weights.refuse_unused(".convolution.weight")

        # A config that keeps transformers' default of two classes does not list them.
        names = config.strings("id2label") if "id2label" in config else {}
        classes = len(names) or config.count("num_labels", 2)
        features = self._blocks[-1].convs[-1].weight.shape[0]
        self._head = (
            weights.parameter(f"{_HEAD}.weight", (classes, features), self.dtype),
            weights.parameter(f"{_HEAD}.bias", (classes,), self.dtype),
        )
        self.labels = [names.get(str(index), f"LABEL_{index}") for index in range(classes)]

    def __call__(self, pixels: Any) -> Any:
        """A NumPy array is moved to the model's device, and gives NumPy logits. A tensor must be there."""
        if isinstance(pixels, np.ndarray):
            return self._forward(cb.asarray(pixels, device=self.device)).to(widened(self.dtype)).numpy()
        if not isinstance(pixels, cb.Tensor):
            raise ArgumentTypeError(
                f"the pixels must be a NumPy array or a Tensor, got {type(pixels).__name__}"
            )
        return self._forward(pixels)

    def preprocess(self, photo: Any) -> np.ndarray[Any, Any]:
        """A photo, given as a path or a Pillow image, as the pixels `(1, C, H, W)` that the model expects."""
        return self._preprocessor(photo)

    def export(self, path: Any, *, batch: int = 1, libraries: bool = True) -> None:
        """Write a program from float32 `pixels` to `logits`. Its metadata has the labels, a line each."""
        metadata, size = {"labels": "\n".join(" ".join(label.split()) for label in self.labels)}, _USUAL_SIZE
        if self._checkpoint.optional("preprocessor_config.json"):
            metadata, size = metadata | self._preprocessor.as_metadata(), self._preprocessor.size or size
        pixels = cb.zeros(
            (as_integer(batch, "batch", least=1), self._channels, size, size), device=self.device
        )

        def classify(pixels: cb.Tensor) -> dict[str, cb.Tensor]:
            return {"logits": self._forward(pixels).to(cb.float32)}

        cb.export(classify, pixels, path, libraries=libraries, metadata=metadata)

    @cached_property
    def _preprocessor(self) -> Preprocessor:
        return Preprocessor(self._checkpoint.config("preprocessor_config.json"), self._channels)

    def _forward(self, x: cb.Tensor) -> cb.Tensor:
        self._check(x)
        x = self._activation(self._stem(_channels_last(x.to(self.dtype))))
        x = cb.max_pool2d(x, kernel_size=3, stride=2, padding=1)
        for block in self._blocks:
            x = block(x)
        x = cb.adaptive_avg_pool2d(x, 1)
        return cb.linear(x.squeeze((2, 3)), *self._head)

    def _check(self, x: cb.Tensor) -> None:
        if x.ndim != 4 or x.shape[1] != self._channels:
            raise ArgumentError(f"the pixels must have shape (N, {self._channels}, H, W), got {x.shape}")
        if not x.dtype.is_floating_point:
            raise ArgumentTypeError(f"the pixels must be normalised floats, got {x.dtype}; see `preprocess`")
        if x.device != self.device:
            raise ArgumentError(f"the model is on {self.device}, but the pixels are on {x.device}; use .to()")


def _load_blocks(
    config: Config, conv: Callable[..., ConvNorm], width: int, activation: Activation
) -> list[Block]:
    depths = config.counts("depths", [3, 4, 6, 3])
    widths = config.counts("hidden_sizes", [256, 512, 1024, 2048])
    config.limit("the sum of depths", sum(depths), MAX_LAYERS)
    if len(depths) != len(widths):
        raise FileFormatError(f"{config.path} has {len(depths)} depths, but {len(widths)} hidden_sizes")
    basic = config.choice("layer_type", ("basic", "bottleneck"), "bottleneck") == "basic"
    first_stage_stride = 2 if config.flag("downsample_in_first_stage", False) else 1
    stride_early = config.flag("downsample_in_bottleneck", False)

    def block(name: str, inputs: int, outputs: int, stride: int) -> Block:
        inner = outputs // 4
        first, second = (stride, 1) if stride_early else (1, stride)
        # Channels in and out, kernel and stride.
        layers = (
            [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
            if basic
            else [(inputs, inner, 1, first), (inner, inner, 3, second), (inner, outputs, 1, 1)]
        )
        convs = [conv(f"{name}.layer.{index}", *layer) for index, layer in enumerate(layers)]
        projects = inputs != outputs or stride != 1
        shortcut = conv(f"{name}.shortcut", inputs, outputs, 1, stride) if projects else None
        return Block(convs, shortcut, activation)

    blocks = []
    for stage, (depth, outputs) in enumerate(zip(depths, widths, strict=True)):
        stride = 2 if stage else first_stage_stride
        for index in range(depth):
            blocks.append(block(f"resnet.encoder.stages.{stage}.layers.{index}", width, outputs, stride))
            width, stride = outputs, 1
    return blocks


def _load_conv(
    weights: Weights, dtype: Any, name: str, inputs: int, outputs: int, kernel: int, stride: int
) -> ConvNorm:
    weight = weights.parameter(f"{name}.convolution.weight", (outputs, inputs, kernel, kernel), dtype)
    mean, variance, scale, shift = (
        weights.parameter(f"{name}.normalization.{part}", (outputs,), widened(dtype))
        for part in ("running_mean", "running_var", "weight", "bias")
    )
    return ConvNorm(_channels_last(weight), mean, variance, scale, shift, stride, padding=kernel // 2)


def _channels_last(x: cb.Tensor) -> cb.Tensor:
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
