"""Where a kernel's parameters lie, given its constants. It is worked out once, for launches of any size."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from cobia.core.dtypes import DType
from cobia.cuda.plan import declarations
from cobia.cuda.plan.commands import KernelError
from cobia.cuda.plan.declarations import POINTER, Field, Struct

Constant: TypeAlias = bool | int | DType | Sequence[int] | Sequence[str]
Flatten = Callable[[Any, list[Any]], None]  # Checks a value's form, and appends its leaves.

INDEX = "n"  # In place of the format of `Index`, until its width is known.
_FORMATS = {
    "Index": INDEX, POINTER: "q", "bool": "?", "unsigned char": "B", "uint8": "B", "int8": "b", "int16": "h",
    "int": "i", "int32": "i", "long long": "q", "int64": "q", "unsigned long long": "Q", "float": "f",
    "float32": "f", "double": "d", "float64": "d",
}  # fmt: skip
_CODES = frozenset(_FORMATS.values())


class Leaf(NamedTuple):
    """A number, a pointer, a tensor map or a union."""

    path: str
    kind: str
    code: str  # For `struct`.
    formats: int = 0  # How many of the layout's it takes to reach its end.
    usual: type | None = None  # Of the values that are packed as they are.
    members: Mapping[str, Leaf] | None = None


class Layout:
    def __init__(self, kernel: str, constants: Mapping[str, Constant]) -> None:
        self.kernel, self._constants = kernel, constants
        self.formats: list[str] = []  # For `struct`, which aligns as C does. "0q" only aligns.
        self.leaves: list[Leaf] = []
        self.sizes: list[int] = []  # The positions of the leaves that decide how wide `Index` must be.
        self.flatten = self._fields(kernel, declarations.parameters(kernel))

    def _fields(self, path: str, fields: Sequence[Field]) -> Flatten:
        parts = {name: self._of(f"{path}.{name}", kind, sizes) for name, kind, sizes in fields}

        def flatten(given: Any, values: list[Any]) -> None:
            if not isinstance(given, dict) or given.keys() != parts.keys():
                found = ", ".join(given) if isinstance(given, dict) else repr(given)
                raise KernelError(f"{path} has the fields {', '.join(parts)}, but was given {found}")
            for name, part in parts.items():
                if part:
                    part(given[name], values)
                else:
                    values.append(given[name])

        return flatten

    def _of(self, path: str, kind: str, sizes: tuple[str, ...]) -> Flatten | None:
        """None for a leaf."""
        if sizes:
            return self._array(path, kind, sizes)
        if kind == "TensorMap":  # The driver's launch puts it in.
            self._add(Leaf(path, kind, "0s"))
        elif kind in _FORMATS:
            self._add(_scalar(path, kind))
        elif isinstance(dtype := self._constants.get(kind.removeprefix("Wide<").removesuffix(">")), DType):
            self._add(_scalar(path, (dtype.accumulator if kind.startswith("Wide<") else dtype).name))
        elif isinstance(definition := declarations.definition(self.kernel, kind), Field):
            return self._of(path, definition.type, definition.sizes)
        elif definition.is_union:
            members = {name: _scalar(f"{path}.{name}", kind) for name, kind, _ in definition.fields}
            widest = max((member.code for member in members.values()), key=struct.calcsize)
            self.formats.append(f"0{widest}")
            self._add(Leaf(path, kind, f"{struct.calcsize(widest)}s", members=members))
        else:
            return (self._divisor if kind == "Divisor" else self._struct)(path, definition)
        return None

    def _array(self, path: str, kind: str, sizes: tuple[str, ...]) -> Flatten:
        size = sum(self._integer(path, term.strip()) for term in sizes[0].split("+"))
        element, *_ = [self._of(path, kind, sizes[1:]) for _ in range(size)] or [None]

        def flatten(given: Any, values: list[Any]) -> None:
            if not isinstance(given, list | tuple | range) or len(given) != size:
                raise KernelError(f"{path} has {size} elements, but was given {given!r}")
            if element is None:
                values += given
            else:
                for each in given:
                    element(each, values)

        return flatten

    def _struct(self, path: str, definition: Struct) -> Flatten:
        start = len(self.formats)
        self.formats.append("")
        flatten = self._fields(path, definition.fields)
        members = {*filter(_CODES.__contains__, "".join(self.formats[start:]))}
        members.add({1: "B", 8: "q"}[definition.alignment])
        self.formats[start] = alignment = "".join(f"0{code}" for code in members)
        self.formats.append(alignment)
        return flatten

    def _divisor(self, path: str, definition: Struct) -> Flatten:
        first, fields = len(self.leaves), self._struct(path, definition)
        assert [field.name for field in definition.fields] == ["value", "multiplier", "shift"]
        self.sizes.remove(first + 1)  # The multiplier has 32 bits, and is no size.

        def flatten(given: Any, values: list[Any]) -> None:
            if isinstance(given, int):
                values += _magic_numbers(given)
            else:
                fields(given, values)

        return flatten

    def _add(self, leaf: Leaf) -> None:
        self.sizes += [len(self.leaves)] * (leaf.code == INDEX)
        self.formats.append(leaf.code)
        self.leaves.append(leaf._replace(formats=len(self.formats)))

    def _integer(self, path: str, term: str) -> int:
        value = int(term) if term.isdecimal() else self._constants.get(term)
        if not isinstance(value, int):
            raise KernelError(f"the size of {path} needs {term}, which is not among the plan's constants")
        return value


def _scalar(path: str, kind: str) -> Leaf:
    is_integer = kind != POINTER and _FORMATS[kind] not in "fd"
    return Leaf(path, kind, _FORMATS[kind], usual=int if is_integer else None)


@lru_cache(1024)
def _magic_numbers(divisor: int) -> tuple[int, int, int]:
    """Granlund and Montgomery's division: n // d == (n * multiplier // 2**32 + n) >> shift, for n < 2**31."""
    value = max(divisor, 1)
    shift = (value - 1).bit_length()
    multiplier = (1 << 32) * ((1 << shift) - value) // value + 1
    return value, ctypes.c_int32(multiplier).value, shift
