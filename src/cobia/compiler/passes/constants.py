"""Constant folding."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

from cobia.compiler.graph import Kind, Node, OpGraph, Storage
from cobia.core import dispatch
from cobia.core.backend import Problem, backend_for
from cobia.core.buffer import Buffer
from cobia.core.plan import Executor, Plan


class _Origin:
    """A constant expression, hash-consed: it is compared by identity, however deep the expression is."""

    buffer: weakref.ref[Buffer] | None = None  # Its value, for as long as a graph uses that.


# By their ops and operands, so that the graphs of one function share its folded weights.
Folded = weakref.WeakValueDictionary[Hashable, _Origin]


def fold_constants(graph: OpGraph, folded: Folded) -> OpGraph:
    known: set[Storage] = set()
    returned = {ref.storage for ref in graph.results}
    units: list[list[Node]] = []  # Each is a node, or all the pieces of an array.
    for position, node in enumerate(graph.nodes):
        storage, unit = node.outputs[0].storage, []
        if storage in graph.assembled and storage not in returned and position == graph.writers[storage][-1]:
            pieces = [graph.nodes[at] for at in graph.writers[storage] if graph.nodes[at].writes]
            unit = (
                pieces if all(len(each.outputs) == 1 and _is_constant(each, known) for each in pieces) else []
            )
        elif _is_foldable(node, graph, known):
            unit = [node]
        if unit:
            known.update(ref.storage for ref in node.outputs)
            # It runs only once.
            units.append([each._replace(options=each.options._replace(tune=False)) for each in unit])
    plans = dispatch.plans_for([node.problem for unit in units for node in unit])
    constants: dict[Storage, Storage] = {}
    for unit in units:
        constants |= _evaluate([node.substitute(constants) for node in unit], plans, folded)
    remaining = (node for node in graph.nodes if node.outputs[0].storage not in known)
    return graph.with_nodes(node.substitute(constants) for node in remaining)


def _is_constant(node: Node, known: set[Storage]) -> bool:
    return all(ref.storage.kind is Kind.CONSTANT or ref.storage in known for ref in node.inputs)


def _is_foldable(node: Node, graph: OpGraph, known: set[Storage]) -> bool:
    if any(ref.storage in graph.pinned for ref in node.outputs) or not _is_constant(node, known):
        return False
    # A fill or a broadcast is cheaper to fuse into what reads it than to read back from memory.
    stored = sum(min(ref.spec.numel, ref.spec.extent[1] - ref.spec.extent[0]) for ref in node.inputs)
    return not (node.op.pointwise and node.outputs[0].spec.numel > max(stored, 1024))


def _evaluate(unit: list[Node], plans: dict[Problem, Plan], folded: Folded) -> dict[Storage, Storage]:
    made = [ref.storage for ref in unit[0].outputs]
    expression = tuple(
        (
            node.problem,
            tuple((ref.storage.origin or ref.storage.buffer, ref.offset) for ref in node.inputs),
            tuple(ref.offset for ref in node.outputs),
        )
        for node in unit
    )
    origins = [folded.setdefault((expression, at), _Origin()) for at in range(len(made))]
    buffers = [buffer for origin in origins if origin.buffer and (buffer := origin.buffer())]
    if len(buffers) < len(origins):
        backend = backend_for(made[0].whole.device)
        stream = backend.current_stream()
        buffers = [backend.allocate(storage.whole.nbytes, stream) for storage in made]
        for node in unit:
            for ref in node.inputs:
                dispatch.acquire(ref.storage.memory, backend, stream)
            pointers = [ref.storage.memory.address + ref.offset for ref in node.inputs]
            pointers += [
                buffer.address + ref.offset for buffer, ref in zip(buffers, node.outputs, strict=True)
            ]
            dispatch.launch(Executor(plans[node.problem], backend.device), pointers, backend, stream)
        for origin, buffer in zip(origins, buffers, strict=True):
            origin.buffer = weakref.ref(buffer)
    return {
        storage: Storage(Kind.CONSTANT, storage.whole, buffer, origin, unit[0].op)
        for storage, buffer, origin in zip(made, buffers, origins, strict=True)
    }
