"""Zeros round an image, left to the convolution that reads it."""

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
    """A trace has no op for padding. It has a blank array, a copy into its middle, and fills round that."""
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
        blank, copy, *fills = (graph.nodes[step] for step in steps)
        if not isinstance(blank.op, Empty) or not graph.can_delay(copy, steps[1], position):
            continue
        if middle := _middle(image, copy, fills):
            conv = _padded(conv, image, middle)
            op = replace(node.op, op=conv) if isinstance(node.op, fused.Fused) else conv
            nodes[position] = node._replace(op=op, inputs=(copy.inputs[0], *others))
    return graph.with_nodes(nodes)


def _padded(conv: Conv, image: Ref, middle: Box) -> Conv:
    geometry, sizes, spans = conv.geometry, image.spec.shape[2:], middle[2:]
    before = tuple(pad + span.start for pad, span in zip(geometry.before, spans, strict=True))
    after = tuple(pad + n - span.stop for pad, n, span in zip(geometry.after, sizes, spans, strict=True))
    return Conv(geometry._replace(before=before, after=after))


def _middle(image: Ref, copy: Node, fills: list[Node]) -> Box | None:
    """Where `copy` puts all the channels of a smaller image, if `fills` put just zeros round it."""
    if not is_copy(copy) or len(copy.outputs) > 1 or not all(map(_fills_with_zeros, fills)):
        return None
    (source,), (place,) = copy.inputs, copy.outputs
    middle = _box(place, image)
    if not middle or source.spec.shape != place.spec.shape or source.spec.shape[:2] != image.spec.shape[:2]:
        return None
    borders = (_box(fill.outputs[0], image) for fill in fills if fill.outputs[0].spec.numel)
    return middle if all(border and _apart(border, middle) for border in borders) else None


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


def _apart(a: Box, b: Box) -> bool:
    return any(max(x.start, y.start) >= min(x.stop, y.stop) for x, y in zip(a, b, strict=True))
