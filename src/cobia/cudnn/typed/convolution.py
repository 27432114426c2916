"""Convolution in its three directions, and fused with a bias and an activation."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_int
from typing import Any

from cobia.core.arrays import Array, T
from cobia.core.cache import BoundedCache
from cobia.core.dtypes import DType, float32
from cobia.core.errors import ArgumentError
from cobia.core.layout import MAX_ALIGN, Shape
from cobia.core.tensor import Tensor
from cobia.cudnn import raw
from cobia.cudnn.enums import (
    ActivationMode,
    BackwardDataAlgorithm,
    BackwardFilterAlgorithm,
    ConvolutionMode,
    ForwardAlgorithm,
    MathType,
)
from cobia.cudnn.typed.activation import Activation
from cobia.cudnn.typed.algorithms import Algorithm, Choices, Performance, Problem, as_direction
from cobia.cudnn.typed.call import Call, Handle, require_ndim
from cobia.cudnn.typed.descriptor import (
    DIMS,
    MAX_SPATIAL,
    Descriptor,
    FilterDescriptor,
    TensorDescriptor,
    as_floating,
    as_size,
    as_sizes,
    invoke,
    require_window_fits,
    spatial,
)


class Convolution(Descriptor):
    """Over 2 spatial dimensions, or 3 if a setting has three integers. Filters are (K, C / groups, ...)."""

    kind = "Convolution"

    def __init__(
        self,
        *,
        padding: int | Sequence[int] = 0,
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        mode: ConvolutionMode | str = "cross_correlation",
        compute: Any = float32,
        math_type: MathType | str = "default",
    ) -> None:
        super().__init__()
        self._padding, stride, self._dilation = spatial(padding=padding, stride=stride, dilation=dilation)
        self._groups, self._compute = as_size(groups, "groups"), as_floating(compute)
        self._choices: Choices = BoundedCache(64)
        invoke(
            raw.cudnnSetConvolutionNdDescriptor, self, len(stride), self._padding, stride, self._dilation,
            ConvolutionMode.of(mode), self._compute,
        )  # fmt: skip
        invoke(raw.cudnnSetConvolutionGroupCount, self, self._groups)
        invoke(raw.cudnnSetConvolutionMathType, self, MathType.of(math_type))

    def settings(self) -> dict[str, Any]:
        rank, padding, stride, dilation, mode, compute = invoke(
            raw.cudnnGetConvolutionNdDescriptor, self, MAX_SPATIAL,
            c_int, DIMS, DIMS, DIMS, ConvolutionMode, DType,
        )  # fmt: skip
        return {
            "padding": padding[:rank],
            "stride": stride[:rank],
            "dilation": dilation[:rank],
            "groups": invoke(raw.cudnnGetConvolutionGroupCount, self, c_int)[0],
            "mode": mode,
            "compute": compute,
            "math_type": invoke(raw.cudnnGetConvolutionMathType, self, MathType)[0],
        }

    def output_shape(self, x_shape: Sequence[int], w_shape: Sequence[int]) -> Shape:
        x, w, ndim = as_sizes(x_shape, "each size"), as_sizes(w_shape, "each size"), len(self._padding) + 2
        if len(w) != ndim:
            raise ArgumentError(f"w must have {ndim} dimensions, but has shape {w}")
        spans = [(size - 1) * step + 1 for size, step in zip(w[2:], self._dilation, strict=True)]
        require_window_fits(x, spans, self._padding)
        if x[1] != w[1] * self._groups or w[0] % self._groups:
            raise ArgumentError(f"the channels of x {x} and w {w} do not fit groups={self._groups}")
        layouts = TensorDescriptor(x, float32), FilterDescriptor(w, float32)
        return tuple(invoke(raw.cudnnGetConvolutionNdForwardOutputDim, self, *layouts, ndim, c_int * ndim)[0])

    def forward(
        self,
        handle: Handle,
        x: Array[T],
        w: Array[T],
        *,
        algorithm: ForwardAlgorithm | str | None = None,
        alpha: float = 1,
        beta: float = 0,
        out: Array[T] | None = None,
    ) -> T:
        with Call(handle, "Convolution.forward", align=MAX_ALIGN) as call:
            x, w = call.input("x", x), call.input("w", w)
            y = call.output(out, self.output_shape(x.shape, w.shape), beta)
            return self._problem(call, "forward", x.shape, w.shape).run(x, w, y, algorithm, alpha, beta)

    def backward_data(
        self,
        handle: Handle,
        w: Array[T],
        dy: Array[T],
        x_shape: Sequence[int],
        *,
        algorithm: BackwardDataAlgorithm | str | None = None,
        alpha: float = 1,
        beta: float = 0,
        out: Array[T] | None = None,
    ) -> T:
        with Call(handle, "Convolution.backward_data", align=MAX_ALIGN) as call:
            w, x_shape = call.input("w", w), as_sizes(x_shape, "x_shape")
            dy = call.input("dy", dy, self.output_shape(x_shape, w.shape))
            dx = call.output(out, x_shape, beta)
            problem = self._problem(call, "backward_data", x_shape, w.shape)
            return problem.run(w, dy, dx, algorithm, alpha, beta)

    def backward_filter(
        self,
        handle: Handle,
        x: Array[T],
        dy: Array[T],
        w_shape: Sequence[int],
        *,
        algorithm: BackwardFilterAlgorithm | str | None = None,
        alpha: float = 1,
        beta: float = 0,
        out: Array[T] | None = None,
    ) -> T:
        with Call(handle, "Convolution.backward_filter", align=MAX_ALIGN) as call:
            x, w_shape = call.input("x", x), as_sizes(w_shape, "w_shape")
            dy = call.input("dy", dy, self.output_shape(x.shape, w_shape))
            dw = call.output(out, w_shape, beta)
            problem = self._problem(call, "backward_filter", x.shape, w_shape)
            return problem.run(x, dy, dw, algorithm, alpha, beta)

    def backward_bias(
        self, handle: Handle, dy: Array[T], *, alpha: float = 1, beta: float = 0, out: Array[T] | None = None
    ) -> T:
        with Call(handle, "Convolution.backward_bias") as call:
            dy = call.input("dy", dy)
            require_ndim("dy", dy, 4, 5)
            db = call.output(out, dy.shape[1:2], beta)
            factors = call.factor(alpha), call.factor(beta)
            call.launch(raw.cudnnConvolutionBackwardBias, factors[0], dy, factors[1], _per_channel(db, dy))
            return call.leave(db)

    def bias_activation_forward(
        self,
        handle: Handle,
        x: Array[T],
        w: Array[T],
        bias: Array[T],
        activation: Activation,
        z: Array[T] | None = None,
        *,
        algorithm: ForwardAlgorithm | str | None = "implicit_precomp_gemm",
        alpha1: float = 1,
        alpha2: float = 1,
        out: Array[T] | None = None,
    ) -> T:
        """activation(alpha1 * convolution + alpha2 * z + bias), for relu or identity. `out` may be `z`."""
        with Call(handle, "Convolution.bias_activation_forward", align=MAX_ALIGN) as call:
            fusible = ActivationMode.RELU, ActivationMode.IDENTITY
            if not isinstance(activation, Activation) or activation._mode not in fusible:
                raise ArgumentError(
                    f"the activation must be an Activation of relu or identity, got {activation!r}"
                )
            x, w = call.input("x", x), call.input("w", w)
            shape = self.output_shape(x.shape, w.shape)
            bias, z = call.input("bias", bias, shape[1:2]), call.optional("z", z, shape)
            y = call.output(out, shape, may_be=z)
            if z is None:  # cuDNN needs one, and zero times a stale NaN would show.
                z, alpha2 = call.zeroed(y), 0
            arguments = self._problem(call, "forward", x.shape, w.shape).arguments(x, w, algorithm)
            call.launch(
                raw.cudnnConvolutionBiasActivationForward, call.factor(alpha1), *arguments,
                call.factor(alpha2), z, _per_channel(bias, y), activation, y,
            )  # fmt: skip
            return call.leave(y)

    def algorithms(
        self, handle: Handle, direction: str, x: Array[Any], w: Array[Any], *, timed: bool = False
    ) -> list[Performance]:
        """The best first, by the heuristics or by a timed search. Only the arrays' layouts are read."""
        with Call(handle, "Convolution.algorithms") as call:
            x, w = call.input("x", x), call.input("w", w)
            return self._problem(call, direction, x.shape, w.shape).rows(timed)

    def workspace_size(
        self,
        handle: Handle,
        direction: str,
        x: Array[Any],
        w: Array[Any],
        algorithm: Algorithm | str | None = None,
    ) -> int:
        """The bytes that a call takes for its workspace."""
        with Call(handle, "Convolution.workspace_size") as call:
            x, w = call.input("x", x), call.input("w", w)
            return self._problem(call, direction, x.shape, w.shape).choice(algorithm)[1]

    def _problem(self, call: Call, name: str, x: Shape, w: Shape) -> Problem:
        direction = as_direction(name)
        call.computes_in(self._compute)
        return Problem(call, self, direction, {"x": x, "w": w, "y": self.output_shape(x, w)}, self._choices)


def _per_channel(vector: Tensor, image: Tensor) -> Tensor:
    return vector.reshape(1, -1, *(1,) * (image.ndim - 2))
