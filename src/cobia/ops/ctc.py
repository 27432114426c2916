"""Connectionist temporal classification (CTC), by the forward-backward algorithm (Graves and others, 2006).

Probabilities are kept as pairs (m, e) that stand for m * 2**e, where e is a whole number or -inf. They have
the range of logarithms, but keep all their digits: a float32 logarithm near -3000 has only three left.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cobia.core import dispatch, dtypes
from cobia.core.adapter import as_tensor
from cobia.core.arguments import as_int, as_ints
from cobia.core.arrays import Array, T, public
from cobia.core.device import CPU
from cobia.core.errors import ArgumentError
from cobia.core.layout import Spec
from cobia.core.op import Gradients, Op, require_floating, require_indices
from cobia.core.tensor import Tensor
from cobia.ops.conversion import asarray, is_readable
from cobia.ops.losses import require_reduction, rounded
from cobia.ops.reduce import mean
from cobia.ops.reduce import sum as reduce_sum


@dataclass(frozen=True)
class Ctc(Op):
    """From log-probabilities (T, N, C), targets, input lengths and target lengths, to:

    losses (N,).
    likelihoods (N, 2): the probability of each target.
    alpha (N, T, W, 2): that of the paths which are at label i at time t. W bounds the targets' lengths.

    For the gradient it adds:

    beta: the alpha of each sequence and its target, both reversed.
    index (N, 1 + W, 2): a sequence's two lengths, and then each label with its place, sorted.

    What lies past a length is undefined, and so are the tables of a target that is longer than its input.
    """

    blank: int
    zero_infinity: bool
    per_label: bool  # Each loss is divided by its target's length.
    longest: int | None = None  # Of the targets, if the host knows it.
    with_beta: bool = False

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, targets, *lengths = inputs
        require_floating(log_probs=x)
        frames, batch, classes = x.shape
        if not 0 <= self.blank < classes:
            raise ArgumentError(f"blank must be one of the {classes} classes, got {self.blank}")
        for name, spec in zip(("targets", "input_lengths", "target_lengths"), inputs[1:], strict=True):
            require_indices(name, spec)
        if not targets.ndim or targets.shape[:-1] not in ((), (batch,)):
            raise ArgumentError(f"targets must have shape ({batch}, S) or one dimension, got {targets.shape}")
        for name, spec in zip(("input_lengths", "target_lengths"), lengths, strict=True):
            if spec.shape != (batch,):
                raise ArgumentError(
                    f"{name} must have one length for each of {batch}, got shape {spec.shape}"
                )
        width = min(targets.shape[-1] if self.longest is None else self.longest, frames)
        wide = x.dtype.accumulator
        alpha = x.fresh((batch, frames, width, 2), wide)
        outputs = (x.fresh((batch,), wide), x.fresh((batch, 2), wide), alpha)
        return (*outputs, alpha, x.fresh((batch, 1 + width, 2), dtypes.int32)) if self.with_beta else outputs

    def for_gradient(self, wanted: Sequence[bool]) -> Op:
        return replace(self, with_beta=True)

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return (0, 5, 6, 7, 8)

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        if cotangents[0] is None:
            return super().gradient(operands, cotangents, wanted)
        op = CtcBackward(self.blank, self.zero_infinity, self.per_label)
        return [dispatch.apply(op, operands[0], cotangents[0], *operands[5:]), None, None, None]


@dataclass(frozen=True)
class CtcBackward(Op):
    """From the log-probabilities, the losses' cotangent and the other outputs of `Ctc`, to the gradient.

    It is PyTorch's: each class's probability less its posterior, as if through a log-softmax.
    """

    blank: int
    zero_infinity: bool
    per_label: bool

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (inputs[0].fresh(order=inputs[0].order),)


@public
def ctc_loss(
    log_probs: Array[T],
    targets: Array[T],
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    out: Array[T] | None = None,
) -> T:
    """The negative log-likelihood of `targets` over all alignments with `log_probs`, (T, N, C) or (T, C).

    `targets` is padded to (N, S), or has them end to end. The lengths are integers or arrays.
    """
    require_reduction(reduction)
    if log_probs.ndim not in (2, 3):
        raise ArgumentError(f"log_probs must have shape (T, N, C) or (T, C), got {log_probs.shape}")
    is_batched = log_probs.ndim == 3
    if not is_batched:
        log_probs, targets = log_probs.unsqueeze(1), targets.unsqueeze(0) if targets.ndim == 1 else targets
    frames, _ = _lengths(input_lengths, "input_lengths", log_probs, log_probs.shape[0])
    lengths, known = _lengths(target_lengths, "target_lengths", log_probs, (0, *targets.shape)[-1])
    longest = None
    if known is not None and targets.ndim == 1:
        if sum(known) != targets.shape[0]:
            raise ArgumentError(f"target_lengths add up to {sum(known)}, but targets has {targets.shape[0]}")
        longest = max(known, default=0)

    op = Ctc(as_int(blank, "blank"), bool(zero_infinity), reduction == "mean", longest)
    losses = dispatch.apply(op, log_probs, targets, frames, lengths)
    if not is_batched:
        losses = losses.squeeze(0)
    elif reduction != "none":
        losses = mean(losses) if reduction == "mean" else reduce_sum(losses)
    return rounded(losses, log_probs.dtype, out)


def _lengths(given: Any, name: str, beside: Tensor, most: int) -> tuple[Tensor, Sequence[int] | None]:
    """Lengths on the device of `beside`, and their values if the host has them. Kernels check the others."""
    tensor = as_tensor(given)
    if tensor is not None:
        tensor = tensor if tensor.ndim else tensor.unsqueeze(0)
        if tensor.device is not CPU:
            return tensor, None
        tensor, given = tensor.to(beside.device), tensor
        if not is_readable(given):
            return tensor, None
        given = given.tolist()
    values = as_ints(given, f"each of {name}")
    for value in values:
        if not 0 <= value <= most:
            raise ArgumentError(f"each of {name} must be between 0 and {most}, got {value}")
    return asarray(values, dtypes.int64, beside.device) if tensor is None else tensor, values
