"""Dropout, and the states of its random number generators."""

from __future__ import annotations

from ctypes import c_float, c_size_t, c_ulonglong, c_void_p
from typing import Any

from cobia.core.arguments import as_float, as_int
from cobia.core.arrays import Array, T
from cobia.core.dtypes import uint8
from cobia.core.errors import ArgumentError
from cobia.core.tensor import Tensor
from cobia.cudnn import raw
from cobia.cudnn.typed.call import Call, Handle, Layout
from cobia.cudnn.typed.descriptor import Descriptor, invoke
from cobia.driver import memory


class Dropout(Descriptor):
    """Its generators start from `seed`, or go on from a copy of the `states` that `save` gave."""

    kind = "Dropout"

    def __init__(
        self, handle: Handle, probability: float, *, seed: int = 0, states: Array[Any] | None = None
    ) -> None:
        with Call(handle, "Dropout", Layout.CONTIGUOUS) as call:
            super().__init__()
            probability, seed = as_float(probability, "probability"), as_int(seed, "seed")
            if not 0 <= probability <= 1:
                raise ArgumentError(f"probability must be from 0 to 1, got {probability}")
            if not 0 <= seed < 2**64:
                raise ArgumentError(f"seed must fit in 64 unsigned bits, got {seed}")
            size = call.size(raw.cudnnDropoutGetStatesSize)
            saved = call.optional("states", states, (size,), uint8)
            self._handle = handle
            self._states = call.scratch(size) if saved is None else _copy(call, saved)
            function = raw.cudnnSetDropoutDescriptor if saved is None else raw.cudnnRestoreDropoutDescriptor
            settings = probability, self._states.address, size, seed
            call.locked(lambda pointer: invoke(function, self, pointer, *settings))

    def settings(self) -> dict[str, Any]:
        with self._handle._raw.lock:
            probability, _, seed = invoke(
                raw.cudnnGetDropoutDescriptor, self, self._handle.pointer, c_float, c_void_p, c_ulonglong
            )
        return {"probability": probability, "seed": seed}

    def save(self, handle: Handle) -> Tensor:
        """A copy of the generators' states."""
        with Call(handle, "Dropout.save") as call:
            return _copy(call, call.input("the dropout", self._states, dtype=uint8))

    def forward(self, handle: Handle, x: Array[T], *, out: Array[T] | None = None) -> tuple[T, T]:
        """The result, and the reserve that `backward` needs."""
        with Call(handle, "Dropout.forward", Layout.CONTIGUOUS) as call:
            x = call.input("x", x)
            y, reserve = call.output(out, x.shape), call.result((_reserve_size(call, x),), uint8)
            self._advance_in(call)
            call.launch(raw.cudnnDropoutForward, self, x, y, reserve.address, reserve.numel())
            return call.leave(y), call.leave(reserve)

    def backward(self, handle: Handle, dy: Array[T], reserve: Array[T], *, out: Array[T] | None = None) -> T:
        with Call(handle, "Dropout.backward", Layout.CONTIGUOUS) as call:
            dy = call.input("dy", dy)
            reserve = call.input("reserve", reserve, (_reserve_size(call, dy),), uint8)
            dx = call.output(out, dy.shape)
            call.launch(raw.cudnnDropoutBackward, self, dy, dx, reserve.address, reserve.numel())
            return call.leave(dx)

    def _advance_in(self, call: Call) -> None:
        """cuDNN writes the states through the descriptor, so calls on other streams must wait."""
        call.input("the dropout", self._states, dtype=uint8, written=True)


def _reserve_size(call: Call, x: Tensor) -> int:
    return int(invoke(raw.cudnnDropoutGetReserveSpaceSize, call.describe(x.spec), c_size_t)[0])


def _copy(call: Call, states: Tensor) -> Tensor:
    copy = call.scratch(states.numel())
    with call.launching() as stream:
        memory.copy_on_device(stream.context, copy.address, states.address, states.numel(), stream)
    return copy
