"""Packing a kernel's parameters by name, as its source declares them. Any mismatch is an error."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from cobia.core.layout import Spec
from cobia.core.plan import NULL, WORKSPACE, Pointer, pointer_to
from cobia.cuda.plan.commands import KernelError
from cobia.cuda.plan.declarations import POINTER
from cobia.cuda.plan.parameter_layout import INDEX, Layout, Leaf
from cobia.cuda.plan.parameter_layout import Constant as Constant
from cobia.driver.allocator import ALIGNMENT
from cobia.driver.tensor_map import TensorMap


@dataclass(frozen=True)
class View:
    """An array that a kernel addresses. Its spec tells how far the kernel's `Index` must reach."""

    pointer: Pointer
    spec: Spec


def views(operands: Iterable[Spec]) -> list[View]:
    """Of a plan's bases, in their order."""
    return [View(pointer_to(base), spec) for base, spec in enumerate(operands)]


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


# A struct takes a mapping, an array a sequence, a `Divisor` an int, and a pointer a `View` or None.
# A `Pointer` is for a 64-bit integer that is passed as an operand, so that commands can share their call.
_Address: TypeAlias = View | Pointer | IsReadOnly | MapOf | BadIndexReport | None
Value: TypeAlias = "float | _Address | Sequence[Value] | Mapping[str, Value]"
Params: TypeAlias = Mapping[str, Value]


class Packed(NamedTuple):
    """As `KernelLaunch` has them."""

    scalars: bytes
    bad_index_at: int | None
    read_only_flags: tuple[tuple[int, int], ...]
    tensor_maps: tuple[tuple[int, TensorMap], ...]


class Arguments:
    """The values of one launch, in the order of the kernel's fields."""

    def __init__(self, layout: Layout, params: Params) -> None:
        self.operands: list[Pointer] = []
        self.specs: list[Spec] = []
        self._layout = layout
        self._values: list[Any] = []
        self._filled_later: list[tuple[int, IsReadOnly | BadIndexReport]] = []  # By position in `_values`.
        self._maps: list[tuple[int, TensorMap]] = []
        layout.flatten(params, self._values)
        for at, (value, leaf) in enumerate(zip(self._values, layout.leaves, strict=True)):
            if type(value) is not leaf.usual:
                self._values[at] = self._convert(at, leaf, value)
        # Of the values that `Index` must hold.
        self.largest = max(map(abs, map(self._values.__getitem__, layout.sizes)), default=0)

    def pack(self, *, wide: bool) -> Packed:
        def layout(end: int | None = None) -> str:
            return "".join(self._layout.formats[:end]).replace(INDEX, "q" if wide else "i")

        start, bad_index_at, flags = 8 * len(self.operands), None, []
        for position, value in self._filled_later:
            at = struct.calcsize(layout(self._layout.leaves[position].formats)) - start
            if isinstance(value, IsReadOnly):
                flags.append((self.operands.index(value.view.pointer), at - (8 if wide else 4)))
            else:
                bad_index_at = at - 8
        try:
            scalars = struct.pack(layout(), *self._values)[start:]
        except struct.error as error:
            raise KernelError(
                f"a parameter of {self._layout.kernel} does not fit its type: {error}"
            ) from None
        return Packed(scalars, bad_index_at, tuple(flags), tuple(self._maps))

    def _convert(self, at: int, leaf: Leaf, value: Value) -> float | bytes:
        path, kind, code = leaf[:3]
        if (kind == POINTER and isinstance(value, View | None)) or (
            code == "q" and isinstance(value, Pointer)
        ):
            if at != len(self.operands):
                raise KernelError(f"{path} is an operand, and must come before all other parameters")
            self.operands.append(value.pointer if isinstance(value, View) else value or Pointer(NULL))
            self.specs += [value.spec] if isinstance(value, View) else []
            return 0
        if kind == "TensorMap" and isinstance(value, MapOf):
            self._maps.append((self.operands.index(value.view.pointer), value.tensor_map))
            return b""
        if (kind == POINTER and isinstance(value, BadIndexReport)) or (
            code == INDEX and isinstance(value, IsReadOnly)
        ):
            self._filled_later.append((at, value))
            return 0
        if leaf.members:
            if not isinstance(value, Mapping) or len(value) != 1 or not value.keys() <= leaf.members.keys():
                raise KernelError(f"{path} takes one of its members by name, but was given {value!r}")
            ((name, number),) = value.items()
            return struct.pack(leaf.members[name].code, self._convert(at, leaf.members[name], number))
        if code in ("f", "d") and isinstance(value, int | float):
            return ctypes.c_float(value).value if code == "f" else value  # It overflows to infinity.
        if leaf.usual is int and isinstance(value, int):
            return value
        raise KernelError(f"{path} is {'a pointer' if kind == POINTER else kind}, but was given {value!r}")
