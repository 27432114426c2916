"""Checks on the plain arguments of the models' methods."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any

from cobia.core.errors import ArgumentError, ArgumentTypeError


def as_integer(value: Any, name: str, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ArgumentTypeError(f"{name} must be an integer, got {value!r}")
    if least is not None and int(value) < least:
        raise ArgumentError(f"{name} must be at least {least}, got {value}")
    return int(value)


def as_number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ArgumentTypeError(f"{name} must be a number, got {value!r}")
    return float(value)
