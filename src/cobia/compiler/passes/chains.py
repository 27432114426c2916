"""Elementwise ops that feed one another, as one kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from cobia.compiler.graph import Node, OpGraph, Ref, Storage
from cobia.compiler.passes.views import carry_over, may_overlap
from cobia.core.layout import Spec
from cobia.ops.elementwise import Elementwise
from cobia.ops.program import Builder, Program, Value

# Beyond these a kernel runs out of registers, or takes long to compile.
_MOST_OPERANDS = 16
MOST_STEPS = 256


class _TooLongError(Exception):
    """A fused program would have more than `MOST_STEPS` nodes."""


def fuse_chains(graph: OpGraph) -> OpGraph:
    """Each elementwise node in turn takes in the ones that feed it, which so move to its place."""
    nodes: list[Node | None] = list(graph.nodes)
    makers: dict[Storage, int] = {}
    visited: defaultdict[Storage, set[int]] = defaultdict(set)  # Where the readers so far now are.

    def is_needed_after(position: int, storage: Storage) -> bool:
        readers = graph.readers[storage]
        return storage in graph.pinned or (bool(readers) and readers[-1] > position)

    def take_in(node: Node, position: int, start: int) -> Node | None:
        maker = nodes[start]
        assert maker is not None
        if not all(visited[ref.storage] <= {start, position} for ref in maker.outputs):
            return None
        if not graph.can_delay(maker, start, position):
            return None
        kept = [ref for ref in maker.outputs if is_needed_after(position, ref.storage)]
        try:
            return _merged(maker, node, kept)
        except _TooLongError:  # The rest of the chain only adds to `node`, so it need not try again.
            for ref in maker.outputs:
                del makers[ref.storage]
            return None

    for position, node in enumerate(graph.nodes):
        for ref in node.inputs:
            visited[ref.storage].add(position)
        if not isinstance(node.op, Elementwise):
            continue
        tried: set[int] = set()
        while starts := {makers[ref.storage] for ref in node.inputs if ref.storage in makers} - tried:
            start = max(starts)
            tried.add(start)
            if merged := take_in(node, position, start):
                for ref in merged.inputs:
                    visited[ref.storage].discard(start)
                    visited[ref.storage].add(position)
                node, nodes[start] = merged, None
        nodes[position] = node
        for ref in node.outputs:
            makers.pop(ref.storage, None)
        if not any(ref.storage in graph.written for ref in node.outputs):
            makers.update((ref.storage, position) for ref in node.outputs)
    return graph.with_nodes(nodes)


def _merged(maker: Node, node: Node, kept: Sequence[Ref]) -> Node | None:
    """`node` with `maker` inside it. Those of the maker's outputs in `kept` stay outputs."""
    assert isinstance(maker.op, Elementwise) and isinstance(node.op, Elementwise)
    made = {ref.storage: index for index, ref in enumerate(maker.outputs)}
    first = node.outputs[0].spec
    if any((ref.spec.shape, ref.spec.strides) != (first.shape, first.strides) for ref in kept):
        return None
    assembly = Assembly()
    values = []
    for ref in node.inputs:
        if ref.storage not in made:
            values.append(assembly.input(ref))
            continue
        output = maker.outputs[made[ref.storage]]
        sources = list(maker.inputs) if ref == output else carry_over(ref, output, maker.inputs)
        # Through a broadcast, each element would be computed many times over.
        repeats = len(maker.op.program.nodes) > 2 and output.spec.numel * 2 <= first.numel
        if sources is None or repeats or (kept and ref != output):
            return None
        values.append(assembly.run(maker.op.program, sources)[made[ref.storage]])
    results = assembly.builder.inline(node.op.program, values)
    if kept:
        results += [assembly.run(maker.op.program, maker.inputs)[made[ref.storage]] for ref in kept]
    program, inputs = assembly.finish(results)
    outputs = (*node.outputs, *kept)
    if len(program.nodes) > MOST_STEPS:
        raise _TooLongError
    if len(inputs) + len(outputs) > _MOST_OPERANDS:
        return None
    if any(_clobbers(out, ref) for out in outputs for ref in inputs):
        return None
    return Node(Elementwise(program, _like(first)), inputs, outputs, node.options)


def _like(spec: Spec) -> Spec:
    return spec.fresh(order=spec.order)


def _clobbers(out: Ref, ref: Ref) -> bool:
    """Whether a kernel that writes `out` could change an element of `ref` before it reads it."""
    if out.storage is not ref.storage:
        return False
    if (out.offset, out.spec.strides) == (ref.offset, ref.spec.broadcast(out.spec.shape).strides):
        return out.spec.dtype is not ref.spec.dtype
    return may_overlap(out, ref)


class Assembly:
    """A program put together from others, whose inputs are refs."""

    def __init__(self) -> None:
        self.builder = Builder()
        self._refs: dict[Ref, int] = {}

    def input(self, ref: Ref) -> Value:
        return self.builder.input(self._refs.setdefault(ref, len(self._refs)), ref.spec.dtype)

    def run(self, program: Program, inputs: Sequence[Ref]) -> list[Value]:
        return self.builder.inline(program, [self.input(ref) for ref in inputs])

    def finish(self, results: Sequence[Value]) -> tuple[Program, tuple[Ref, ...]]:
        """The program and the refs that it reads, in the order in which they came."""
        refs, used = list(self._refs), self.builder.inputs_of(results)
        return self.builder.finish(results, used), tuple(refs[position] for position in used)
