"""A sum done by the op that reads it, as a residual connection is by the norm that follows."""

from __future__ import annotations

from cobia.compiler.graph import Node, OpGraph, Ref
from cobia.ops import fused
from cobia.ops.elementwise import Elementwise


def fuse_residuals(graph: OpGraph) -> OpGraph:
    nodes: list[Node | None] = list(graph.nodes)
    sums: dict[Ref, int] = {}
    for position, node in enumerate(graph.nodes):
        if _is_sum(node) and node.outputs[0].storage not in graph.written:
            sums[node.outputs[0]] = position
        elif node.inputs and node.inputs[0] in sums and (op := node.op.with_addend()) and not node.writes:
            total, *others = node.inputs
            start = sums[total]
            first_to_read = graph.readers[total.storage][0] == position
            alone = all(ref.storage is not total.storage for ref in others)
            if first_to_read and alone and graph.can_delay(graph.nodes[start], start, position):
                inputs = (*graph.nodes[start].inputs, *others)
                nodes[start], nodes[position] = None, Node(op, inputs, (*node.outputs, total), node.options)
    return graph.with_nodes(nodes)


def _is_sum(node: Node) -> bool:
    """Of two arrays that have the result's shape and dtype."""
    if not isinstance(node.op, Elementwise) or len(node.inputs) != 2 or len(node.outputs) != 1:
        return False
    out = node.outputs[0].spec
    functions = sorted(each.function for each in node.op.program.nodes)
    alike = all((ref.spec.shape, ref.spec.dtype) == (out.shape, out.dtype) for ref in node.inputs)
    return alike and functions == sorted(each.function for each in fused.add_bias(out.dtype).nodes)
