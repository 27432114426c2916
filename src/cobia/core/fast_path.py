"""A repeated eager call, with no checks, views, Ops or marshalling on the way.

What a function on arrays launches depends only on the options, the arrays' layouts and the other arguments'
values. So when a call comes a second time it is recorded, and later ones replay that. A number that only
becomes a kernel's parameter counts as an array: see `passes_on`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar, cast

from cobia.core.adapter import ADAPTERS, external_allocator
from cobia.core.device import CPU, Device
from cobia.core.dispatch import fast_paths
from cobia.core.dtypes import DType
from cobia.core.errors import Error
from cobia.core.interceptor import current_interceptor
from cobia.core.options import current_options
from cobia.core.recording import Recording, current_recording
from cobia.core.replay import MISS, Replay, replay_of
from cobia.core.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN = frozenset([type(None), int, str, DType, Device, type(...)])  # Equal ones act alike.
_ANY = {int: object(), float: object()}  # In a key, for a number that may have any value.
_MOST_RECORDINGS = 4  # For one key. They differ in how the arrays share memory.
_MOST_TOKENS = 512  # A longer key spells out data, or a list that holds itself.


class Stateful:
    """An object whose attributes are tensors and plain values. They count as arguments of its methods."""


class _Entry:
    __slots__ = ("misses", "replays")

    def __init__(self) -> None:
        self.misses = 0
        self.replays: tuple[Replay, ...] = ()


def passes_on(*kinds: type) -> Callable[[Function], Function]:
    """Marks a function that gives each positional number of these types to a `Formula`, whatever its value.

    On a GPU, in a call with no keywords, one replay then serves every float, or every int that fits in int64.
    """

    def mark(function: Function) -> Function:
        vars(function)["passed_on"] = kinds
        return function

    return mark


def passed_on(function: Callable[..., Any]) -> tuple[type, ...]:
    return getattr(function, "passed_on", ())


def repeatable(function: Function, name: str | None = None, numbers: tuple[type, ...] = ()) -> Function:
    """Give a fast path to a function on tensors, and perhaps a name to its errors. `public` does so.

    All that it does must follow from its arguments and pass through dispatch, or it must call `unrepeatable`.
    numbers: the types that it `passes_on`.
    """

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            external = external_allocator.value
            if (
                current_interceptor.value is not None
                or current_recording.value is not None
                or (external is not None and external.capturing)
            ):
                return function(*args, **kwargs)
            tokens: list[Any] = [function, current_options.value, external is None]
            arrays: list[Any] = []
            values = args
            if kwargs:
                tokens += kwargs
                tokens.append(dict)  # It ends their names.
                values += tuple(kwargs.values())
            for value in values:  # The usual cases of `_describe`, with no call.
                kind = type(value)
                if kind is Tensor:
                    tokens.append(value.spec)
                    arrays.append(value)
                elif kind in numbers and not kwargs and _is_operand(value, args):
                    tokens.append(_ANY[kind])
                    arrays.append(value)
                elif kind in _PLAIN:
                    tokens.append(value)
                elif not _describe((value,), tokens, arrays):
                    return function(*args, **kwargs)
            key = tuple(tokens)
            entry = fast_paths.get(key)
            if entry is None:
                fast_paths.put(key, _Entry())
                return function(*args, **kwargs)
            for replay in entry.replays:
                if (result := replay(*arrays)) is not MISS:
                    return result
            return _record(entry, arrays, functools.partial(function, *args, **kwargs))
        except Error as error:
            error.op = name or error.op
            raise

    return cast(Function, wrapper)


def _is_operand(number: Any, args: tuple[Any, ...]) -> bool:
    """Whether `number_operand` will take it. The CPU's plans hold their numbers."""
    tensor = args[0] if type(args[0]) is Tensor else args[-1]
    is_on_gpu = type(tensor) is Tensor and tensor.spec.device is not CPU
    return is_on_gpu and (type(number) is float or number.bit_length() < 64)


def _describe(values: Iterable[Any], tokens: list[Any], arrays: list[Any]) -> bool:
    """Add to the key, and to the arrays: a tensor, or another library's array with its address.

    False if there can be no key.
    """
    for value in values:
        kind = type(value)
        if kind is Tensor:
            tokens.append(value.spec)
            arrays.append(value)
        elif kind in _PLAIN:
            tokens.append(value)
        elif kind is float:  # The two zeros are equal, and NaN is not.
            tokens += kind, value if value and value == value else str(value)
        elif kind is bool:
            tokens += kind, value
        elif (adapter := ADAPTERS.get(kind)) is not None:
            if (seen := adapter.peek(value)) is None:
                return False
            tokens += kind, seen[0]
            arrays.append((value, seen[1]))
        else:
            items: Collection[Any]
            if kind is list or isinstance(value, tuple):
                items = value
            elif kind is slice:
                items = value.start, value.stop, value.step
            elif isinstance(value, Stateful):
                items = vars(value).values()
            else:
                return False
            tokens += kind, len(items)
            if len(tokens) + len(items) > _MOST_TOKENS or not _describe(items, tokens, arrays):
                return False
    return True


def _record(entry: _Entry, seen: list[Any], run: Callable[[], Any]) -> Any:
    if entry.misses >= _MOST_RECORDINGS:
        return run()
    entry.misses += 1
    arrays = [each[0] if type(each) is tuple else each for each in seen]
    adapters = {ADAPTERS[type(each[0])] if type(each) is tuple else None for each in seen} or {None}
    if len(adapters) > 1:
        return run()
    recording = Recording(arrays)
    result = current_recording.call_with(recording, run)
    if recording.is_repeatable and (replay := replay_of(recording, result, *adapters)):
        entry.replays += (replay,)
    return result
