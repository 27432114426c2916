"""The border between the user's arrays and `Tensor`: any supported library's in, the same kind out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self, TypeVar, cast

import numpy as np

from cobia.core import dispatch, shortcuts
from cobia.core.adapter import ADAPTERS, NATIVE, Adapter, Lender, NeedsGradientError, adapter_for
from cobia.core.array_types import Array, Operand, RawArray, T
from cobia.core.backend import backend_for
from cobia.core.device import Device
from cobia.core.errors import ArgumentTypeError, Error
from cobia.core.options import call_with, state
from cobia.core.signature import ArrayParameter, array_parameters, returns_arrays
from cobia.core.tensor import Tensor

__all__ = ["Array", "Border", "Operand", "RawArray", "T", "as_number", "in_autograd", "public"]

Function = TypeVar("Function", bound=Callable[..., Any])


def as_number(value: object) -> bool | int | float | None:
    """A Python or NumPy scalar as a Python one; None for anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    # A subclass, such as an enum's member, would not spell itself as a number.
    return next((plain(value) for plain in (bool, int, float) if isinstance(value, plain)), None)


class Border:
    """Wraps the arguments of one call, and gives results back as the kind of the first array among them.

    Until the `with` block ends, work goes to the stream and the memory of the first library that has its own.
    """

    __slots__ = ("_lasting", "_lender", "_originals", "_previous", "adapter")

    def __init__(self, lasting: bool = True) -> None:
        self.adapter: Adapter | None = None
        self._lasting = lasting or state.interceptor is not None
        self._lender: Lender | None = None
        self._originals: dict[Tensor, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        lender, stream = self._lender, None
        if lender is not None:
            lender.end(self._previous)
            stream = lender.stream
        for tensor in self._originals:  # An array that lives on another stream is handed back to it.
            home = tensor.buffer.home
            if home is not None and home is not stream and not (lender and lender.capturing):
                backend = backend_for(tensor.device)
                backend.follow(home, stream or backend.current_stream())

    @property
    def tensors(self) -> list[Tensor]:
        """Those that have entered."""
        return list(self._originals)

    def enter(self, value: Any) -> Tensor | None:
        adapter = adapter_for(value)
        if adapter is None:
            return None
        tensor = adapter.wrap(value, self._lasting)
        self._originals[tensor] = value
        if self._lender is None:
            self.visit(adapter, tensor.spec.device)
        return tensor

    def require(self, name: str, value: Any) -> Tensor:
        """`enter`, for an argument that must be an array."""
        if (tensor := self.enter(value)) is None:
            raise ArgumentTypeError(f"{name} must be an array, got {type(value).__name__}")
        return tensor

    def require_each(self, arrays: Mapping[str, Any]) -> dict[str, Tensor]:
        return {name: self.require(name, array) for name, array in arrays.items()}

    def visit(self, adapter: Adapter, device: Device) -> None:
        """Go on as if an array of this library's had entered."""
        self.adapter = self.adapter or adapter
        if (lender := adapter.lender(device)) is not None:
            self._previous, self._lender = lender.begin(), lender

    def leave(self, value: Any) -> Tensor | Any:
        # Under a transform results stay tensors, or it would lose sight of them.
        if not isinstance(value, Tensor) or state.interceptor is not None:
            return value
        if value in self._originals:
            return self._originals[value]
        return (self.adapter or NATIVE).unwrap(value)


def in_autograd(
    error: NeedsGradientError, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Make the call that raised `error` again, as a part of the library's autograd."""
    if state.interceptor is not None or (result := error.retry(function, args, kwargs)) is NotImplemented:
        raise error
    return result


def public(function: Function, name: str | None = None) -> Function:
    """Open a function on tensors to users: it takes any arrays, and its errors carry its name."""
    if name is not None:  # For functions that a factory makes.
        function.__name__ = function.__qualname__ = name
    # The first call fills these in. Resolving every function's annotations would slow `import cobia`.
    parameters: list[ArrayParameter] = []
    native: dict[str, set[type | None]] = {}  # The types that each can be handed as they are.
    native_at: list[set[type | None] | None] | None = None  # The same, by position.
    gives_arrays = False

    def resolve_and_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal parameters, native, native_at, gives_arrays
        parameters, gives_arrays = array_parameters(function), returns_arrays(function)
        native = {each.name: each.native_types for each in parameters}
        positional = {each.position: each.native_types for each in parameters if each.is_positional}
        native_at = [*map(positional.get, range(max(positional, default=-1) + 1))]  # Last, for other threads.
        return wrapper(*args, **kwargs)

    def call_across_border(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        adapter = ADAPTERS.get(type(args[0])) if args and state.interceptor is None else None
        if adapter and (seen := shortcuts.describe(adapter, (*args, *kwargs.values()))):
            key, addresses = (function, state.options, seen[0], *kwargs), seen[1]
            shortcut = dispatch.shortcuts.get(key)
            if shortcut and (result := shortcuts.take(shortcut, adapter, addresses)) is not None:
                return result
            if key not in dispatch.shortcuts:
                return call_and_learn(key, addresses, args, kwargs)
        with Border(lasting=False) as border:
            return _leave(border, call_inside(border, [*args], {**kwargs}))

    def call_and_learn(
        key: Hashable, addresses: list[int], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        launches: list[Any] = []
        with Border(lasting=False) as border:
            result = call_with("launches", launches, call_inside, border, [*args], {**kwargs})
            if not dispatch.is_in_foreign_capture():  # There it may have gone without tuning.
                dispatch.shortcuts.put(key, shortcuts.learn(addresses, border.tensors, launches, result))
            return _leave(border, result)

    def call_inside(border: Border, args: list[Any], kwargs: dict[str, Any]) -> Any:
        for parameter in parameters:
            name, position = parameter.name, parameter.position
            if position < len(args):
                args[position] = _convert(border, parameter, args[position])
            elif name in kwargs:
                kwargs[name] = _convert(border, parameter, kwargs[name])
        return function(*args, **kwargs)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if native_at is None:
            return resolve_and_call(args, kwargs)
        try:
            try:
                for value, types in zip(args, native_at):  # noqa: B905  A keyword would double its time.
                    if types and type(value) not in types:
                        return call_across_border(args, kwargs)
                if not kwargs:
                    return function(*args)
                for name in kwargs:
                    if name in native and type(kwargs[name]) not in native[name]:
                        return call_across_border(args, kwargs)
                return function(*args, **kwargs)
            except NeedsGradientError as error:
                if not gives_arrays:
                    raise
                needs = error.with_traceback(None)
            return in_autograd(needs, wrapper, args, kwargs)
        except Error as error:
            error.op = function.__name__
            raise

    return cast(Function, wrapper)


def _leave(border: Border, result: Any) -> Any:
    if not isinstance(result, tuple):
        return border.leave(result)
    return getattr(result, "_make", tuple)(map(border.leave, result))  # A named tuple keeps its names.


def _convert(border: Border, parameter: ArrayParameter, value: Any) -> Any:
    if parameter.is_sequence:
        if not isinstance(value, list | tuple):
            raise ArgumentTypeError(
                f"{parameter.name} must be a list or tuple of arrays, got {type(value).__name__}"
            )
        return [border.require(f"each of {parameter.name}", item) for item in value]
    if (tensor := border.enter(value)) is not None or (value is None and parameter.takes_none):
        return tensor
    if parameter.takes_number and (number := as_number(value)) is not None:
        return number
    expected = "an array or a number" if parameter.takes_number else "an array"
    raise ArgumentTypeError(f"{parameter.name} must be {expected}, got {type(value).__name__}")
