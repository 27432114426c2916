"""What flows along a graph's edges: tensors on the device, and values that are known on the host."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from functools import cached_property
from typing import TypeAlias, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from cobia.core import dtypes, host
from cobia.core.buffer import Buffer
from cobia.core.device import CPU, Device
from cobia.core.dtypes import DType, as_dtype
from cobia.core.errors import ArgumentTypeError
from cobia.core.host import NDArray
from cobia.core.interceptor import current_interceptor
from cobia.core.layout import Shape, Spec, dense
from cobia.core.tensor import Tensor

Array = TypeVar("Array", Tensor, NDArray)

# By their contents, so that the traces of a model share each small constant and what is folded from it.
_constants: WeakValueDictionary[Hashable, Buffer] = WeakValueDictionary()


class Known:
    """A constant, a size, a value that was read back, or one that follows from those."""

    weight: Tensor | None = None  # Its copy on the device, if it is too large to compute with on the host.

    def __init__(self, array: NDArray, *, is_stored: bool = False) -> None:
        self.array, self.is_stored = array, is_stored
        self.shape: Shape = array.shape
        self.dtype = as_dtype(array.dtype)
        self._placed: dict[tuple[Device, DType], Tensor] = {}

    @cached_property
    def on_host(self) -> Tensor:
        return host.from_numpy(self.array)

    @property
    def spec(self) -> Spec:
        return dense(self.shape, self.dtype, CPU)

    @cached_property
    def _distinct(self) -> NDArray:
        return _distinct_part(self.array)

    @cached_property
    def key(self) -> Hashable:
        stored = self._distinct
        return self.shape, stored.shape, self.dtype, hashlib.sha256(stored.tobytes()).digest()

    @cached_property
    def magnitude(self) -> float:
        """The largest of its finite values, without the sign."""
        sizes = np.abs(self._distinct)
        return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))

    def on(self, device: Device, dtype: DType | None = None) -> Tensor:
        if self.weight is not None and self.weight.device is device:
            return self.weight.to(dtype or self.weight.dtype)
        dtype = dtype or self.dtype
        if (tensor := self._placed.get((device, dtype))) is None:
            stored = self._distinct
            if (buffer := _constants.get(key := (self.key, device, dtype))) is None:
                buffer = _constants[key] = upload(stored.astype(dtype.numpy, order="C"), device).buffer
                buffer.constant = True
            whole = Tensor(buffer, buffer.address, dense(stored.shape, dtype, device))
            tensor = self._placed[device, dtype] = whole.expand(self.shape)
        return tensor


Value: TypeAlias = Tensor | Known | list[Tensor] | None  # The last two are a sequence and an empty optional.


def constant(array: NDArray, like: Tensor, dtype: DType | None = None) -> Tensor:
    """A table that a rule has worked out, on the device of `like`."""
    return Known(np.asarray(array)).on(like.device, dtype)


def placed(value: Value, device: Device) -> Tensor:
    if value is None or isinstance(value, list):
        raise ArgumentTypeError(f"expected a tensor, got {'nothing' if value is None else 'a sequence'}")
    return value.on(device) if isinstance(value, Known) else value


def read_back(value: Value) -> Value:
    return Known(np.array(value.numpy())) if isinstance(value, Tensor) else value


def upload(array: NDArray, device: Device) -> Tensor:
    """Of a contiguous array. It travels as bytes, since in a file it may have any alignment."""
    if device is CPU:
        return host.from_numpy(array)
    with current_interceptor.override(None):
        data = host.from_numpy(array.reshape(-1).view(dtypes.uint8.numpy)).to(device)
    return Tensor(data.buffer, data.address, dense(array.shape, as_dtype(array.dtype), device))


def without_repeats(array: Array) -> Array:
    """With one element along each dimension that is broadcast."""
    repeats = [size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return array[tuple(slice(1 if each else None) for each in repeats)] if any(repeats) else array


def _distinct_part(array: NDArray) -> NDArray:
    """The same, and also where a mask only happens to repeat, as one that an exporter has folded does."""
    array = without_repeats(array)
    for dim in range(array.ndim if array.dtype == bool and array.size else 0):
        first = array.take([0], dim)
        array = first if np.all(array == first) else array
    return array
