"""Constant folding."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

from cobia.compiler.graph import Kind, Node, OpGraph, Storage
from cobia.core import dispatch
from cobia.core.backend import backend_for
from cobia.core.buffer import Buffer
from cobia.core.plan import Executor, Plan


class _Origin:
    """A constant expression, hash-consed: it is compared by identity, however deep the expression is."""

    buffer: weakref.ref[Buffer] | None = None  # Its value, for as long as a graph uses that.


# By their ops and operands, so that the graphs of one function share its folded weights.
Folded = weakref.WeakValueDictionary[Hashable, _Origin]


def fold_constants(graph: OpGraph, folded: Folded) -> OpGraph:
    known: set[Storage] = set()
    foldable, remaining = [], []
    for node in graph.nodes:
        if _is_foldable(node, graph, known):
            known.update(ref.storage for ref in node.outputs)
            foldable.append(node._replace(options=node.options._replace(tune=False)))  # It runs only once.
        else:
            remaining.append(node)
    plans = dispatch.plans_for([node.problem for node in foldable])
    constants: dict[Storage, Storage] = {}
    for node in foldable:
        values = _evaluate(node.substitute(constants), plans[node.problem], folded)
        constants.update(zip((ref.storage for ref in node.outputs), values, strict=True))
    return graph.with_nodes(node.substitute(constants) for node in remaining)


def _is_foldable(node: Node, graph: OpGraph, known: set[Storage]) -> bool:
    if any(ref.storage in graph.pinned for ref in node.outputs):
        return False
    if not all(ref.storage.kind is Kind.CONSTANT or ref.storage in known for ref in node.inputs):
        return False
    # A fill or a broadcast is cheaper to fuse into what reads it than to read back from memory.
    stored = sum(min(ref.spec.numel, ref.spec.extent[1] - ref.spec.extent[0]) for ref in node.inputs)
    return not (node.op.pointwise and node.outputs[0].spec.numel > max(stored, 1024))


def _evaluate(node: Node, plan: Plan, folded: Folded) -> list[Storage]:
    problem = node.problem
    sources = tuple((ref.storage.origin or ref.storage.buffer, ref.offset) for ref in node.inputs)
    origins = [folded.setdefault((problem, sources, at), _Origin()) for at in range(len(node.outputs))]
    buffers = [buffer for origin in origins if origin.buffer and (buffer := origin.buffer())]
    if len(buffers) < len(origins):
        backend = backend_for(problem.outputs[0].device)
        stream = backend.current_stream()
        buffers = [backend.allocate(spec.nbytes, stream) for spec in problem.outputs]
        for ref in node.inputs:
            dispatch.acquire(ref.storage.memory, backend, stream)
        pointers = [ref.storage.memory.address + ref.offset for ref in node.inputs]
        executor = Executor(plan, backend.device)
        dispatch.launch(executor, pointers + [each.address for each in buffers], backend, stream)
        for origin, buffer in zip(origins, buffers, strict=True):
            origin.buffer = weakref.ref(buffer)
    return [
        Storage(Kind.CONSTANT, spec, buffer, origin)
        for spec, buffer, origin in zip(problem.outputs, buffers, origins, strict=True)
    ]
