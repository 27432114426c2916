"""Losses over classes and over elements, and what they share with CTC."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from cobia.core import dispatch, dtypes
from cobia.core.arguments import as_float, as_int
from cobia.core.arrays import Array, T, public
from cobia.core.dtypes import DType, Kind, promote
from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.core.interceptor import current_interceptor
from cobia.core.layout import broadcasts_to
from cobia.core.op import Gradients, require_floating
from cobia.core.tensor import Tensor
from cobia.core.warn import warn
from cobia.ops.binary import ne, where
from cobia.ops.conversion import delivered
from cobia.ops.creation import arange
from cobia.ops.elementwise import FLOATS, Elementwise, Formula, common_type
from cobia.ops.indexed import Gather, Lookup
from cobia.ops.indexing import gather, index_select
from cobia.ops.program import Builder, Value, call
from cobia.ops.reduce import mean, softmax_normalizer
from cobia.ops.reduce import sum as reduce_sum
from cobia.ops.softmax import Softmax


def _terms(body: Callable[..., Value]) -> Formula:
    return Formula(body, kinds=FLOATS, gives="accumulator")


def _binary_cross_entropy(x: Value, target: Value, weight: Value, positive: Value) -> Value:
    return weight * ((1 - target) * call("softplus", x) + positive * target * call("softplus", -x))


_SOFT_TERMS = _terms(
    lambda log_prob, target, weight, kept, spread: -(target * kept + spread) * weight * log_prob
)
_SQUARED_ERROR = _terms(lambda x, target, weight: (x - target) * (x - target) * weight)
_ABSOLUTE_ERROR = _terms(lambda x, target, weight: call("abs", x - target) * weight)
_BINARY_CROSS_ENTROPY = _terms(_binary_cross_entropy)


_LOG_PROBABILITY = _terms(lambda logit, maximum, total: logit - maximum - call("log", total))


@dataclass(frozen=True)
class PickedLogit(Gather):
    """Its gradient is that of the log-probability made from it, which takes one pass over the logits."""

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return 0, 1

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        (x, classes, _), (dy,), (dim,) = operands, cotangents, self.lookup.dims
        assert dy is not None
        maximum, total = softmax_normalizer(x, dim).unbind(-1)  # Under `compile`, the forward pass's.
        each = _along_classes(arange(x.shape[dim], dtype=classes.dtype, device=x.device), x, dim)
        dy = dy.unsqueeze(dim)
        return [
            dispatch.apply(
                _logits_gradient(x.dtype, classes.dtype),
                x,
                maximum,
                dy / total,
                dy,
                each,
                classes.unsqueeze(dim),
            ),
            None,
        ]


@cache
def _logits_gradient(dtype: DType, index: DType) -> Elementwise:
    builder = Builder()
    kinds = dtype, dtype.accumulator, dtype.accumulator, dtype, index, index
    x, maximum, share, dy, each, picked = (builder.input(at, kind).widened() for at, kind in enumerate(kinds))
    dx = call("where", call("eq", each, picked), dy, 0) - call("exp", x - maximum) * share
    return Elementwise(builder.finish([dx.to(dtype)]))


def _pick(log_probs: Tensor, dim: int, classes: Tensor) -> Tensor:
    return gather(log_probs, dim, classes.unsqueeze(dim)).squeeze(dim).to(log_probs.dtype.accumulator)


def _log_probability(logits: Tensor, dim: int, classes: Tensor) -> Tensor:
    """From each row's normaliser and one logit. The other log-probabilities never reach memory."""
    if current_interceptor.value is not None:  # The gradient reads them, and the caller may overwrite them.
        logits = logits.clone()
    maximum, total = softmax_normalizer(logits.detach(), dim).squeeze(dim).unbind(-1)
    return _LOG_PROBABILITY(dispatch.apply(PickedLogit(Lookup((dim,))), logits, classes), maximum, total)


