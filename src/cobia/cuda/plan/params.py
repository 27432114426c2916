"""Packing a kernel's parameters by name, as its source declares them. Any mismatch is an error."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from cobia.core.dtypes import DType
from cobia.core.layout import Spec
from cobia.core.plan import NULL, WORKSPACE, Pointer
from cobia.cuda.plan import declarations
from cobia.cuda.plan.commands import KernelError
from cobia.cuda.plan.declarations import POINTER, Field, Struct
from cobia.driver.allocator import ALIGNMENT
from cobia.driver.tensor_map import TensorMap


@dataclass(frozen=True)
class View:
    """An array that a kernel addresses. Its spec tells how far the kernel's `Index` must reach."""

    pointer: Pointer
    spec: Spec


def views(operands: Iterable[Spec]) -> list[View]:
    """Of a plan's bases, in their order."""
    return [View(Pointer(base), spec) for base, spec in enumerate(operands)]


def named(operands: Sequence[Spec], names: str) -> dict[str, View]:
    """For a kernel that takes the first of a plan's bases in their order, under these names."""
    return dict(zip(names.split(), views(operands)[: len(names.split())], strict=True))


def temporary(spec: Spec, offset: int = 0) -> View:
    return View(Pointer(WORKSPACE, offset), spec)


def workspace_layout(sizes: Iterable[int]) -> tuple[list[int], int]:
    """The offsets of arrays of so many bytes, each aligned as an allocation; and their end."""
    *offsets, end = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
    return offsets, end


@dataclass(frozen=True)
class IsReadOnly:
    """For a flag that is 0, and becomes 1 in a CUDA graph in which nothing writes this operand."""

    view: View


@dataclass(frozen=True)
class MapOf:
    """For a `TensorMap`, which is in the last parameter. The kernel takes its array as an operand too."""

    view: View
    tensor_map: TensorMap


class BadIndexReport:
    """For the pointer through which a kernel reports an index that is out of range."""


Constant: TypeAlias = bool | int | DType | Sequence[int] | Sequence[str]
# A struct takes a mapping, an array a sequence, a `Divisor` an int, and a pointer a `View` or None.
# A `Pointer` is for a 64-bit integer that is passed as an operand, so that commands can share their call.
_Address: TypeAlias = View | Pointer | IsReadOnly | MapOf | BadIndexReport | None
Value: TypeAlias = "float | _Address | Sequence[Value] | Mapping[str, Value]"
Params: TypeAlias = Mapping[str, Value]

_INDEX = "n"  # In place of the format of `Index`, until its width is known.
_FORMATS = {
    "Index": _INDEX, POINTER: "q", "bool": "?", "unsigned char": "B", "uint8": "B", "int8": "b", "int16": "h",
    "int": "i", "int32": "i", "long long": "q", "int64": "q", "unsigned long long": "Q", "float": "f",
    "float32": "f", "double": "d", "float64": "d",
}  # fmt: skip


class Packed(NamedTuple):
    """As `KernelLaunch` has them."""

    scalars: bytes
    bad_index_at: int | None
    read_only_flags: tuple[tuple[int, int], ...]
    tensor_maps: tuple[tuple[int, TensorMap], ...]


