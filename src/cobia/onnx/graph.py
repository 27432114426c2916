"""A model's graph in plain objects."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from cobia.core.dtypes import DType
from cobia.onnx.lowerings.table import Role, Rule
from cobia.onnx.values import Known


class Port(NamedTuple):
    """An input or an output, as the file declares it."""

    name: str
    shape: tuple[int | str | None, ...] | None  # A size, its name or neither. None if the rank is not given.
    dtype: DType | None
    is_sequence: bool = False
    is_optional: bool = False


@dataclass(eq=False)
class Variable:
    name: str
    constant: Known | None = None
    uses: int = 0  # Of its values. One that takes only its shape does not count.


@dataclass(eq=False)
class Node:
    op: str
    name: str
    rule: Rule
    inputs: list[Variable | None]
    outputs: list[Variable | None]  # None if nothing reads it.
    attributes: dict[str, Any]
    opset: int
    signature: Hashable = None  # Equal for nodes that do the same to the same inputs.

    @cached_property
    def subgraphs(self) -> list[Graph]:
        return [each for each in self.attributes.values() if isinstance(each, Graph)]

    @cached_property
    def operands(self) -> list[Variable]:
        """With those that its subgraphs take from outside."""
        return [*filter(None, self.inputs), *(each for graph in self.subgraphs for each in graph.captures)]

    def inputs_in(self, *roles: Role) -> list[Variable]:
        return [x for x, role in zip(self.inputs, self.rule.roles(), strict=False) if x and role in roles]

    @cached_property
    def values_read(self) -> list[Variable]:
        found = list(self.operands)
        for each in self.inputs_in(Role.SPEC):
            found.remove(each)
        return found

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}"


@dataclass(eq=False)
class Graph:
    inputs: list[Variable]
    outputs: list[Variable]
    nodes: list[Node]
    input_ports: list[Port]
    output_ports: list[Port]
    captures: list[Variable] = field(init=False)  # From the graphs around it.

    def __post_init__(self) -> None:
        own = {*self.inputs, *(each for node in self.nodes for each in node.outputs)}
        read = dict.fromkeys([*(each for node in self.nodes for each in node.operands), *self.outputs])
        self.captures = [each for each in read if each not in own and not each.constant]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()
