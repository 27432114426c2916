"""The three directions of a convolution in 1 to 3 dimensions. The gradients of each are the other two."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar, NamedTuple, TypeVar

from cobia.core import dispatch
from cobia.core.errors import ArgumentError
from cobia.core.interceptor import current_interceptor
from cobia.core.layout import Shape, Spec, channels_last
from cobia.core.op import Gradients, Op, require_floating
from cobia.core.options import current_options
from cobia.core.tensor import Tensor
from cobia.ops.conversion import convert
from cobia.ops.strides import memory_format

T = TypeVar("T")

_BOUND_BY_MEMORY = 96 << 20  # Bytes of images.
_WIDE = 64  # Channels, from which a copy to channels-last pays on a GPU.


class Geometry(NamedTuple):
    """How a filter moves over an image. Each tuple has one entry a spatial dimension."""

    stride: Shape
    before: Shape  # Zeros on either side of the image.
    after: Shape  # Negative where the filter stops short of the end, as `output_padding` makes it.
    dilation: Shape
    groups: int

    @property
    def rank(self) -> int:
        return len(self.stride)

    def validate(self) -> None:
        for name, values in {"stride": self.stride, "dilation": self.dilation}.items():
            if min(values) < 1:
                raise ArgumentError(f"{name} must be positive, got {values}")
        if min(self.before) < 0:
            raise ArgumentError(f"padding must not be negative, got {self.before}")
        if self.groups < 1:
            raise ArgumentError(f"groups must be positive, got {self.groups}")

    def is_pointwise(self, kernel: Shape) -> bool:
        """Whether each pixel of y sees just the same pixel of x."""
        return prod(kernel + self.stride) == 1 and not any(self.before + self.after)

    def spans(self, kernel: Shape) -> Shape:
        """How much of the image the dilated filter covers."""
        return tuple(dilation * (size - 1) + 1 for size, dilation in zip(kernel, self.dilation, strict=True))

    def output_size(self, image: Shape, kernel: Shape) -> Shape:
        padded = tuple(map(sum, zip(self.before, image, self.after, strict=True)))
        spans = self.spans(kernel)
        if any(span > size for span, size in zip(spans, padded, strict=True)):
            raise ArgumentError(f"the kernel spans {spans}, which is more than the padded input, {padded}")
        steps = zip(padded, spans, self.stride, strict=True)
        return tuple((size - span) // step + 1 for size, span, step in steps)

    def reach(self, outputs: Shape, kernel: Shape) -> Shape:
        """Where in the image the last window ends."""
        steps = zip(outputs, self.stride, self.spans(kernel), self.before, strict=True)
        return tuple((count - 1) * step + span - before for count, step, span, before in steps)


@dataclass(frozen=True)
class Convolution(Op):
    """Relates an image x (N, C, ...), a filter w (K, C / groups, ...) and a result y (N, K, ...).

    Each direction is a product of two of them, or of their cotangents, that gives the third.
    """

    geometry: Geometry

    channels_last_inputs: ClassVar[tuple[int, ...]] = (0, 1)
    roles: ClassVar[str]  # Which of x, w and y its two inputs and its output are.

    def by_role(self, first: T, second: T, output: T) -> tuple[T, T, T]:
        """The operands as x, w and y."""
        by_role = dict(zip(self.roles, (first, second, output), strict=True))
        return by_role["x"], by_role["w"], by_role["y"]

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return [1 - position for position in (0, 1) if wanted[position]]

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        (cotangent,) = cotangents
        assert cotangent is not None
        first, second = operands[:2]
        calls = self._gradients(first, second, cotangent)
        # Large 1x1 gradients are both bound by memory, and only get in each other's way.
        is_pointwise = self.geometry.is_pointwise(self.by_role(first, second, cotangent)[1].shape[2:])
        if not all(wanted) or (is_pointwise and first.spec.nbytes + cotangent.spec.nbytes > _BOUND_BY_MEMORY):
            pairs = zip(calls, wanted, strict=True)
            return [dispatch.apply(op, *inputs) if want else None for (op, inputs), want in pairs]
        if current_interceptor.value is not None or not self._both_transpose(first, second, cotangent):
            return dispatch.apply_side_by_side(*calls)
        layouts = [op.infer(*(tensor.spec for tensor in inputs))[0] for op, inputs in calls]
        shared = convert(cotangent, cotangent.dtype, channels_last(cotangent.ndim))
        return dispatch.apply_side_by_side(*self._gradients(first, second, shared), layouts=layouts)

    def _gradients(self, first: Tensor, second: Tensor, cotangent: Tensor) -> list[tuple[Op, list[Tensor]]]:
        x, w, y = self.by_role(first, second, cotangent)
        rules: dict[str, tuple[Op, list[Tensor]]] = {
            "x": (ConvBackwardData(self.geometry, x.shape[2:]), [y, w]),
            "w": (ConvBackwardFilter(self.geometry, w.shape[2:]), [x, y]),
            "y": (Conv(self.geometry), [x, w]),
        }
        return [rules[role] for role in self.roles[:2]]

    def _both_transpose(self, first: Tensor, second: Tensor, cotangent: Tensor) -> bool:
        """Whether each gradient would copy the cotangent to channels-last, which tensor cores need."""
        w = self.by_role(first, second, cotangent)[1]
        is_wide = self.geometry.groups == 1 and min(w.shape[:2]) >= _WIDE and prod(w.shape[2:]) > 1
        on_tensor_cores = cotangent.dtype.is_low_precision and cotangent.device.type == "cuda"
        limit = current_options.value.workspace_limit  # The copy stands in for a workspace.
        fits = limit is None or cotangent.spec.nbytes <= limit
        return is_wide and on_tensor_cores and fits and not cotangent.spec.is_channels_last


@dataclass(frozen=True)
class Conv(Convolution):
    """Cross-correlates x with w."""

    roles: ClassVar[str] = "xwy"
    takes_epilogue: ClassVar[bool] = True

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, w = inputs
        groups = self.geometry.groups
        self.geometry.validate()
        require_floating(input=x, weight=w)
        if 0 in w.shape[2:]:
            raise ArgumentError(f"the kernel must not be empty, but weight has shape {w.shape}")
        if x.shape[1] != w.shape[1] * groups:
            raise ArgumentError(
                f"weight of shape {w.shape} with groups={groups} needs {w.shape[1] * groups} input channels, "
                f"but input of shape {x.shape} has {x.shape[1]}"
            )
        if w.shape[0] % groups:
            raise ArgumentError(f"groups={groups} does not divide the {w.shape[0]} output channels")
        size = self.geometry.output_size(x.shape[2:], w.shape[2:])
        return (x.fresh((x.shape[0], w.shape[0], *size), order=memory_format(x, w)),)

    def channel_dims(self, inputs: Sequence[Spec]) -> tuple[int, int]:
        return 1, 0


@dataclass(frozen=True)
class ConvBackwardData(Convolution):
    """From y and w to x. It is also the transposed convolution."""

    image: Shape  # With a stride, several sizes of x give one of y.

    roles: ClassVar[str] = "ywx"
    takes_epilogue: ClassVar[bool] = True

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        y, w = inputs
        return (
            y.fresh((y.shape[0], w.shape[1] * self.geometry.groups, *self.image), order=memory_format(y, w)),
        )

    def channel_dims(self, inputs: Sequence[Spec]) -> tuple[int, int] | None:
        return (1, 1) if self.geometry.groups == 1 else None


@dataclass(frozen=True)
class ConvBackwardFilter(Convolution):
    """From x and y to w."""

    kernel: Shape

    roles: ClassVar[str] = "xyw"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, y = inputs
        return (
            x.fresh(
                (y.shape[1], x.shape[1] // self.geometry.groups, *self.kernel), order=memory_format(x, y)
            ),
        )
