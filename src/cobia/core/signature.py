"""Which parameters of a public function take arrays, read from its annotations."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from cobia.core.array_types import Array, Operand, RawArray, T
from cobia.core.tensor import Tensor


class ArrayParameter(NamedTuple):
    name: str
    position: int = sys.maxsize  # Beyond any call's arguments if it is keyword-only.
    takes_number: bool = False
    takes_none: bool = False
    is_sequence: bool = False

    @property
    def is_positional(self) -> bool:
        return self.position != sys.maxsize

    @property
    def native_types(self) -> set[type | None]:
        """The types of the values that need no conversion."""
        if self.is_sequence:
            return {None}  # No value's type: its items must be looked at.
        return {Tensor, *(bool, int, float) * self.takes_number, *(NoneType,) * self.takes_none}


def array_parameters(function: Callable[..., Any]) -> list[ArrayParameter]:
    """Raises for an annotation that is missing, or under which an array would go unconverted."""
    hints, found = get_type_hints(function), []
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if name not in hints:
            if (position, name) == (0, "self"):
                continue
            raise TypeError(f"{function.__qualname__}: the parameter {name} has no annotation")
        if not _mentions_array(hints[name]):
            continue
        is_keyword = parameter.kind is parameter.KEYWORD_ONLY
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_variadic or (array := _parse(name, hints[name])) is None:
            raise TypeError(
                f"{function.__qualname__}: cannot convert `{parameter}`. It must be a single parameter of "
                "Array or Operand, perhaps with `| None`, or of Sequence[Array]"
            )
        found.append(array if is_keyword else array._replace(position=position))
    return found


def returns_arrays(function: Callable[..., Any]) -> bool:
    """Whether its results are of its arguments' library, and so can carry that library's gradients."""
    return get_type_hints(function).get("return") not in (Tensor, NoneType)


def _parse(name: str, hint: object) -> ArrayParameter | None:
    if get_origin(hint) is Sequence:
        return ArrayParameter(name, is_sequence=True) if _origin(get_args(hint)[0]) is Array else None
    members = set(map(_origin, get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]))
    if members - {NoneType} not in ({Array}, {Operand}):
        return None
    return ArrayParameter(name, takes_number=Operand in members, takes_none=NoneType in members)


def _origin(hint: object) -> object:
    return get_origin(hint) or hint


def _mentions_array(hint: object) -> bool:
    if _origin(hint) is RawArray:
        return False
    parts = hint if isinstance(hint, list) else get_args(hint)  # A list is a callable's parameters.
    return _origin(hint) in (Array, Operand, T) or any(map(_mentions_array, parts))