def require_reduction(reduction: object) -> None:
    if not isinstance(reduction, str) or reduction not in ("none", "mean", "sum"):
        raise ArgumentError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")


def rounded(loss: Tensor, dtype: DType, out: Tensor | None) -> Tensor:
    """Losses are added up in the accumulator's type, since a sum of 16-bit ones soon overflows."""
    return delivered(loss, out, dtype) if out is not None else loss.to(dtype).contiguous()


def _check_options(size_average: None, reduce: None, reduction: str) -> None:
    if size_average is not None or reduce is not None:
        raise ArgumentError("size_average and reduce are not supported; use reduction")
    require_reduction(reduction)


def _reduced(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """With `weights`, a mean is over their sum."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return reduce_sum(losses)
    return mean(losses) if weights is None else reduce_sum(losses) / reduce_sum(weights)


@public
def cross_entropy(
    input: Array[T],
    target: Array[T],
    weight: Array[T] | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    out: Array[T] | None = None,
) -> T:
    """The negative log-likelihood of `target`, from logits of shape (C,) or (N, C, ...).

    `target` has the indices of classes or, if it has the shape of `input`, their probabilities.
    """
    _check_options(size_average, reduce, reduction)
    ignore_index = as_int(ignore_index, "ignore_index")
    smoothing = as_float(label_smoothing, "label_smoothing")
    if not 0 <= smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be between 0 and 1, got {smoothing}")
    is_soft = target.dtype.is_floating_point and target.shape == input.shape
    if is_soft and ignore_index >= 0:
        raise ArgumentError("ignore_index needs a target that holds the indices of classes")
    dim = _class_dim(input, target, weight, is_soft)
    if not (is_soft or smoothing):
        return _nll(input, dim, target, weight, ignore_index, reduction, 0, out, _log_probability)
    log_probs = dispatch.apply(Softmax(dim, log=True, contiguous=False), input)
    if not is_soft:
        return _nll(log_probs, dim, target, weight, ignore_index, reduction, smoothing, out)
    scale = 1 if weight is None else _along_classes(weight, log_probs, dim)
    terms = _SOFT_TERMS(log_probs, target, scale, 1 - smoothing, smoothing / (input.shape[dim] or 1))
    return rounded(_reduced(reduce_sum(terms, dim), reduction), promote(input.dtype, target.dtype), out)


@public
def nll_loss(
    input: Array[T],
    target: Array[T],
    weight: Array[T] | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    *,
    out: Array[T] | None = None,
) -> T:
    """`cross_entropy` for the indices of classes, where `input` has been through `log_softmax`."""
    _check_options(size_average, reduce, reduction)
    dim = _class_dim(input, target, weight, is_soft=False)
    return _nll(input, dim, target, weight, as_int(ignore_index, "ignore_index"), reduction, 0, out)


def _nll(
    log_probs: Tensor,
    dim: int,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    out: Tensor | None,
    pick: Callable[[Tensor, int, Tensor], Tensor] = _pick,
) -> Tensor:
    classes, dtype, wide = log_probs.shape[dim], log_probs.dtype, log_probs.dtype.accumulator
    target = target.to(dtypes.int64) if target.dtype.itemsize < 4 else target
    is_valid = ne(target, ignore_index)
    target = where(is_valid, target, 0)
    # Selected away and not multiplied by zero: an ignored row may hold infinities, and so may its cotangent.
    losses = -where(is_valid, pick(log_probs, dim, target), 0)
    sample_weights = is_valid
    if weight is not None:
        weight = weight.to(wide)
        sample_weights = where(is_valid, index_select(weight, 0, target.reshape(-1)).reshape(target.shape), 0)
        losses = losses * sample_weights
    if smoothing and classes:
        if weight is not None:
            log_probs = log_probs * _along_classes(weight, log_probs, dim)
        smoothing_term = where(is_valid, reduce_sum(log_probs, dim, dtype=wide), 0)
        losses = losses * (1 - smoothing) - smoothing_term * (smoothing / classes)
    return rounded(_reduced(losses, reduction, sample_weights), dtype, out)


def _along_classes(weight: Tensor, input: Tensor, dim: int) -> Tensor:
    return weight[:, *[None] * (input.ndim - dim - 1)]


def _class_dim(input: Tensor, target: Tensor, weight: Tensor | None, is_soft: bool) -> int:
    """The input's dimension of classes, once the operands are seen to fit together."""
    given = {"input": input.spec} | ({} if weight is None else {"weight": weight.spec})
    dispatch.require_one_device([*given.values(), target.spec])
    require_floating(**given)
    if not input.ndim:
        raise ArgumentError("input must have shape (C,) or (N, C, ...), got a scalar")
    if target.dtype.kind is not Kind.INTEGER and not is_soft:
        raise ArgumentTypeError(f"target must hold the indices of classes, as integers; got {target.spec}")
    dim = min(input.ndim - 1, 1)
    shape = (*input.shape[:dim], *input.shape[dim + 1 :])
    if target.shape != shape and not is_soft:
        raise ArgumentError(
            f"target must have shape {shape} for an input of {input.shape}, got {target.shape}"
        )
    if weight is not None and weight.shape != (input.shape[dim],):
        raise ArgumentError(f"weight must have shape ({input.shape[dim]},), got {weight.shape}")
    return dim


@public
def mse_loss(
    input: Array[T],
    target: Array[T],
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: Array[T] | None = None,
    *,
    out: Array[T] | None = None,
) -> T:
    """The squares of `input - target`, each times its `weight`."""
    _check_options(size_average, reduce, reduction)
    return _error(_SQUARED_ERROR, input, target, weight, reduction, out)


@public
def l1_loss(
    input: Array[T],
    target: Array[T],
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: Array[T] | None = None,
    *,
    out: Array[T] | None = None,
) -> T:
    """The magnitudes of `input - target`, each times its `weight`."""
    _check_options(size_average, reduce, reduction)
    return _error(_ABSOLUTE_ERROR, input, target, weight, reduction, out)


def _error(
    formula: Formula, input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, out: Tensor | None
) -> Tensor:
    if not target.dtype.is_floating_point:
        require_floating(input=input.spec)
    if weight is not None and weight.shape != input.shape:
        raise ArgumentError(f"weight must have the shape of input, {input.shape}, got {weight.shape}")
    operands = input, target, 1 if weight is None else weight
    losses = formula(*operands)
    if input.shape != target.shape:  # (N, 1) against (N,) is a common mistake, and trains to the mean.
        message = (
            f"input of shape {input.shape} and target of shape {target.shape} broadcast to {losses.shape}"
        )
        warn(message)
    weights = None if weight is None else weight.to(losses.dtype)
    return delivered(_reduced(losses, reduction, weights), out, common_type(*operands))


@public
def binary_cross_entropy_with_logits(
    input: Array[T],
    target: Array[T],
    weight: Array[T] | None = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    pos_weight: Array[T] | None = None,
    *,
    out: Array[T] | None = None,
) -> T:
    """The cross-entropy of `sigmoid(input)` for probabilities `target`, whose term `pos_weight` scales."""
    _check_options(size_average, reduce, reduction)
    require_floating(input=input.spec)
    if target.shape != input.shape:
        raise ArgumentError(f"target must have the shape of input, {input.shape}, got {target.shape}")
    for name, scale in {"weight": weight, "pos_weight": pos_weight}.items():
        if scale is not None and not broadcasts_to(scale.shape, input.shape):
            raise ArgumentError(f"{name} of shape {scale.shape} does not broadcast to {input.shape}")
    scales = [1 if scale is None else scale for scale in (weight, pos_weight)]
    losses = _BINARY_CROSS_ENTROPY(input, target, scales[0], scales[1])
    return delivered(_reduced(losses, reduction), out, common_type(input, target))
