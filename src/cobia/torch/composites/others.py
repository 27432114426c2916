"""RMS and instance norm, cross-entropy and bags of embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import cobia as cb
from cobia.core import dispatch
from cobia.core.tensor import Tensor
from cobia.ops.cross_entropy import CrossEntropy
from cobia.ops.layer_norm import RowNorm
from cobia.torch.nodes import wide_dtype
from cobia.torch.overrides import original, override
from cobia.torch.whole_ops import WholeOp, define

_RMS_NORM = WholeOp(
    "rms_norm",
    "Tensor input, Tensor? weight, SymInt[] shape, float? eps",
    lambda x, weight, shape, eps: [cb.rms_norm(x, shape, weight, eps)],
    lambda x, weight, shape, eps: [torch.empty_like(original("rms_norm")(x, shape, weight, eps))],
    (RowNorm,),
    residuals=3,
)


@override("rms_norm")
def _rms_norm(x: Any, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    dtypes = x.dtype, wide_dtype(x)
    if (weight is not None and weight.dtype not in dtypes) or (eps or 0) < 0:
        return NotImplemented
    return _RMS_NORM(x, weight, shape, eps)[0]


@override("instance_norm")
def _instance_norm(x: Any, weight: Any, bias: Any, running_mean: Any, *rest: Any) -> Any:
    """PyTorch makes a batch norm of it, by a view that channels-last images do not have."""
    _, uses_input_statistics, _, eps, _ = rest
    if running_mean is not None or not uses_input_statistics:
        return NotImplemented
    with torch.autocast(x.device.type, enabled=False):  # Which widens a group norm, but not this one.
        return torch.group_norm(x, x.shape[1], weight, bias, eps).contiguous()


def _losses_and_statistics(x: Tensor, classes: Tensor, ignored: int) -> tuple[Tensor, ...]:
    op = CrossEntropy(1, ignored, "none", x.dtype.accumulator, statistics=True)
    return tuple(dispatch.apply_all(op, [x, classes]))


_CROSS_ENTROPY = define(
    "cross_entropy(Tensor logits, Tensor classes, int ignored) -> (Tensor, Tensor, Tensor)",
    _losses_and_statistics,
    lambda x, classes, _: tuple(x.new_empty(classes.shape, dtype=wide_dtype(x)) for _ in range(3)),
)


class _CrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    """Of each row. The log-probabilities never reach memory."""

    @staticmethod
    def forward(ctx: Any, logits: Any, classes: Any, ignored: int) -> Any:
        losses, *statistics = _CROSS_ENTROPY(logits, classes, ignored)
        ctx.save_for_backward(logits, classes, *statistics)
        return losses

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        logits, classes, maximum, log_total = ctx.saved_tensors
        each = torch.arange(logits.shape[1], device=logits.device).view(-1, *[1] * (logits.ndim - 2))
        gradient = (logits - maximum - log_total).exp() * cotangent - cotangent.where(each == classes, 0)
        return gradient.to(logits.dtype), None, None


@override("cross_entropy_loss")
def _cross_entropy(
    x: Any, target: Any, weight: Any = None, reduction: int = 1, ignored: int = -100, smoothing: float = 0.0
) -> Any:
    has_classes = target.dtype is torch.int64 and x.ndim > 1 and target.shape == (x.shape[0], *x.shape[2:])
    if weight is not None or smoothing or not has_classes or not x.numel():
        return NotImplemented
    counts = target != ignored
    losses = _CrossEntropy.apply(x, target.unsqueeze(1), ignored).squeeze(1).where(counts, 0)
    loss = losses.contiguous() if not reduction else losses.sum() / (counts.sum() if reduction == 1 else 1)
    return loss if torch.is_autocast_enabled(x.device.type) else loss.to(x.dtype)  # Autocast would widen it.


def _bag(
    weight: Tensor, scales: Any, indices: Tensor, offsets: Tensor, mode: int, *rest: Any
) -> list[Tensor]:
    settings = {"per_sample_weights": scales, "include_last_offset": rest[0], "padding_idx": rest[1]}
    return [cb.embedding_bag(indices, weight, offsets, mode=("sum", "mean", "max")[mode], **settings)]


_BAG = WholeOp(
    "embedding_bag",
    "Tensor weight, Tensor? scales, Tensor indices, Tensor offsets, int mode, bool has_last, int? padding",
    _bag,
    lambda weight, _, __, offsets, mode, has_last, ___: [
        weight.new_empty(offsets.shape[0] - has_last, weight.shape[1])
    ],
)


@override("embedding_bag.padding_idx")
def _embedding_bag(weight: Any, indices: Any, offsets: Any, by_frequency: bool, *rest: Any) -> Any:
    mode, sparse, scales, has_last, padding = rest
    if by_frequency or sparse or indices.ndim != 1:
        return NotImplemented
    # `F.embedding_bag` returns only the first. The others are for ATen's backward op.
    return _BAG(weight, scales, indices, offsets, mode, has_last, padding)[0], *[offsets.new_empty(0)] * 3
