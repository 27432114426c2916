"""A kernel's parameters, read from its source: the one place where they are declared.

This reads the C++ that parameters are written in, and no more: pointers, numbers, structs, unions and
`using`, with arrays whose sizes are sums of numbers and constants.
"""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

from cobia.cuda.plan.commands import KernelError
from cobia.cuda.plan.sources import include_path
from cobia.driver.nvrtc import Source, included_files

POINTER = "*"

_COMMENT = re.compile(r"//.*")
_BLOCK = re.compile(r"\{[^{}]*\}")
_QUALIFIER = re.compile(r"\b(?:const|__restrict__|__grid_constant__)\b")
_DECLARATION = re.compile(
    r"\s*(\w+(?:<\w+>)?|long long|unsigned \w+)(\s*\*.*|\s+\w+\s*(?:[\[,].*)?)", re.DOTALL
)
_DECLARATOR = re.compile(r"\s*(\*?)\s*(\w+)((?:\[[\w +]+\])*)\s*")
_SIZE = re.compile(r"\[(.*?)\]")
_NOT_A_FIELD = re.compile(r"\s*(?:$|(?:INLINE|static|struct|template|using)\b)")


class Field(NamedTuple):
    name: str
    type: str  # `POINTER`, whatever it points at.
    sizes: tuple[str, ...] = ()  # Of an array, as they are written.


class Struct(NamedTuple):
    fields: tuple[Field, ...]
    is_union: bool = False
    alignment: int = 1  # What `alignas` asks for.


@cache
def parameters(kernel: str) -> tuple[Field, ...]:
    found = re.search(rf"^KERNEL\(.*?\)\s+{kernel}\(([^)]*)\)", _text(kernel), re.MULTILINE)
    if not found:
        raise KernelError(f"{kernel}.cu has no KERNEL of that name")
    return tuple(field for each in found[1].split(",") for field in _fields(kernel, each))


@cache
def definition(kernel: str, name: str) -> Struct | Field:
    """What a type's name stands for: a struct, or for an alias another type."""
    text = _text(kernel)
    if found := re.search(rf"^using {name} = ([^;\[]+)(.*);", text, re.MULTILINE):
        return Field(name, found[1], tuple(_SIZE.findall(found[2])))
    head = rf"^(struct|union) (?:alignas\((\d+)\) )?{name} \{{"
    if not (found := re.search(rf"{head}(.*?)^\}};", text, re.MULTILINE | re.DOTALL)):
        raise KernelError(f"{kernel} has a parameter of the type {name}, whose definition cannot be found")
    body, blocks = found[3], 1
    while blocks:  # The bodies of methods and of inner structs, from the inside out.
        body, blocks = _BLOCK.subn(";", body)
    members = (each for each in body.split(";") if not _NOT_A_FIELD.match(each))
    fields = tuple(field for each in members for field in _fields(kernel, each))
    return Struct(fields, found[1] == "union", int(found[2] or 1))


def _fields(kernel: str, declaration: str) -> list[Field]:
    whole = _DECLARATION.fullmatch(_QUALIFIER.sub("", declaration))
    parts = [_DECLARATOR.fullmatch(each) for each in whole[2].split(",")] if whole else []
    if not whole or not all(parts):
        raise KernelError(f"cannot read `{declaration.strip()}` among the parameters of {kernel}")
    return [Field(part[2], part[1] or whole[1], tuple(_SIZE.findall(part[3]))) for part in parts if part]


@cache
def _text(kernel: str) -> str:
    files = included_files(Source(kernel, f'#include "{kernel}.cu"', include_path(kernel)))
    return _COMMENT.sub("", b"\n".join(files.values()).decode())
