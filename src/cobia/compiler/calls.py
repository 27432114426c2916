"""The arguments of a compiled function, as users write and name them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, count, takewhile
from numbers import Number
from typing import Any

from cobia.core import trees
from cobia.core.adapter import adapter_for
from cobia.core.errors import ArgumentTypeError
from cobia.core.layout import Spec


def as_calls(calls: Iterable[Any]) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Each is a tuple of arguments, a dict of keyword arguments, or the only argument."""
    if not isinstance(calls, Iterable) or isinstance(calls, Mapping | str | bytes) or adapter_for(calls):
        raise ArgumentTypeError(f"prepare: expected a list of calls, got {type(calls).__name__}")
    for call in calls:
        yield (
            ((), dict(call)) if isinstance(call, Mapping) else (call if type(call) is tuple else (call,), {})
        )


def describe_call(
    key: tuple[Any, ...], function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Hashable, Hashable, dict[str, list[Hashable]]]:
    """The arguments of `History.note`, from a trace's key, which ends in an entry for each leaf."""
    named = [*zip(positional_names(function), args, strict=False), *kwargs.items()]
    leaves = [(name, x) for name, value in named for x in trees.flatten(value, static_attributes=False)[0]]
    start = len(key) - len(leaves)
    kind, layouts, numbers = list(key[:start]), [], dict[str, list[Hashable]]()
    for (name, leaf), entry in zip(leaves, key[start:], strict=True):
        if isinstance(entry, Spec):
            kind.append((entry.ndim, entry.dtype, entry.device))
            layouts.append(entry)
        elif isinstance(leaf, Number) and not isinstance(leaf, bool):
            numbers.setdefault(name, []).append(entry)
        else:
            kind.append(entry)
    return tuple(kind), tuple(layouts), numbers


def positional_names(function: Callable[..., Any]) -> Iterator[str]:
    names: list[str] = []
    with suppress(TypeError, ValueError):  # Some callables have no signature.
        parameters = inspect.signature(function).parameters.values()
        names = [each.name for each in takewhile(lambda each: each.kind < each.VAR_POSITIONAL, parameters)]
    return chain(names, (f"argument {position}" for position in count(len(names))))
