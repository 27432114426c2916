"""Constant folding."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from functools import cache

from cobia.core import dispatch
from cobia.core.backend import Plan, Problem, backend_for
from cobia.core.buffer import Buffer
from cobia.transforms.graph import Graph, Kind, Node, Storage

# Constants by what they were computed from, so that the graphs of one function share its folded weights.
Folded = weakref.WeakValueDictionary[Hashable, Buffer]


def fold_constants(graph: Graph, folded: Folded) -> Graph:
    constants: dict[Storage, Storage] = {}
    plan_for = cache(dispatch.plan_for)  # Layers repeat their shapes.
    nodes = []
    for node in graph.nodes:
        node = node.reading(constants)
        if _is_foldable(node, graph):
            results = _evaluate(node, folded, plan_for)
            constants.update(zip((ref.storage for ref in node.outputs), results, strict=True))
        else:
            nodes.append(node)
    return graph.with_nodes(nodes)


def _is_foldable(node: Node, graph: Graph) -> bool:
    if any(ref.storage in graph.pinned for ref in node.outputs):
        return False
    # A fill or a broadcast is cheaper to fuse into what reads it than to read back from memory.
    stored = sum(min(ref.spec.numel, ref.spec.extent[1] - ref.spec.extent[0]) for ref in node.inputs)
    grows = node.op.pointwise and node.outputs[0].spec.numel > max(stored, 1024)
    return not grows and all(ref.storage.kind is Kind.CONSTANT for ref in node.inputs)


def _evaluate(node: Node, folded: Folded, plan_for: Callable[[Problem], Plan]) -> list[Storage]:
    problem = node.problem._replace(options=node.options._replace(tune=False))  # It runs only once.
    sources = tuple((ref.storage.origin or ref.storage.buffer, ref.offset) for ref in node.inputs)
    origins = [(problem, sources, position) for position in range(len(node.outputs))]
    buffers = [buffer for origin in origins if (buffer := folded.get(origin))]
    if len(buffers) < len(origins):
        backend = backend_for(problem.outputs[0].device)
        stream = backend.current_stream()
        buffers = [backend.allocate(spec.nbytes, stream) for spec in problem.outputs]
        for ref in node.inputs:
            dispatch.acquire(ref.storage.memory, backend, stream)
        pointers = [ref.storage.memory.address + ref.offset for ref in node.inputs]
        dispatch.launch(plan_for(problem), pointers + [each.address for each in buffers], backend, stream)
        folded.update(zip(origins, buffers, strict=True))
    return [
        Storage(Kind.CONSTANT, spec, buffer, origin)
        for spec, buffer, origin in zip(problem.outputs, buffers, origins, strict=True)
    ]
