"""Marshalling between the user's arrays and `Tensor`: any supported library's in, the same kind out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar, cast

import numpy as np

from cobia.core.adapter import (
    NATIVE,
    Adapter,
    ExternalAllocator,
    NeedsGradientError,
    adapter_for,
    import_log,
    log_import,
)
from cobia.core.array_types import Array, Operand, RawArray, T
from cobia.core.backend import backend_for
from cobia.core.device import Device
from cobia.core.errors import ArgumentTypeError
from cobia.core.fast_path import Stateful, passed_on, repeatable
from cobia.core.interceptor import current_interceptor
from cobia.core.recording import current_recording
from cobia.core.signature import ArrayParameter, array_parameters, returns_arrays
from cobia.core.tensor import Tensor

__all__ = [
    "Array",
    "Marshaller",
    "Operand",
    "RawArray",
    "Stateful",
    "T",
    "as_number",
    "in_autograd",
    "public",
]

Function = TypeVar("Function", bound=Callable[..., Any])


def as_number(value: object) -> bool | int | float | None:
    """A Python or NumPy scalar as a Python one; None for anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    # A subclass, such as an enum's member, would not spell itself as a number.
    return next((plain(value) for plain in (bool, int, float) if isinstance(value, plain)), None)


class Marshaller:
    """Wraps the arguments of one call, and gives results back as the kind of the first array among them.

    Until the `with` block ends, work goes to the stream and the memory of the first library that has its own.
    """

    __slots__ = ("_allocator", "_lasting", "_originals", "_previous", "_tensors", "adapter")

    def __init__(self, lasting: bool = True) -> None:
        self.adapter: Adapter | None = None
        self._lasting = lasting or current_interceptor.value is not None
        self._allocator: ExternalAllocator | None = None
        self._originals: dict[Tensor, Any] = {}
        self._tensors: dict[int, Tensor] = {}  # By the `id` of their originals.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        allocator, stream = self._allocator, None
        if allocator is not None:
            allocator.end(self._previous)
            stream = allocator.stream
        for tensor in self._originals:  # An array that lives on another stream is handed back to it.
            owner_stream = tensor.buffer.owner_stream
            if (
                owner_stream is not None
                and owner_stream is not stream
                and not (allocator and allocator.capturing)
            ):
                backend = backend_for(tensor.device)
                backend.follow(owner_stream, stream or backend.current_stream())

    def wrap(self, value: Any) -> Tensor | None:
        adapter = adapter_for(value)
        if adapter is None:
            return None
        # An array that is passed twice is one tensor, as it must be for a call in place to be replayed.
        tensor = None if self._lasting else self._tensors.get(id(value))
        if tensor is None:
            tensor = self._tensors[id(value)] = adapter.wrap(value, self._lasting)
        if self._lasting and import_log.value is not None:
            log_import(import_log.value, adapter, value, tensor)
        if (recording := current_recording.value) is not None:
            recording.note_wrapped(value, tensor)
        self._originals[tensor] = value
        if self._allocator is None:
            self.use_library(adapter, tensor.spec.device)
        return tensor

    def require(self, name: str, value: Any) -> Tensor:
        """`wrap`, for an argument that must be an array."""
        if (tensor := self.wrap(value)) is None:
            raise ArgumentTypeError(f"{name} must be an array, got {type(value).__name__}")
        return tensor

    def require_each(self, arrays: Mapping[str, Any]) -> dict[str, Tensor]:
        return {name: self.require(name, array) for name, array in arrays.items()}

    def use_library(self, adapter: Adapter, device: Device) -> None:
        """Go on as if an array of this library's had been wrapped."""
        self.adapter = self.adapter or adapter
        if (allocator := adapter.allocator(device)) is not None:
            self._previous, self._allocator = allocator.begin(), allocator

    def unwrap(self, value: Any) -> Tensor | Any:
        # Under a transform results stay tensors, or it would lose sight of them.
        if not isinstance(value, Tensor) or current_interceptor.value is not None:
            return value
        if value in self._originals:
            return self._originals[value]
        array = (self.adapter or NATIVE).unwrap(value)
        if (recording := current_recording.value) is not None:
            recording.unwrapped[id(array)] = value
        return array


