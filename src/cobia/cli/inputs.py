"""A model's inputs, as the command line gives them."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cobia as cb
from cobia.core.errors import ArgumentError

Shape = tuple[int, ...]


def add_shape_argument(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--shape", action="append", default=[], type=named, metavar="NAME=SIZES", help=help)


def named(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"must be an input's name, = and a value, got {text!r}")
    return name, value


def sizes(text: str) -> Shape:
    if not re.fullmatch(r"(\d{1,18}([x,]\d{1,18})*)?", text):
        raise ArgumentError(f"a shape must be sizes with x between them, as in 1x3x224x224; got {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def require_inputs(names: Iterable[str], ports: Sequence[Any]) -> None:
    known = [port.name for port in ports]
    if unknown := [name for name in names if name not in known]:
        raise ArgumentError(f"there is no input {unknown[0]!r}; the inputs are {known}")


def random_feed(ports: Iterable[Any], shapes: Mapping[str, Shape]) -> dict[str, cb.Tensor]:
    return {port.name: _random(port, shapes.get(port.name)) for port in ports}


def _random(port: Any, shape: Any) -> cb.Tensor:
    """Ones are valid as indices, lengths and masks alike."""
    if getattr(port, "is_sequence", False):
        raise ArgumentError(f"the input {port.name!r} is a sequence, which only `cb.onnx.load` can be given")
    if shape is None and ((shape := port.shape) is None or not all(isinstance(size, int) for size in shape)):
        raise ArgumentError(f"the input {port.name!r} has shape {shape}; give it with --shape")
    make = cb.randn if port.dtype is None or port.dtype.is_floating_point else cb.ones
    return make(shape, dtype=port.dtype)
