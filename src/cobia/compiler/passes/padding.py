"""Fusing the zero padding of an image into the convolution that reads it."""

from __future__ import annotations

from dataclasses import replace

from cobia.compiler.graph import Node, OpGraph, Ref
from cobia.compiler.passes.redundancy import is_copy
from cobia.ops import fused
from cobia.ops.conv import Conv
from cobia.ops.creation import Empty
from cobia.ops.elementwise import Elementwise

Box = list[range]  # Positions along each dimension.


def fuse_padding(graph: OpGraph) -> OpGraph:
    """A trace has no op for padding. It has an empty array, a copy into its interior, and fills."""
    returned = {ref.storage for ref in graph.results}
    nodes = list(graph.nodes)
    for position, node in enumerate(graph.nodes):
        conv = fused.split(node.op, node.inputs).op
        if not isinstance(conv, Conv):
            continue
        image, *others = node.inputs
        steps = graph.writers[image.storage]
        alone = graph.readers[image.storage] == [position] and image.storage not in returned
        if not (alone and image.is_whole and len(steps) > 2 and steps[-1] < position):
            continue
        if any(ref.storage is image.storage for ref in others):
            continue
        allocation, copy, *fills = (graph.nodes[step] for step in steps)
        if not isinstance(allocation.op, Empty) or not graph.can_delay(copy, steps[1], position):
            continue
        if interior := _interior(image, copy, fills):
            conv = _padded(conv, image, interior)
            op = replace(node.op, op=conv) if isinstance(node.op, fused.Fused) else conv
            nodes[position] = node._replace(op=op, inputs=(copy.inputs[0], *others))
    return graph.with_nodes(nodes)


def _padded(conv: Conv, image: Ref, interior: Box) -> Conv:
    geometry, sizes, spans = conv.geometry, image.spec.shape[2:], interior[2:]
    before = tuple(pad + span.start for pad, span in zip(geometry.before, spans, strict=True))
    after = tuple(pad + n - span.stop for pad, n, span in zip(geometry.after, sizes, spans, strict=True))
    return Conv(geometry._replace(before=before, after=after))


def _interior(image: Ref, copy: Node, fills: list[Node]) -> Box | None:
    """Where `copy` puts all the channels of a smaller image, if `fills` put just zeros around it."""
    if not is_copy(copy) or len(copy.outputs) > 1 or not all(map(_fills_with_zeros, fills)):
        return None
    (source,), (place,) = copy.inputs, copy.outputs
    interior = _box(place, image)
    if not interior or source.spec.shape != place.spec.shape or source.spec.shape[:2] != image.spec.shape[:2]:
        return None
    borders = (_box(fill.outputs[0], image) for fill in fills if fill.outputs[0].spec.numel)
    return interior if all(border and _disjoint(border, interior) for border in borders) else None


def _fills_with_zeros(node: Node) -> bool:
    if not isinstance(node.op, Elementwise) or len(node.outputs) > 1:
        return False
    leaves = [(each.function, each.text) for each in node.op.program.nodes if each.function != "cast"]
    return leaves in ([("number", "0")], [("number", "0.0")])


def _box(view: Ref, image: Ref) -> Box | None:
    """The part of the dense `image` that `view` covers, if it is a plain slice."""
    spec, whole = view.spec, image.spec
    if not spec.numel or spec.ndim != whole.ndim or spec.dtype is not whole.dtype:
        return None
    box, first = [], view.offset // spec.dtype.itemsize
    for size, stride, full, step in zip(spec.shape, spec.strides, whole.shape, whole.strides, strict=True):
        start = first // step % full if full > 1 else 0
        if start + size > full or (size > 1 and stride != step):
            return None
        box.append(range(start, start + size))
    return box


def _disjoint(a: Box, b: Box) -> bool:
    return any(max(x.start, y.start) >= min(x.stop, y.stop) for x, y in zip(a, b, strict=True))
