"""A lowering takes an op's arguments as its schema has them, with a `Tensor` for each of PyTorch's.

It need not mind the result's strides or dtype, nor whether it shares memory with an operand: the interpreter
sees to those. To refuse a call it raises one of cobia's errors.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from cobia.core.device import Device
from cobia.core.dtypes import DType
from cobia.core.layout import Spec, dense

Function = TypeVar("Function", bound=Callable[..., Any])


class Context(NamedTuple):
    """What a lowering is told of its node, if it has the keyword `context`."""

    dtype: DType  # Of the first result.
    device: Device
    used: frozenset[int]  # Which of several results the graph reads.
    storage_offset: int | None  # Of the operand of `as_strided`, if that is the same in every call.
    in_place: bool  # Whether an op that updates its first operand may write into it.

    def spec(self, shape: Sequence[int]) -> Spec:
        return dense(shape, self.dtype, self.device)


class Lowering(NamedTuple):
    function: Callable[..., Any]
    takes_context: bool
    family: str | None  # Which of PyTorch's settings for TF32 it follows.


TABLE: dict[Any, Lowering] = {}


def lower(overloads: str, family: str | None = None) -> Callable[[Function], Function]:
    """Enter a function for overloads such as "add.Tensor" or, in another namespace, "cobia::draw"."""

    def enter(function: Function) -> Function:
        takes_context = "context" in inspect.signature(function).parameters
        TABLE.update(
            dict.fromkeys(map(find_op, overloads.split()), Lowering(function, takes_context, family))
        )
        return function

    return enter


def find_op(name: str) -> Any:
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default")