def in_autograd(
    error: NeedsGradientError, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Make the call that raised `error` again, as a part of the library's autograd."""
    if (
        current_interceptor.value is not None
        or (result := error.retry(function, args, kwargs)) is NotImplemented
    ):
        raise error
    return result


def public(function: Function, name: str | None = None) -> Function:
    """Open a function on tensors to users: it takes any arrays, its errors carry its name, and it is
    `repeatable`."""
    if name is not None:  # For functions that a factory makes.
        function.__name__ = function.__qualname__ = name
    # The first call fills these in. Resolving every function's annotations would slow `import cobia`.
    parameters: list[ArrayParameter] = []
    native: dict[str, set[type | None]] = {}  # The types that each can be handed as they are.
    native_at: list[set[type | None] | None] | None = None  # The same, by position.
    gives_arrays = False
    numbers = passed_on(function)
    # For calls on other arrays that cannot be replayed as a whole.
    on_tensors = repeatable(function, numbers=numbers)

    def resolve() -> list[set[type | None] | None]:
        nonlocal parameters, native, native_at, gives_arrays
        parameters, gives_arrays = array_parameters(function), returns_arrays(function)
        native = {each.name: each.native_types for each in parameters}
        positional = {each.position: each.native_types for each in parameters if each.is_positional}
        native_at = [*map(positional.get, range(max(positional, default=-1) + 1))]  # Last, for other threads.
        return native_at

    def call_marshalled(args: list[Any], kwargs: dict[str, Any]) -> Any:
        with Marshaller(lasting=False) as marshaller:
            for parameter in parameters:
                name, position = parameter.name, parameter.position
                if position < len(args):
                    args[position] = _convert(marshaller, parameter, args[position])
                elif name in kwargs:
                    kwargs[name] = _convert(marshaller, parameter, kwargs[name])
            return _unwrap(marshaller, on_tensors(*args, **kwargs))

    def on_any_arrays(*args: Any, **kwargs: Any) -> Any:
        types_at = resolve() if native_at is None else native_at
        try:
            for value, types in zip(args, types_at):  # noqa: B905  A keyword would double its time.
                if types and type(value) not in types:
                    return call_marshalled([*args], {**kwargs})
            for name in kwargs:
                if name in native and type(kwargs[name]) not in native[name]:
                    return call_marshalled([*args], {**kwargs})
            return function(*args, **kwargs)
        except NeedsGradientError as error:
            if not gives_arrays:
                raise
            needs = error.with_traceback(None)
        return in_autograd(needs, wrapper, args, kwargs)

    wrapper = functools.wraps(function)(repeatable(on_any_arrays, function.__name__, numbers))
    return cast(Function, wrapper)


def _unwrap(marshaller: Marshaller, result: Any) -> Any:
    if not isinstance(result, tuple):
        return marshaller.unwrap(result)
    return getattr(result, "_make", tuple)(map(marshaller.unwrap, result))  # A named tuple keeps its names.


def _convert(marshaller: Marshaller, parameter: ArrayParameter, value: Any) -> Any:
    if parameter.is_sequence:
        if not isinstance(value, list | tuple):
            raise ArgumentTypeError(
                f"{parameter.name} must be a list or tuple of arrays, got {type(value).__name__}"
            )
        return [marshaller.require(f"each of {parameter.name}", item) for item in value]
    if (tensor := marshaller.wrap(value)) is not None or (value is None and parameter.takes_none):
        return tensor
    if parameter.takes_number and (number := as_number(value)) is not None:
        return number
    expected = "an array or a number" if parameter.takes_number else "an array"
    raise ArgumentTypeError(f"{parameter.name} must be {expected}, got {type(value).__name__}")
