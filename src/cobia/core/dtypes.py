"""Element types, their traits, and PyTorch's rules for mixing them."""

from __future__ import annotations

import builtins
import math
from contextlib import suppress
from enum import IntEnum
from functools import cache, cached_property
from typing import Any

import numpy as np

from cobia.core import forks
from cobia.core.errors import ArgumentTypeError


class Kind(IntEnum):
    """Families of dtypes. Mixing two gives the higher."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2


class DType:
    """An element type and its traits. There is one object for each, so they compare by identity.

    Ask a trait, and not `itemsize`, for anything but a size: int16 is as wide as float16, and fp8 as int8.
    """

    def __init__(
        self,
        name: str,
        kind: Kind,
        itemsize: int,
        *,
        digits: int,
        exponent: int = 0,
        signed: builtins.bool = True,
    ) -> None:
        self.name = name
        self.kind = kind
        self.itemsize = itemsize
        self.digits = digits  # Bits of precision, as in C++'s `numeric_limits`.
        self.exponent = exponent  # Bits of the exponent.
        self.signed = signed
        self.is_floating_point = kind is Kind.FLOAT
        self.is_low_precision = self.is_floating_point and itemsize < 4  # Stored so, but computed in float32.
        self.is_half = self.is_floating_point and itemsize == 2  # What `mma.m16n8k16` multiplies.

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if not hasattr(np, self.name):
            forks.import_module("ml_dtypes")  # It teaches NumPy the name, in over half a second.
        return np.dtype(self.name)

    @property
    def accumulator(self) -> DType:
        """The type that arithmetic on this one is done in."""
        return float32 if self.is_low_precision else self

    @property
    def largest(self) -> float:
        """The greatest finite value of a floating-point dtype."""
        return math.ldexp(2 - 2 ** (1 - self.digits), 2 ** (self.exponent - 1) - 1)

    def holds(self, other: DType) -> builtins.bool:
        """Whether it has every value of `other` exactly."""
        return self.digits >= other.digits and self.exponent >= other.exponent and self.signed >= other.signed

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


float16 = DType("float16", Kind.FLOAT, 2, digits=11, exponent=5)
bfloat16 = DType("bfloat16", Kind.FLOAT, 2, digits=8, exponent=8)
float32 = DType("float32", Kind.FLOAT, 4, digits=24, exponent=8)
float64 = DType("float64", Kind.FLOAT, 8, digits=53, exponent=11)
int8 = DType("int8", Kind.INTEGER, 1, digits=7)
int16 = DType("int16", Kind.INTEGER, 2, digits=15)
int32 = DType("int32", Kind.INTEGER, 4, digits=31)
int64 = DType("int64", Kind.INTEGER, 8, digits=63)
uint8 = DType("uint8", Kind.INTEGER, 1, digits=8, signed=False)
bool = DType("bool", Kind.BOOL, 1, digits=1, signed=False)

ALL = (float16, bfloat16, float32, float64, int8, int16, int32, int64, uint8, bool)
_BY_NAME = {dtype.name: dtype for dtype in ALL}
NAMES = ", ".join(_BY_NAME)
DEFAULT_OF_KIND = {Kind.BOOL: bool, Kind.INTEGER: int64, Kind.FLOAT: float32}


def as_dtype(value: Any) -> DType:
    """The dtype meant by one of ours, a name, or one of NumPy's or PyTorch's."""
    if isinstance(value, DType):
        return value
    name = value
    if isinstance(value, np.dtype | type):
        with suppress(TypeError):  # An abstract type, such as `np.floating`.
            name = str(np.dtype(value))  # Not `name`, which would hide a foreign byte order.
    elif type(value).__module__ == "torch":
        name = str(value).removeprefix("torch.")
    if isinstance(name, str) and name in _BY_NAME:
        return _BY_NAME[name]
    raise ArgumentTypeError(f"dtype {name} is not supported; the dtypes are {NAMES}")


def kind_of(number: builtins.bool | int | float) -> Kind:
    if isinstance(number, builtins.bool):
        return Kind.BOOL
    return Kind.INTEGER if isinstance(number, int) else Kind.FLOAT


@cache
def promote(a: DType, b: DType) -> DType:
    """That of the higher kind or, within a kind, the smallest that holds both."""
    if a.kind != b.kind:
        return a if a.kind > b.kind else b
    fits = (dtype for dtype in (a, b, *ALL) if dtype.kind == a.kind and dtype.holds(a) and dtype.holds(b))
    return min(fits, key=lambda dtype: dtype.itemsize)
