"""Layer, group and batch norm. ATen's forward ops return the mean and `rstd`, for the backward ones."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import cobia as cb
from cobia.core.device import CPU
from cobia.core.tensor import Tensor
from cobia.ops.channel_norm import WholeNorm
from cobia.ops.layer_norm import RowNorm
from cobia.ops.norm import moving_averages
from cobia.torch.lowerings.table import Context, lower
from cobia.torch.residuals import gradients, with_residuals

Optional = Tensor | None
Wanted = Sequence[bool]

_STATISTICS = (WholeNorm,)


@lower("native_layer_norm")
def _layer_norm(*arguments: Any, context: Context) -> Any:
    if context.used <= {0}:
        return cb.layer_norm(*arguments), None, None
    return cb.layer_norm(*arguments, return_stats=True)


@lower("native_layer_norm_backward")
def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Any,
    mean: Tensor,
    rstd: Tensor,
    weight: Optional,
    bias: Optional,
    wanted: Wanted,
) -> Any:
    def norm(x: Tensor, weight: Optional, bias: Optional) -> Tensor:
        return cb.layer_norm(x, shape, weight, bias)

    return gradients(norm, [x, weight, bias], grad, wanted, (RowNorm,), (None, mean, rstd))


@lower("native_group_norm")
def _group_norm(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Any:
    y, (mean, _, rstd, _) = with_residuals(_STATISTICS, partial(cb.group_norm, x, groups, weight, bias, eps))
    # cobia's tables have an entry for each channel, and ATen's one for each group.
    return y, *(
        table.reshape(batch, groups, channels // groups)[..., 0]
        for table in (mean, rstd)
        if table is not None
    )


@lower("native_group_norm_backward")
def _group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Optional, *rest: Any
) -> Any:
    batch, channels, _, groups, wanted = rest
    mean, rstd = (table[..., None].expand(batch, groups, channels // groups) for table in (mean, rstd))
    operands = [x, *_affine(x, weight)]
    return gradients(
        lambda x, *affine: cb.group_norm(x, groups, *affine),
        operands,
        grad,
        wanted,
        _STATISTICS,
        (mean, None, rstd),
    )


def _affine(x: Tensor, weight: Optional) -> tuple[Optional, Tensor]:
    """With a stand-in for the bias, whose values no gradient needs."""
    return weight, cb.empty(x.shape[1], dtype=(x if weight is None else weight).dtype, device=x.device)


@lower("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """The last two results are the new running statistics."""
    if not training:
        return *_batch_norm_inference(x, weight, bias, mean, variance, momentum, eps), mean, variance
    norm = partial(cb.batch_norm, x, None, None, weight, bias, True, eps=eps)
    y, tables = with_residuals(_STATISTICS, norm)
    batch_mean, batch_variance, rstd = (table.reshape(x.shape[1]) for table in tables if table is not None)
    if mean is not None and x.numel():
        count = x.numel() // x.shape[1]
        mean, variance = moving_averages((mean, variance), (batch_mean, batch_variance), momentum, count)
    return y, batch_mean, rstd, mean, variance


lower("_native_batch_norm_legit.no_stats")(
    lambda x, weight, bias, *settings: _batch_norm(x, weight, bias, None, None, *settings)[:3]
)


@lower("_native_batch_norm_legit_no_training")
def _batch_norm_without_training(
    x: Tensor, weight: Optional, bias: Optional, *rest: Any, context: Context
) -> Any:
    if context.used <= {0}:
        mean, variance, _, eps = rest
        return cb.batch_norm(x, mean, variance, weight, bias, eps=eps), None, None
    return _batch_norm_inference(x, weight, bias, *rest)


def _batch_norm_inference(
    x: Tensor, weight: Optional, bias: Optional, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> Any:
    """Its backward op reads the running statistics, and not the last two results. The CPU's are empty."""
    count = 0 if x.device is CPU else len(mean)
    y = cb.batch_norm(x, mean, variance, weight, bias, eps=eps)
    return y, mean[:count], cb.rsqrt(variance[:count] + eps)


@lower("native_batch_norm_backward")
def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Optional, *rest: Any) -> Any:
    *running, mean, rstd, training, eps, wanted = rest
    running_mean, running_variance = (None, None) if training else running

    def norm(x: Tensor, weight: Optional, bias: Tensor) -> Tensor:
        return cb.batch_norm(x, running_mean, running_variance, weight, bias, training, eps=eps)

    return gradients(norm, [x, *_affine(x, weight)], grad, wanted, _STATISTICS, (mean, None, rstd))
