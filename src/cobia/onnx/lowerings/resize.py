"""`Resize`. Where it agrees with `interpolate` it runs as that, and elsewhere as a gather along each axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import cobia as cb
from cobia.core.arguments import as_dim
from cobia.core.errors import ArgumentError, UnsupportedError
from cobia.core.host import NDArray
from cobia.core.tensor import Tensor
from cobia.onnx.lowerings.movement import along
from cobia.onnx.lowerings.quantization import saturated
from cobia.onnx.lowerings.table import Floats, Ints, choose, rule
from cobia.onnx.values import constant

MOST_POSITIONS = 1 << 24  # Along one axis, whose tables the host works out.


class _Axis(NamedTuple):
    old: int
    new: int
    scale: float
    start: float = 0.0  # The region of interest, as fractions.
    end: float = 1.0

    def sources(self, mode: str, dtype: type = np.float64) -> NDArray:
        """The coordinate in the input of each output."""
        old, new, scale, start, end = self
        at: NDArray = np.arange(new, dtype=dtype)
        centred = (at + 0.5) / scale - 0.5
        choices: dict[str, Callable[[], NDArray]] = {
            "half_pixel": lambda: centred,
            "half_pixel_symmetric": lambda: centred + (old - new / scale) / 2,
            "pytorch_half_pixel": lambda: centred if new > 1 else at,
            "align_corners": lambda: at * (old - 1) / max(new - 1, 1),
            "asymmetric": lambda: at / scale,
            "tf_half_pixel_for_nn": lambda: (at + 0.5) / scale,
            "tf_crop_and_resize": lambda: (
                start * (old - 1)
                + (
                    at * (end - start) * (old - 1) / (new - 1)
                    if new > 1
                    else at + (end - start) * (old - 1) / 2
                )
            ),
        }
        return choose("coordinate_transformation_mode", mode, choices)()


_ROUNDINGS: dict[str, Callable[[NDArray], NDArray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _axes(
    x: Tensor, roi: Floats | None, scales: Floats | None, sizes: Ints | None, axes: Ints | None, policy: str
) -> list[_Axis]:
    dims = [as_dim(axis, x.ndim) for axis in axes or range(x.ndim)]
    olds = [x.shape[dim] for dim in dims]
    if sizes:
        scales = [new / old if old else 1 for new, old in zip(sizes, olds, strict=True)]
        if pick := choose(
            "keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max}
        ):
            scales = [pick(scales)] * len(dims)
            sizes = [int(old * scales[0] + 0.5) for old in olds]
    elif scales:  # The product is rounded to float32, so that a scale of 1 / 3 gives a third.
        sizes = [int(np.float32(old * scale)) for old, scale in zip(olds, scales, strict=True)]
    else:
        raise ArgumentError("it needs scales or sizes")
    if not 0 <= min(sizes) <= max(sizes) <= MOST_POSITIONS:
        raise UnsupportedError(f"it resizes to {sizes}, and sizes must be from 0 to {MOST_POSITIONS:,}")
    found = [_Axis(size, size, 1) for size in x.shape]
    for at, dim in enumerate(dims):
        found[dim] = _Axis(olds[at], sizes[at], scales[at], *(roi[at :: len(dims)] if roi else ()))
    return found


@rule("Resize")
def resize(
    x: Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    geometry = _axes(x, roi if crops else None, scales, sizes, axes, keep_aspect_ratio_policy)
    shape = [axis.new for axis in geometry]
    if not math.prod(shape):
        return cb.empty(shape, dtype=x.dtype, device=x.device)
    moved = {dim: axis for dim, axis in enumerate(geometry) if axis != _Axis(axis.old, axis.old, 1)}
    precision = np.float32 if mode == "nearest" else np.float64  # Ties must fall as in onnxruntime.
    sources = {dim: axis.sources(coordinate_transformation_mode, precision) for dim, axis in moved.items()}
    is_image = 3 <= x.ndim <= 5 and min(moved, default=0) >= 2 and not crops
    if not choose("mode", mode, {"nearest": False, "linear": True, "cubic": True}):
        rounding = choose("nearest_mode", nearest_mode, _ROUNDINGS)
        indices = {
            dim: rounding(sources[dim]).clip(0, axis.old - 1).astype(np.int64) for dim, axis in moved.items()
        }
        if is_image and all(np.array_equal(indices[dim], _as_nearest(axis)) for dim, axis in moved.items()):
            return cb.interpolate(x, shape[2:])
        for dim, index in indices.items():
            x = along(x, dim, constant(index, x))
    else:
        name = {
            ("linear", 3): "linear",
            ("linear", 4): "bilinear",
            ("linear", 5): "trilinear",
            ("cubic", 4): "bicubic",
        }.get((mode, x.ndim))
        is_usual = not antialias and (mode == "linear" or (cubic_coeff_a == -0.75 and not exclude_outside))
        for corners in (False, True) if name and is_image and is_usual and x.dtype.is_floating_point else ():
            if all(
                np.allclose(sources[dim], _as_filtered(axis, corners), 2**-23, 1e-6)
                for dim, axis in moved.items()
            ):
                return cb.interpolate(x, shape[2:], mode=name or "", align_corners=corners)
        y = x.to(x.dtype.accumulator if x.dtype.is_floating_point else cb.float64)
        for dim, axis in moved.items():
            stretch = 1 / min(axis.scale, 1) if antialias else 1
            taps, weights = _filter(sources[dim], cubic_coeff_a if mode == "cubic" else None, stretch)
            weights = weights * ((taps >= 0) & (taps < axis.old)) if exclude_outside else weights
            weights = (weights / weights.sum(1, keepdims=True)).reshape(
                *taps.shape, *[1] * (x.ndim - dim - 1)
            )
            y = cb.sum(
                along(y, dim, constant(taps.clip(0, axis.old - 1), y)) * constant(weights, y, y.dtype),
                dim + 1,
            )
        x = y.to(x.dtype) if x.dtype.is_floating_point else saturated(y, 0, x.dtype)
    for dim, axis in moved.items() if crops else ():
        is_outside = (sources[dim] < 0) | (sources[dim] > axis.old - 1)
        x = cb.masked_fill(
            x, constant(is_outside.reshape(-1, *[1] * (x.ndim - dim - 1)), x), extrapolation_value
        )
    return x


def _as_nearest(axis: _Axis) -> NDArray:
    """The pixels that `interpolate` takes."""
    sources = np.arange(axis.new, dtype=np.float32) * np.float32(axis.old / axis.new)
    return sources.astype(np.int64).clip(0, axis.old - 1)


def _as_filtered(axis: _Axis, corners: bool) -> NDArray:
    """The coordinates at which `interpolate` filters."""
    return axis._replace(scale=axis.new / axis.old).sources("align_corners" if corners else "half_pixel")


def _filter(sources: NDArray, a: float | None, stretch: float) -> tuple[NDArray, NDArray]:
    """Each output's taps and their weights: of a triangle, or of Keys's cubic with the parameter `a`."""
    reach = math.ceil((1 if a is None else 2) * stretch)
    taps = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(taps - sources[:, None]) / stretch
    if a is None:
        return taps, np.maximum(1 - d, 0)
    return taps, np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2 * (d < 2))
