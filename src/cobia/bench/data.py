"""Random inputs and samples of results, with little work on the host and little traffic to the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
NDArray = np.ndarray[Any, Any]
Upload = Callable[[NDArray], Any]  # To a side's device. Floats take the dtype of the case.

_PERIOD = 262_147  # A prime, so that the repeats line up with no row, image or channel.
_ROWS = 257  # Likewise.
_SAMPLE_SIZE = 1 << 16


class Input(NamedTuple):
    shape: Shape
    channels_last: bool = False
    scale: float = 1.0  # The standard deviation.
    integers: tuple[int, ...] = ()  # Its values, if they are not to be random.
    pattern: Callable[[Shape, int], NDArray] | None = (
        None  # From a seed, what to repeat if not normal values.
    )
    has_gradient: bool = True


def normal_values(count: int, seed: int) -> NDArray:
    """Values to repeat until there are `count`."""
    return np.random.default_rng(seed).standard_normal(min(count, _PERIOD), np.float32)


def log_probabilities(shape: Shape, seed: int) -> NDArray:
    logits = np.random.default_rng(seed).standard_normal((_ROWS, shape[-1]))
    return np.asarray(logits - np.log(np.exp(logits).sum(-1, keepdims=True)), np.float32)


def variances(shape: Shape, seed: int) -> NDArray:
    """They serve as probabilities too."""
    return np.random.default_rng(seed).uniform(0.25, 1, min(math.prod(shape), _PERIOD)).astype(np.float32)


def padding_masks(shape: Shape, seed: int) -> NDArray:
    """Each sequence of the batch fills from a half to all of the length."""
    lengths = np.random.default_rng(seed).integers(shape[-1] // 2, shape[-1], (shape[0], 1, 1, 1)) + 1
    return np.broadcast_to(np.arange(shape[-1]) < lengths, shape)


def indices(shape: Shape, bound: int) -> Input:
    def pattern(shape: Shape, seed: int) -> NDArray:
        return np.random.default_rng(seed).integers(0, bound, min(math.prod(shape), _PERIOD))

    return Input(shape, pattern=pattern, has_gradient=False)


def warps(shape: Shape, seed: int) -> NDArray:
    """Grids as augmentation makes them: each rotated by up to 15 degrees, zoomed, shifted and rippled."""
    batch, height, width, _ = shape
    angle, zoom, right, down = np.random.default_rng(seed).uniform(-1, 1, (4, batch, 1, 1))
    y, x = np.linspace(-1, 1, height)[:, None], np.linspace(-1, 1, width)
    plane = x + 0.03 * np.sin(6 * y) + 1j * (y + 0.03 * np.sin(6 * x))
    moved = plane * (1 + 0.1 * zoom) * np.exp(1j * np.radians(15 * angle)) + 0.05 * (right + 1j * down)
    return np.stack([moved.real, moved.imag], -1, dtype=np.float32)


def make(spec: Input, seed: int, upload: Upload) -> Any:
    """A random tensor of cobia's or PyTorch's. The same seed gives both the same values."""
    if spec.integers:
        return upload(np.array(spec.integers, np.int64).reshape(spec.shape))
    count, ndim = math.prod(spec.shape), len(spec.shape)
    pattern = spec.pattern(spec.shape, seed) if spec.pattern else normal_values(count, seed) * spec.scale
    values = upload(pattern.flatten())
    flat = values.expand(-(-count // len(values)), len(values)).contiguous().reshape(-1)[:count]
    if not spec.channels_last:
        return flat.reshape(spec.shape)
    batch, channels, *spatial = spec.shape
    return flat.reshape(batch, *spatial, channels).permute(0, ndim - 1, *range(1, ndim - 1))


def strided_sample(shape: Shape) -> tuple[slice, ...]:
    """An index that picks points spread over all of a tensor, its last element among them."""
    points = _SAMPLE_SIZE ** (1 / max(len(shape), 1))
    steps = [int(size / points) | 1 for size in shape]  # Odd, to meet every lane of a vector.
    return tuple(slice((size - 1) % step, None, step) for size, step in zip(shape, steps, strict=True))
