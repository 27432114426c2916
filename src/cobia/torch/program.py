"""One of AOTAutograd's graphs, as cobia's segments with PyTorch's ops between them."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from cobia.core.thread_local import ThreadLocal
from cobia.torch import whole_ops
from cobia.torch.interpreter import RefusedError
from cobia.torch.nodes import Boundary, outputs_of, symbols_of, traced
from cobia.torch.segment import Segment
from cobia.torch.settings import Config, Settings
from cobia.torch.split import Group, Left, Place, group_nodes, place_nodes


class PyTorchOp:
    """A node that PyTorch runs, with those that pick its results."""

    def __init__(self, group: Group, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> None:
        self.nodes, self.inputs, self.outputs = group.nodes, inputs, outputs
        self.reason: str | None = group.place.reason

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
        return [values[node] for node in self.outputs]


Part = Segment | PyTorchOp

# While `explain` is at work, this runs each part of a program.
observer: ThreadLocal[Callable[[Program, Part, Sequence[Any]], list[Any]] | None] = ThreadLocal(None)


class _Step(NamedTuple):
    part: Part
    dead: list[fx.Node]  # The values that no later step reads.


class Program:
    def __init__(self, module: fx.GraphModule, boundary: Boundary, config: Config) -> None:
        self._boxed_call = True  # AOTAutograd then passes a list, and leaves it to be emptied.
        graph = module.graph
        whole_ops.draw_seeds_at_once(graph)
        self.boundary, self._config = boundary, config
        self._inputs, self._outputs = graph.find_nodes(op="placeholder"), outputs_of(graph)
        self._constants = {
            node: operator.attrgetter(node.target)(module) for node in graph.nodes if node.op == "get_attr"
        }
        sizes = (node for node in self._inputs if isinstance(traced(node), torch.SymInt))
        self._symbols = {traced(node).node.expr: node for node in sizes}
        self._returned = set(graph.output_node().all_input_nodes)
        self._steps = self._with_lifetimes(self._split(place_nodes(graph)))

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if self.boundary.kind != "backward":
            self._config.settings = Settings.current()
        values = dict(zip(self._inputs, arguments, strict=True))
        values |= self._constants
        arguments.clear()
        steps, done, observe = self._steps, 0, observer.value
        while done < len(steps):
            part, dead = steps[done]
            inputs = list(map(values.__getitem__, part.inputs))
            try:
                results = observe(self, part, inputs) if observe else part(inputs)
            except RefusedError as refusal:
                self._steps = steps = self._without(refusal, steps, done)
                continue
            values.update(zip(part.outputs, results, strict=True))
            del inputs, results
            for node in dead:
                del values[node]
            done += 1
        return [values[node] if type(node) is fx.Node else node for node in self._outputs]

    def _split(self, places: dict[fx.Node, Place]) -> list[Part]:
        return [self._part(group) for group in group_nodes(list(places), places)]

    def _part(self, group: Group) -> Part:
        members = set(group.nodes)
        read = dict.fromkeys(each for node in group.nodes for each in node.all_input_nodes)
        inputs = [node for node in read if node not in members]
        outputs = [node for node in group.nodes if not members.issuperset(node.users)]
        if not isinstance(group.place, Left):
            # Its results' strides are made of symbols that the sizes of its inputs may not give away.
            symbols = set().union(*map(symbols_of, group.nodes)) if self._symbols else set()
            inputs += [
                node for symbol, node in self._symbols.items() if symbol in symbols and node not in read
            ]
            return Segment(group, inputs, outputs, self.boundary, self._config)
        if group.place.reason:
            self._config.leave_to_pytorch(name_of(group.nodes[0]), group.place.reason)
        return PyTorchOp(group, inputs, outputs)

    def _without(self, refusal: RefusedError, steps: Sequence[_Step], position: int) -> list[_Step]:
        """A refusal shows only once sizes are known. From then on the node is PyTorch's, at every size."""
        parts = [step.part for step in steps]
        segment = parts[position]
        assert isinstance(segment, Segment)
        places = dict.fromkeys(segment.nodes, segment.device) | {refusal.node: Left(refusal.reason)}
        parts[position : position + 1] = self._split(places)
        return self._with_lifetimes(parts)

    def _with_lifetimes(self, parts: Sequence[Part]) -> list[_Step]:
        last_reader = {node: part for part in parts[:-1] for node in part.inputs}
        dead = defaultdict(list)
        for node in last_reader.keys() - self._returned - set(parts[-1].inputs if parts else ()):
            dead[last_reader[node]].append(node)
        return [_Step(part, dead[part]) for part in parts]


def name_of(node: fx.Node) -> str:
    """A custom op that writes into its operands is run by a higher-order op, whose first argument it is."""
    named = (each for each in (node.target, *node.args) if isinstance(each, torch._ops.OpOverload))
    return str(next(named, getattr(node.target, "__name__", node.target)))
