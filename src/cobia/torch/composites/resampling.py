"""`interpolate`, which PyTorch would turn into indexing."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import cobia as cb
from cobia.core.tensor import Tensor
from cobia.ops.creation import uninitialized
from cobia.ops.strides import memory_format
from cobia.torch.overrides import original, override
from cobia.torch.residuals import gradients
from cobia.torch.whole_ops import LinearMap, define

_RESAMPLING = {
    "upsample_nearest1d": "nearest", "upsample_nearest2d": "nearest", "upsample_nearest3d": "nearest",
    "_upsample_nearest_exact1d": "nearest-exact", "_upsample_nearest_exact2d": "nearest-exact",
    "_upsample_nearest_exact3d": "nearest-exact", "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear", "upsample_bicubic2d": "bicubic", "upsample_trilinear3d": "trilinear",
    "_upsample_bilinear2d_aa": "bilinear", "_upsample_bicubic2d_aa": "bicubic",
}  # fmt: skip
_SAMPLING = "str op, SymInt[]? size, bool? align_corners, float[]? factors"


def _interpolate(x: Tensor, op: str, size: Any, corners: bool | None, factors: Any) -> Tensor:
    return cb.interpolate(x, size, factors, _RESAMPLING[op], corners, antialias=op.endswith("_aa"))


def _fake_interpolate(x: Any, op: str, size: Any, corners: bool | None, factors: Any) -> Any:
    resample = original(f"{op}.vec")
    return torch.empty_like(resample(x, size, *([] if corners is None else [corners]), factors))


def _interpolate_backward(grad: Tensor, shape: Sequence[int], *sampling: Any) -> Any:
    x = uninitialized(grad.spec.fresh(shape, order=memory_format(grad.spec)))
    return gradients(_interpolate, [x, *sampling], grad)[0]


_INTERPOLATE = define(f"interpolate(Tensor input, {_SAMPLING}) -> Tensor", _interpolate, _fake_interpolate)
_INTERPOLATE_BACKWARD = define(
    f"interpolate_backward(Tensor cotangent, SymInt[] shape, {_SAMPLING}) -> Tensor",
    _interpolate_backward,
    lambda grad, shape, *_: grad.new_empty(shape),
)


def _upsample(op: str, x: Any, size: Any, *rest: Any) -> Any:
    sampling = op, size, rest[0] if len(rest) > 1 else None, rest[-1]
    shape = x.shape
    return LinearMap.apply(
        x, lambda x: _INTERPOLATE(x, *sampling), lambda grad: _INTERPOLATE_BACKWARD(grad, shape, *sampling)
    )


for _op in _RESAMPLING:
    override(f"{_op}.vec")(partial(_upsample, _op))
