"""Padding the rows of a temporary that a product reads, as a language model's loss gives one of odd width."""

from __future__ import annotations

from cobia.compiler.graph import Kind, Node, OpGraph, Ref, temporary
from cobia.compiler.passes.views import Relocation, map_view
from cobia.core.layout import MAX_ALIGN
from cobia.ops import fused
from cobia.ops.elementwise import Elementwise
from cobia.ops.products import Matmul

_NARROWEST = 128  # Below this the padding would be much of a row.


def align_rows(graph: OpGraph) -> OpGraph:
    """Tensor cores load rows that start at multiples of 16 bytes. Each product would copy any others."""
    relocation, nodes = Relocation(), []
    for node in graph.nodes:
        node = relocation.of_node(node)
        if isinstance(node.op, Elementwise):
            node = node._replace(outputs=tuple(_aligned(ref, graph, relocation) for ref in node.outputs))
        nodes.append(node)
    return graph.with_nodes(nodes)


def _aligned(out: Ref, graph: OpGraph, relocation: Relocation) -> Ref:
    storage = out.storage
    if storage.kind is not Kind.TEMPORARY or storage in graph.pinned or not out.spec.dtype.is_low_precision:
        return out
    readers = [graph.nodes[position] for position in graph.readers[storage]]
    whole, run = Ref(storage, storage.whole), MAX_ALIGN // out.spec.dtype.itemsize
    *rows, width = whole.spec.shape or (1,)
    if (
        width < _NARROWEST
        or not width % run
        or not whole.spec.is_contiguous
        or not all(map(_is_product, readers))
    ):
        return out
    padded = temporary(whole.spec.fresh((*rows, width + -width % run)))
    place = padded.seen_as(padded.spec.view(whole.spec.shape, padded.spec.strides))
    views = [ref for node in readers for ref in node.inputs if ref.storage is storage]
    if not all(map_view(ref, whole, [place]) for ref in views) or not (
        mapped := map_view(out, whole, [place])
    ):
        return out
    relocation.add(storage, place)
    return mapped[0]


def _is_product(node: Node) -> bool:
    return isinstance(fused.split(node.op, node.inputs).op, Matmul)
