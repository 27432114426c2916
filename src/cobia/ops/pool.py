"""Pooling in 1 to 3 dimensions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, overload

from cobia.core import dispatch, dtypes
from cobia.core.arguments import as_int, per_dim
from cobia.core.arrays import Array, T, public
from cobia.core.dtypes import DType
from cobia.core.errors import ArgumentError
from cobia.core.layout import Shape, Spec
from cobia.core.op import Gradients, Lowered, Op, require_floating
from cobia.core.tensor import Tensor
from cobia.ops.images import Ints, batched
from cobia.ops.reduce import Reduce
from cobia.ops.strides import memory_format


class Sliding(NamedTuple):
    """Windows of one size, evenly spaced along one dimension."""

    kernel: int
    stride: int
    padding: int = 0
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def outputs(self, size: int) -> int:
        for name, value in {
            "kernel_size": self.kernel,
            "stride": self.stride,
            "dilation": self.dilation,
        }.items():
            if value < 1:
                raise ArgumentError(f"{name} must be positive, got {value}")
        if not 0 <= self.padding <= self.kernel // 2:
            raise ArgumentError(
                f"padding must be from 0 to half the kernel's {self.kernel}, got {self.padding}"
            )
        span = self.span
        count = (size + 2 * self.padding - span + (self.stride - 1) * self.ceil_mode) // self.stride + 1
        if self.ceil_mode and (count - 1) * self.stride >= size + self.padding:
            count -= 1  # No window starts in the padding at the end.
        if count < 1:
            raise ArgumentError(
                f"the kernel spans {span}, more than the padded input's {size + 2 * self.padding}"
            )
        return count


class Adaptive(NamedTuple):
    """`size` windows along a dimension of n: window i is from floor(i n / size) to ceil((i + 1) n / size)."""

    size: int

    def outputs(self, size: int) -> int:
        if self.size < 0:
            raise ArgumentError(f"output_size must not be negative, got {self.size}")
        return self.size


Window = Sliding | Adaptive

_SHORT = 16


@dataclass(frozen=True)
class Pool(Op):
    windows: tuple[Window, ...]  # One a spatial dimension.

    keeps_layout: ClassVar[bool] = True
    strided_outputs: ClassVar[int] = 1

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, added = batched(inputs[0], len(self.windows))
        require_floating(input=x)
        if 0 in x.shape[2:]:
            raise ArgumentError(f"the pooled dimensions must not be empty, got shape {inputs[0].shape}")
        size = [window.outputs(size) for window, size in zip(self.windows, x.shape[2:], strict=True)]
        y = x.fresh((*x.shape[:2], *size), order=memory_format(x))
        return (y.permute(range(len(added), y.ndim)),)

    def lower(self, *inputs: Spec) -> Lowered | None:
        x, added = batched(inputs[0], len(self.windows))
        windows = tuple(map(_simplest, self.windows, x.shape[2:]))
        return (
            Lowered(replace(self, windows=windows), (x,), added) if added or windows != self.windows else None
        )

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return ()

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        x, _, *argmax = operands
        assert cotangents[0] is not None
        op = PoolBackward(self, x.shape[2:], x.spec.order)
        return [dispatch.apply(op, cotangents[0], *argmax)]


@dataclass(frozen=True)
class PoolBackward(Op):
    """From the cotangent of a pool's result, and a max pool's argmax, to the cotangent of its input."""

    pool: Pool
    image: Shape
    order: Shape  # The input's, which the cotangent may not show.

    keeps_layout: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return f"{self.pool.name}Backward"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (inputs[0].fresh((*inputs[0].shape[:2], *self.image), order=self.order),)

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return ()

    def gradient(
        self, operands: Sequence[Tensor], cotangents: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        if not isinstance(self.pool, AvgPool) or cotangents[0] is None:
            return super().gradient(operands, cotangents, wanted)
        return [dispatch.apply(self.pool, cotangents[0])]


def _simplest(window: Window, size: int) -> Window:
    """Kernels are compiled for each sliding window, so one that grows with the input slides only if short."""
    if isinstance(window, Sliding):
        return Adaptive(1) if size > _SHORT and _is_whole(window, size) else window
    if window.size and size % window.size == 0 and size // window.size <= _SHORT:
        return Sliding(size // window.size, size // window.size)
    return window


def _is_whole(window: Window, size: int) -> bool:
    """Whether there is one window, and it holds just the input."""
    if isinstance(window, Adaptive):
        return window.size == 1
    return (window.kernel, window.padding, window.dilation) == (size, 0, 1)


NO_TAP = 255


@dataclass(frozen=True)
class MaxPool(Pool):
    """NaN beats every number. Of equal values the first wins, and of NaNs the last, as in PyTorch.

    It may also give the argmax: as int64, by its position in the flattened image, and as uint8,
    by its tap in the flattened window. A window that holds only padding gets -1 or `NO_TAP`.
    """

    argmax_dtype: DType | None = None

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (y,) = super().infer(*inputs)
        return (y, y._replace(dtype=self.argmax_dtype)) if self.argmax_dtype else (y,)

    def for_gradient(self, wanted: Sequence[bool]) -> Op:
        taps = prod(window.kernel if isinstance(window, Sliding) else NO_TAP for window in self.windows)
        return (
            self
            if self.argmax_dtype
            else replace(self, argmax_dtype=dtypes.uint8 if taps < NO_TAP else dtypes.int64)
        )

    def saves(self, wanted: Sequence[bool]) -> Iterable[int]:
        return (2,)


@dataclass(frozen=True)
class AvgPool(Pool):
    count_padding: bool = True
    divisor: int | None = None

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if self.divisor == 0:
            raise ArgumentError("divisor_override must not be zero")
        return super().infer(*inputs)

    def lower(self, *inputs: Spec) -> Lowered | None:
        (x,) = inputs
        dims = tuple(range(x.ndim - len(self.windows), x.ndim))
        if self.divisor is None and all(map(_is_whole, self.windows, x.shape[dims[0] :])):
            return Lowered(Reduce("mean", dims, x.dtype), inputs)  # One window, which threads can share.
        return super().lower(x)


def sliding(
    rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: Any
) -> tuple[Sliding, ...]:
    kernels = per_dim(kernel, rank, "kernel_size")
    unset = stride is None or (isinstance(stride, tuple | list) and not stride)
    strides = kernels if unset else per_dim(stride, rank, "stride")
    paddings, dilations = per_dim(padding, rank, "padding"), per_dim(dilation, rank, "dilation")
    return tuple(map(Sliding, kernels, strides, paddings, dilations, (bool(ceil),) * rank))


def _adaptive(rank: int, input: Tensor, output_size: Any) -> tuple[Window, ...]:
    if isinstance(output_size, tuple | list) and len(output_size) == rank <= input.ndim:
        pairs = zip(output_size, input.shape[-rank:], strict=True)
        output_size = [size if wanted is None else wanted for wanted, size in pairs]
    return tuple(map(Adaptive, per_dim(output_size, rank, "output_size")))


def _max(windows: tuple[Window, ...], input: Tensor, indices: bool, out: Tensor | None) -> Any:
    if not indices:
        return dispatch.apply(MaxPool(windows), input, out=out)
    if out is not None:
        raise ArgumentError("out cannot be given with return_indices=True, since there are two results")
    return tuple(dispatch.apply_all(MaxPool(windows, dtypes.int64), [input]))


if TYPE_CHECKING:  # Types for what the factories below make. mypy holds the two to each other.

    class MaxPoolFunction(Protocol):
        @overload
        def __call__(
            self,
            input: Array[T],
            kernel_size: Ints,
            stride: Ints | None = None,
            padding: Ints = 0,
            dilation: Ints = 1,
            ceil_mode: bool = False,
            return_indices: Literal[False] = False,
            *,
            out: Array[T] | None = None,
        ) -> T: ...
        @overload
        def __call__(
            self,
            input: Array[T],
            kernel_size: Ints,
            stride: Ints | None = None,
            padding: Ints = 0,
            dilation: Ints = 1,
            ceil_mode: bool = False,
            return_indices: bool = False,
            *,
            out: Array[T] | None = None,
        ) -> Any: ...

    class AvgPoolFunction(Protocol):
        def __call__(
            self,
            input: Array[T],
            kernel_size: Ints,
            stride: Ints | None = None,
            padding: Ints = 0,
            ceil_mode: bool = False,
            count_include_pad: bool = True,
            divisor_override: int | None = None,
            *,
            out: Array[T] | None = None,
        ) -> T: ...

    class AdaptiveMaxPoolFunction(Protocol):
        @overload
        def __call__(
            self,
            input: Array[T],
            output_size: int | Sequence[int | None],
            return_indices: Literal[False] = False,
            *,
            out: Array[T] | None = None,
        ) -> T: ...
        @overload
        def __call__(
            self,
            input: Array[T],
            output_size: int | Sequence[int | None],
            return_indices: bool = False,
            *,
            out: Array[T] | None = None,
        ) -> Any: ...

    class AdaptiveAvgPoolFunction(Protocol):
        def __call__(
            self, input: Array[T], output_size: int | Sequence[int | None], *, out: Array[T] | None = None
        ) -> T: ...


def _max_pool(rank: int) -> MaxPoolFunction:
    def max_pool(
        input: Array[Any],
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        out: Array[Any] | None = None,
    ) -> Any:
        """The greatest value in each window and, with `return_indices`, its place in the flattened image."""
        return _max(
            sliding(rank, kernel_size, stride, padding, dilation, ceil_mode), input, return_indices, out
        )

    return public(max_pool, f"max_pool{rank}d")


def _avg_pool(rank: int) -> AvgPoolFunction:
    def avg_pool(
        input: Array[T],
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        out: Array[T] | None = None,
    ) -> T:
        """The mean of each window."""
        windows = sliding(rank, kernel_size, stride, padding, 1, ceil_mode)
        divisor = None if divisor_override is None else as_int(divisor_override, "divisor_override")
        return dispatch.apply(AvgPool(windows, bool(count_include_pad), divisor), input, out=out)

    return public(avg_pool, f"avg_pool{rank}d")


def _adaptive_max_pool(rank: int) -> AdaptiveMaxPoolFunction:
    def adaptive_max_pool(
        input: Array[Any],
        output_size: int | Sequence[int | None],
        return_indices: bool = False,
        *,
        out: Array[Any] | None = None,
    ) -> Any:
        """Max pooling with windows chosen to give `output_size`. None keeps a dimension as it is."""
        return _max(_adaptive(rank, input, output_size), input, return_indices, out)

    return public(adaptive_max_pool, f"adaptive_max_pool{rank}d")


def _adaptive_avg_pool(rank: int) -> AdaptiveAvgPoolFunction:
    def adaptive_avg_pool(
        input: Array[T], output_size: int | Sequence[int | None], *, out: Array[T] | None = None
    ) -> T:
        """Average pooling with windows chosen to give `output_size`. None keeps a dimension as it is."""
        return dispatch.apply(AvgPool(_adaptive(rank, input, output_size)), input, out=out)

    return public(adaptive_avg_pool, f"adaptive_avg_pool{rank}d")


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))
