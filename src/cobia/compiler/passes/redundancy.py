"""Dead code, common subexpressions and needless copies."""

from __future__ import annotations

from collections.abc import Hashable

from cobia.compiler.graph import Kind, Node, OpGraph, Storage
from cobia.ops.elementwise import Elementwise


def drop_dead_code(graph: OpGraph) -> OpGraph:
    needed = {ref.storage for ref in graph.results}
    kept = []
    for node in reversed(graph.nodes):
        live = (ref.storage in needed or ref.storage.kind is not Kind.TEMPORARY for ref in node.outputs)
        if any(live) and any(ref.spec.numel or not ref.version for ref in node.outputs):
            kept.append(node)
            needed.update(ref.storage for ref in node.inputs)
    return graph.with_nodes(reversed(kept))


def drop_common_subexpressions(graph: OpGraph) -> OpGraph:
    """Reuse a value that is there already: an equal node's, or the source of a plain copy."""
    seen: dict[Hashable, Node] = {}
    same_as: dict[Storage, Storage] = {}
    nodes = []
    for node in graph.nodes:
        node = node.substitute(same_as)
        inputs = node.inputs
        if any(ref.storage in graph.pinned for ref in node.outputs):
            nodes.append(node)
            continue
        if is_copy(node) and inputs[0].is_whole and inputs[0].spec == node.outputs[0].spec:
            equivalents = inputs if inputs[0].storage not in graph.written else node.outputs
        else:
            equivalents = seen.setdefault((node.op, inputs, node.options), node).outputs
        if equivalents is node.outputs:
            nodes.append(node)
        else:
            same_as.update(
                (ref.storage, equivalent.storage)
                for ref, equivalent in zip(node.outputs, equivalents, strict=True)
            )
    return graph.with_nodes(nodes)


def is_copy(node: Node) -> bool:
    op = node.op
    return isinstance(op, Elementwise) and [each.function for each in op.program.nodes] == ["input"]