class Arguments:
    """The values of one launch, in the order of the kernel's fields."""

    def __init__(self, kernel: str, constants: Mapping[str, Constant], params: Params) -> None:
        self.operands: list[Pointer] = []
        self.specs: list[Spec] = []
        self.largest = 0  # Of the values that `Index` must hold.
        self._kernel, self._constants = kernel, constants
        self._formats: list[str] = []  # For `struct`, which aligns as C does. "0q" only aligns.
        self._values: list[float] = []
        self._filled_later: list[tuple[int, IsReadOnly | BadIndexReport]] = []  # By position in `_formats`.
        self._maps: list[tuple[int, TensorMap]] = []
        self._add_fields(kernel, declarations.parameters(kernel), params)

    def pack(self, *, wide: bool) -> Packed:
        def layout(count: int | None = None) -> str:
            return "".join(self._formats[:count]).replace(_INDEX, "q" if wide else "i")

        start, bad_index_at, flags = 8 * len(self.operands), None, []
        for position, value in self._filled_later:
            at = struct.calcsize(layout(position + 1)) - start
            if isinstance(value, IsReadOnly):
                flags.append((self.operands.index(value.view.pointer), at - (8 if wide else 4)))
            else:
                bad_index_at = at - 8
        try:
            scalars = struct.pack(layout(), *self._values)[start:]
        except struct.error as error:
            raise KernelError(f"a parameter of {self._kernel} does not fit its type: {error}") from None
        return Packed(scalars, bad_index_at, tuple(flags), tuple(self._maps))

    def _add_fields(self, path: str, fields: Sequence[Field], given: Value) -> None:
        names = [field.name for field in fields]
        if not isinstance(given, Mapping) or given.keys() != set(names):
            found = ", ".join(given) if isinstance(given, Mapping) else repr(given)
            raise KernelError(f"{path} has the fields {', '.join(names)}, but was given {found}")
        for name, kind, sizes in fields:
            self._add(f"{path}.{name}", kind, sizes, given[name])

    def _add(self, path: str, kind: str, sizes: tuple[str, ...], value: Value) -> None:
        if sizes:
            size = sum(self._integer(path, term.strip()) for term in sizes[0].split("+"))
            if not isinstance(value, Sequence) or len(value) != size:
                raise KernelError(f"{path} has {size} elements, but was given {value!r}")
            for each in value:
                self._add(path, kind, sizes[1:], each)
        elif kind == "TensorMap" and isinstance(value, MapOf):
            self._maps.append((self.operands.index(value.view.pointer), value.tensor_map))
        elif kind in _FORMATS:
            self._add_scalar(path, kind, value)
        elif isinstance(dtype := self._constants.get(kind.removeprefix("Wide<").removesuffix(">")), DType):
            self._add(path, (dtype.accumulator if kind.startswith("Wide<") else dtype).name, (), value)
        elif isinstance(definition := declarations.definition(self._kernel, kind), Field):
            self._add(path, definition.type, definition.sizes, value)
        elif kind == "Divisor" and isinstance(value, int):
            largest = max(self.largest, value)  # The multiplier is 32 bits, and no size.
            self._add_struct(path, definition, _magic_numbers(value))
            self.largest = largest
        elif definition.is_union:
            self._add_union(path, definition, value)
        else:
            self._add_struct(path, definition, value)

    def _add_struct(self, path: str, definition: Struct, value: Value) -> None:
        start = len(self._formats)
        self._formats.append("")
        self._add_fields(path, definition.fields, value)
        members = {*"".join(self._formats[start:]), {1: "B", 8: "q"}[definition.alignment]} - {"0"}
        self._formats[start] = alignment = "".join(f"0{code}" for code in members)
        self._formats.append(alignment)

    def _add_union(self, path: str, definition: Struct, value: Value) -> None:
        chosen = [field for field in definition.fields if isinstance(value, Mapping) and field.name in value]
        if len(chosen) != 1:
            raise KernelError(f"{path} takes one of its members by name, but was given {value!r}")
        alignment = "".join(f"0{_FORMATS[field.type]}" for field in definition.fields)  # And so its size.
        self._formats.append(alignment)
        self._add_fields(path, chosen, value)
        self._formats.append(alignment)

    def _add_scalar(self, path: str, kind: str, value: Value) -> None:
        code, number = _FORMATS[kind], 0.0 if kind.startswith(("float", "double")) else 0
        if (kind == POINTER and isinstance(value, View | None)) or (
            code == "q" and isinstance(value, Pointer)
        ):
            if len(self._values) != len(self.operands):
                raise KernelError(f"{path} is an operand, and must come before all other parameters")
            self.operands.append(value.pointer if isinstance(value, View) else value or Pointer(NULL))
            self.specs += [value.spec] if isinstance(value, View) else []
        elif (kind == POINTER and isinstance(value, BadIndexReport)) or (
            code == _INDEX and isinstance(value, IsReadOnly)
        ):
            self._filled_later.append((len(self._formats), value))
        elif code in "fd" and isinstance(value, int | float):
            number = ctypes.c_float(value).value if code == "f" else value  # It overflows to infinity.
        elif kind != POINTER and isinstance(value, int):
            number, self.largest = value, max(self.largest, abs(value) * (code == _INDEX))
        else:
            raise KernelError(
                f"{path} is {'a pointer' if kind == POINTER else kind}, but was given {value!r}"
            )
        self._formats.append(code)
        self._values.append(number)

    def _integer(self, path: str, term: str) -> int:
        value = int(term) if term.isdecimal() else self._constants.get(term)
        if not isinstance(value, int):
            raise KernelError(f"the size of {path} needs {term}, which is not among the plan's constants")
        return value


def _magic_numbers(divisor: int) -> dict[str, int]:
    """Granlund and Montgomery's division: n // d == (n * multiplier // 2**32 + n) >> shift, for n < 2**31."""
    value = max(divisor, 1)
    shift = (value - 1).bit_length()
    multiplier = (1 << 32) * ((1 << shift) - value) // value + 1
    return {"value": value, "multiplier": ctypes.c_int32(multiplier).value, "shift": shift}
