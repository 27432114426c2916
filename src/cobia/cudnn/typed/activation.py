"""Activations."""

from __future__ import annotations

from ctypes import c_double
from typing import Any

from cobia.core.arguments import as_float
from cobia.core.arrays import Array, T
from cobia.cudnn import raw
from cobia.cudnn.enums import ActivationMode
from cobia.cudnn.typed.call import Call, Handle
from cobia.cudnn.typed.descriptor import Descriptor, invoke


class Activation(Descriptor):
    """`coefficient` is the clipped ReLU's ceiling or the ELU's alpha. Swish is x * sigmoid(swish_beta x)."""

    kind = "Activation"

    def __init__(
        self,
        mode: ActivationMode | str,
        *,
        coefficient: float = 1.0,
        swish_beta: float = 1.0,
        propagate_nan: bool = True,
    ) -> None:
        super().__init__()
        self._mode, coefficient = ActivationMode.of(mode), as_float(coefficient, "coefficient")
        invoke(raw.cudnnSetActivationDescriptor, self, self._mode, bool(propagate_nan), coefficient)
        invoke(raw.cudnnSetActivationDescriptorSwishBeta, self, as_float(swish_beta, "swish_beta"))

    def settings(self) -> dict[str, Any]:
        mode, nan, coefficient = invoke(
            raw.cudnnGetActivationDescriptor, self, ActivationMode, bool, c_double
        )
        (beta,) = invoke(raw.cudnnGetActivationDescriptorSwishBeta, self, c_double)
        return {"mode": mode, "coefficient": coefficient, "swish_beta": beta, "propagate_nan": nan}

    def forward(
        self, handle: Handle, x: Array[T], *, alpha: float = 1, beta: float = 0, out: Array[T] | None = None
    ) -> T:
        """`out` may be `x`."""
        with Call(handle, "Activation.forward") as call:
            x = call.input("x", x)
            y = call.output(out, x.shape, beta, may_be=x)
            return call.blend(raw.cudnnActivationForward, [self], alpha, [x], beta, y)

    def backward(
        self,
        handle: Handle,
        y: Array[T],
        dy: Array[T],
        x: Array[T],
        *,
        alpha: float = 1,
        beta: float = 0,
        out: Array[T] | None = None,
    ) -> T:
        """`out` may be `dy`."""
        with Call(handle, "Activation.backward") as call:
            y = call.input("y", y)
            dy, x = call.input("dy", dy, y.shape), call.input("x", x, y.shape)
            dx = call.output(out, x.shape, beta, may_be=dy)
            return call.blend(raw.cudnnActivationBackward, [self], alpha, [y, dy, x], beta, dx)
