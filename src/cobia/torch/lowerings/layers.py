"""Convolution, pooling, sampling, embedding bags and losses, in both directions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cobia as cb
from cobia.core import dispatch
from cobia.core.tensor import Tensor
from cobia.ops.pool import MaxPool
from cobia.ops.softmax import SoftmaxBackward
from cobia.torch.lowerings.table import Context, lower
from cobia.torch.residuals import backward_of, gradients

Ints = Sequence[int]

_REDUCTIONS = ("none", "mean", "sum")  # By ATen's numbers for them, as are the next two.
_SAMPLING, _PADDING = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def _per_dim(values: Ints) -> Any:
    """ATen lets one value stand for all dimensions."""
    return values[0] if isinstance(values, Sequence) and len(values) == 1 else values


@lower("convolution", "conv")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Any:
    stride, padding, dilation, output_padding = map(_per_dim, (stride, padding, dilation, output_padding))
    if transposed:
        convolve = getattr(cb, f"conv_transpose{weight.ndim - 2}d")
        return convolve(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(cb, f"conv{weight.ndim - 2}d")(x, weight, bias, stride, padding, dilation, groups)


@lower("convolution_backward", "conv")
def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *arguments: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, wanted = arguments
    geometry = *map(_per_dim, (stride, padding, dilation)), groups
    return (
        cb.conv_backward_data(grad, weight, x.shape, *geometry, transposed=transposed) if wanted[0] else None,
        cb.conv_backward_filter(grad, x, weight.shape, *geometry, transposed=transposed)
        if wanted[1]
        else None,
        cb.conv_backward_bias(grad) if wanted[2] else None,
    )


def _lower_with_gradient(overload: str, function: Callable[..., Tensor]) -> None:
    lower(overload)(function)
    lower(f"{overload}_backward")(backward_of(function))


def _lower_pools(rank: int) -> None:
    names = "avg_pool", "adaptive_avg_pool", "max_pool", "adaptive_max_pool"
    average, adaptive_average, maximum, adaptive_maximum = (getattr(cb, f"{name}{rank}d") for name in names)

    def max_pool(x: Tensor, *window: Any, context: Context) -> Any:
        window = tuple(map(_per_dim, window))
        return maximum(x, *window, return_indices=True) if 1 in context.used else (maximum(x, *window), None)

    def max_pool_backward(grad: Tensor, x: Tensor, *arguments: Any) -> Any:
        *window, indices = arguments
        return _through_argmax(lambda x: maximum(x, *map(_per_dim, window), True), grad, x, indices)

    def adaptive_max_backward(grad: Tensor, x: Tensor, indices: Tensor) -> Any:
        return _through_argmax(lambda x: adaptive_maximum(x, grad.shape[-rank:], True), grad, x, indices)

    _lower_with_gradient(f"avg_pool{rank}d", lambda x, *window: average(x, *map(_per_dim, window)))
    lower(f"_adaptive_avg_pool{rank}d")(adaptive_average)
    lower(f"_adaptive_avg_pool{rank}d_backward")(
        lambda grad, x: gradients(adaptive_average, [x, grad.shape[-rank:]], grad)[0]
    )
    lower(f"max_pool{rank}d_with_indices")(max_pool)
    lower(f"max_pool{rank}d_with_indices_backward")(max_pool_backward)
    lower(f"adaptive_max_pool{rank}d")(lambda x, size: adaptive_maximum(x, size, True))
    lower(f"adaptive_max_pool{rank}d_backward")(adaptive_max_backward)


def _through_argmax(pool: Callable[[Tensor], Any], grad: Tensor, x: Tensor, indices: Tensor) -> Any:
    return gradients(lambda x: pool(x)[0], [x], grad, kinds=(MaxPool,), residuals=(None, indices))[0]


_lower_pools(2)
_lower_pools(3)


@lower("grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int = 0, padding: int = 0, corners: bool = False) -> Tensor:
    return cb.grid_sample(x, grid, _SAMPLING[mode], _PADDING[padding], corners)


@lower("grid_sampler_2d_backward grid_sampler_3d_backward")
def _grid_sample_backward(grad: Tensor, *arguments: Any) -> Any:
    return gradients(_grid_sample, arguments[:-1], grad, [arguments[-1][0], True])


# On a GPU, `cudnn_grid_sampler` is PyTorch's choice for the default modes with aligned corners.
lower("cudnn_grid_sampler")(partial(_grid_sample, corners=True))
lower("cudnn_grid_sampler_backward")(
    lambda x, grid, grad: gradients(_grid_sample, [x, grid, 0, 0, True], grad, [True, True])
)
lower("affine_grid_generator")(cb.affine_grid)

lower("_softmax")(lambda x, dim, half_to_float, *, context: cb.softmax(x, dim, context.dtype))
lower("_log_softmax")(lambda x, dim, half_to_float, *, context: cb.log_softmax(x, dim, context.dtype))


def _softmax_backward(grad: Tensor, y: Tensor, dim: int, input_dtype: Any, *, log: bool) -> Tensor:
    rows = (y, grad) if y.ndim else (y[None], grad[None])
    return dispatch.apply(SoftmaxBackward(dim % rows[0].ndim, log), *rows).reshape(y.shape)


lower("_softmax_backward_data")(partial(_softmax_backward, log=False))
lower("_log_softmax_backward_data")(partial(_softmax_backward, log=True))


@lower("nll_loss_forward nll_loss2d_forward")
def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    """The second result is the sum of the targets' weights, which only the backward op reads."""
    target = target.reshape(()) if x.ndim == 1 else target
    loss = cb.nll_loss(x, target, weight, ignore_index=ignored, reduction=_REDUCTIONS[reduction])
    return loss, cb.zeros((), dtype=x.dtype, device=x.device)


@lower("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(grad: Tensor, *arguments: Any) -> Any:
    return gradients(lambda *operands: _nll_loss(*operands)[0], arguments[:-1], grad)[0]


_lower_with_gradient(
    "mse_loss", lambda x, target, reduction=1: cb.mse_loss(x, target, reduction=_REDUCTIONS[reduction])
)


@lower("binary_cross_entropy_with_logits")
def _binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Any = None, positive: Any = None, reduction: int = 1
) -> Tensor:
    return cb.binary_cross_entropy_with_logits(
        x, target, weight, reduction=_REDUCTIONS[reduction], pos_weight=positive
    )
