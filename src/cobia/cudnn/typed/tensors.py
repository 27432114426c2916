"""Arithmetic on whole tensors, which may have any positive strides."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_int
from typing import Any

from cobia.core.arguments import as_dims
from cobia.core.arrays import Array, T
from cobia.core.dtypes import DType, float32, int32
from cobia.core.errors import ArgumentError
from cobia.core.tensor import Tensor
from cobia.cudnn import raw
from cobia.cudnn.enums import OpTensorMode, ReductionMode
from cobia.cudnn.typed.call import Call, Handle, Layout, address, require_ndim
from cobia.cudnn.typed.descriptor import Descriptor, as_floating, invoke


class OpTensor(Descriptor):
    kind = "OpTensor"

    def __init__(
        self, mode: OpTensorMode | str, *, compute: Any = float32, propagate_nan: bool = True
    ) -> None:
        super().__init__()
        self._mode, self._compute = OpTensorMode.of(mode), as_floating(compute)
        invoke(raw.cudnnSetOpTensorDescriptor, self, self._mode, self._compute, bool(propagate_nan))

    def settings(self) -> dict[str, Any]:
        mode, compute, nan = invoke(raw.cudnnGetOpTensorDescriptor, self, OpTensorMode, DType, bool)
        return {"mode": mode, "compute": compute, "propagate_nan": nan}

    def apply(
        self,
        handle: Handle,
        a: Array[T],
        b: Array[T] | None = None,
        *,
        alpha1: float = 1,
        alpha2: float = 1,
        beta: float = 0,
        out: Array[T] | None = None,
    ) -> T:
        """mode(alpha1 * a, alpha2 * b) + beta * out. `b` broadcasts, and `out` may be `a`."""
        with Call(handle, "OpTensor.apply", Layout.STRIDED) as call:
            unary = self._mode in (OpTensorMode.SQRT, OpTensorMode.NOT)
            if unary != (b is None):
                raise ArgumentError(f"{self._mode} takes {'one array' if unary else 'two arrays'}")
            a = call.input("a", a)
            require_ndim("a", a, 0, 5)
            call.computes_in(self._compute)
            # cuDNN checks even one that it ignores.
            b = a if b is None else _broadcast("b", call.input("b", b), a)
            c = call.output(out, a.shape, beta, may_be=a)
            return call.blend(raw.cudnnOpTensor, [self], alpha1, [a, call.factor(alpha2), b], beta, c)


class Reduction(Descriptor):
    """With `indices`, a minimum or a maximum also says where it is."""

    kind = "ReduceTensor"

    def __init__(
        self,
        mode: ReductionMode | str,
        *,
        indices: bool = False,
        compute: Any = float32,
        propagate_nan: bool = True,
    ) -> None:
        super().__init__()
        mode, self._indices, self._compute = ReductionMode.of(mode), bool(indices), as_floating(compute)
        if indices and mode not in (ReductionMode.MIN, ReductionMode.MAX, ReductionMode.AMAX):
            raise ArgumentError(f"only min, max and amax have indices, not {mode}")
        invoke(
            raw.cudnnSetReduceTensorDescriptor, self, mode, self._compute, bool(propagate_nan),
            self._indices, raw.CUDNN_32BIT_INDICES,
        )  # fmt: skip

    def settings(self) -> dict[str, Any]:
        mode, compute, nan, indices, _ = invoke(
            raw.cudnnGetReduceTensorDescriptor, self, ReductionMode, DType, bool, bool, c_int
        )
        return {"mode": mode, "indices": indices, "compute": compute, "propagate_nan": nan}

    def apply(
        self,
        handle: Handle,
        x: Array[T],
        dims: int | Sequence[int],
        *,
        alpha: float = 1,
        beta: float = 0,
        out: Array[T] | None = None,
    ) -> T | tuple[T, T]:
        """`dims` shrink to 1. Indices are int32, and count through those dimensions as if they were one."""
        with Call(handle, "Reduction.apply", Layout.CONTIGUOUS if self._indices else Layout.STRIDED) as call:
            x = call.input("x", x)
            call.computes_in(self._compute)
            dims = as_dims(dims, x.ndim)
            shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
            if shape == x.shape:
                raise ArgumentError(f"there is nothing to reduce along {dims} in x of shape {x.shape}")
            y = call.output(out, shape, beta)
            problem = self, call.describe(x.spec), call.describe(y.spec)
            workspace = call.scratch(call.size(raw.cudnnGetReductionWorkspaceSize, *problem))
            indices, room = None, 0
            if self._indices:
                room = max(call.size(raw.cudnnGetReductionIndicesSize, *problem), 4 * y.numel())
                indices = call.result((-(-room // 4),), int32)[: y.numel()].reshape(shape)
            settings = self, address(indices), room, workspace.address, workspace.numel()
            result = call.blend(raw.cudnnReduceTensor, settings, alpha, [x], beta, y)
            return (result, call.leave(indices)) if self._indices else result


def add_tensor(handle: Handle, x: Array[T], out: Array[T], *, alpha: float = 1, beta: float = 1) -> T:
    """out = alpha * x + beta * out, where `x` broadcasts."""
    with Call(handle, "add_tensor", Layout.STRIDED) as call:
        x, out = call.input("x", x), call.input("out", out, written=True)
        require_ndim("out", out, 0, 5)
        return call.blend(raw.cudnnAddTensor, [], alpha, [_broadcast("x", x, out)], beta, out)


def transform_tensor(handle: Handle, x: Array[T], out: Array[T], *, alpha: float = 1, beta: float = 0) -> T:
    """out = alpha * x + beta * out, from one layout to another."""
    with Call(handle, "transform_tensor", Layout.STRIDED) as call:
        x = call.input("x", x)
        out = call.input("out", out, x.shape, written=True)
        return call.blend(raw.cudnnTransformTensor, [], alpha, [x], beta, out)


def scale_tensor(handle: Handle, out: Array[T], alpha: float) -> T:
    with Call(handle, "scale_tensor", Layout.STRIDED) as call:
        out = call.input("out", out, written=True)
        call.launch(raw.cudnnScaleTensor, out, call.factor(alpha, "alpha"))
        return call.leave(out)


def set_tensor(handle: Handle, out: Array[T], value: float) -> T:
    with Call(handle, "set_tensor", Layout.STRIDED) as call:
        out = call.input("out", out, written=True)
        # cuDNN's manual asks for an element of the array's dtype, but for 16 bits it reads a float.
        call.launch(raw.cudnnSetTensor, out, call.factor(value, "value"))
        return call.leave(out)


def _broadcast(name: str, tensor: Tensor, full: Tensor) -> Tensor:
    """`tensor` with as many dimensions as `full`, by NumPy's rule."""
    shape = (1,) * (full.ndim - tensor.ndim) + tensor.shape
    if tensor.ndim > full.ndim or any(size not in (1, n) for size, n in zip(shape, full.shape, strict=True)):
        raise ArgumentError(f"{name} of shape {tensor.shape} does not broadcast to {full.shape}")
    return tensor.view_as(tensor.spec.broadcast(shape))
