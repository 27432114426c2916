"""Running a graph's parts in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from cobia.onnx.graph import Graph, Variable
from cobia.onnx.interpreter import Target
from cobia.onnx.partition import Part, Partition
from cobia.onnx.segment import Journal, Segment, interpret, journal
from cobia.onnx.values import Value, read_back


class Program:
    def __init__(self, graph: Graph, target: Target, known: Iterable[Variable] = ()) -> None:
        self._inputs, self._outputs = [*graph.inputs, *graph.captures], graph.outputs
        partition = Partition(graph, known)
        self._parts = [(part, _runner(part, target, partition.known)) for part in partition.parts]

    def __call__(self, *inputs: Value) -> list[Value]:
        """inputs: the graph's own, and then its captures."""
        values = dict(zip(self._inputs, inputs, strict=True))
        for part, run in self._parts:
            if journal.value is not None:
                _note(part, journal.value)
            given = [read_back(values[x]) if x in part.read_back else values[x] for x in part.inputs]
            values.update(zip(part.outputs, run(*given), strict=True))
        return [each.constant or values[each] for each in self._outputs]


def _note(part: Part, lines: Journal) -> None:
    if part.read_back:
        lines[(*part.read_back,)] = f"read back {', '.join(repr(each.name) for each in part.read_back)}"
    if not part.is_traced:
        lines[part.nodes[0]] = f"{part.nodes[0]}, between segments"


def _runner(part: Part, target: Target, known: set[Variable]) -> Callable[..., Sequence[Value]]:
    if part.is_traced:
        return Segment(part, target)
    programs = {
        graph: Program(graph, target, known.intersection(graph.captures)) for graph in part.nodes[0].subgraphs
    }
    return partial(interpret, part, target, programs=programs)
