"""Elementwise work done by the op before it, on its way to memory."""

from __future__ import annotations

from collections.abc import Callable

from cobia.compiler.graph import Node, OpGraph, Storage
from cobia.compiler.passes.chains import MOST_STEPS, Assembly
from cobia.compiler.passes.redundancy import is_copy
from cobia.compiler.passes.views import carry_over
from cobia.ops import fused
from cobia.ops.elementwise import Elementwise

_MOST_INPUTS = 8


def fuse_epilogues(graph: OpGraph) -> OpGraph:
    return _fuse(graph, lambda node: True)


def fuse_biases(graph: OpGraph) -> OpGraph:
    def adds_bias(node: Node) -> bool:
        assert isinstance(node.op, Elementwise)
        functions = [each.function for each in node.op.program.nodes if each.function != "cast"]
        is_sum = sorted(functions) == ["add", "input", "input"]
        return is_sum and any(
            len(ref.spec.moving_dims) == 1 < ref.spec.ndim or ref.spec.ndim == 1 for ref in node.inputs
        )

    return _fuse(graph, adds_bias)


def _fuse(graph: OpGraph, qualifies: Callable[[Node], bool]) -> OpGraph:
    nodes: list[Node | None] = list(graph.nodes)
    makers: dict[Storage, int] = {}
    for position, node in enumerate(graph.nodes):
        if isinstance(node.op, Elementwise) and len(node.outputs) == 1 and qualifies(node):
            sources = {ref.storage for ref in node.inputs if graph.readers[ref.storage] == [position]}
            # The latest maker, so that as little as possible is held up.
            for start in sorted((makers[storage] for storage in sources if storage in makers), reverse=True):
                maker = nodes[start]
                assert maker is not None
                if graph.can_delay(maker, start, position) and (merged := _merged(maker, node)):
                    node, nodes[start] = merged, None
                    break
        nodes[position] = node
        if len(node.outputs) == 1 and node.outputs[0].storage not in graph.pinned and not node.op.pointwise:
            makers[node.outputs[0].storage] = position
    return graph.with_nodes(nodes)


def _merged(maker: Node, node: Node) -> Node | None:
    assert isinstance(node.op, Elementwise)
    (result,), (out,) = maker.outputs, node.outputs
    views = {ref for ref in node.inputs if ref.storage is result.storage}
    view = views.pop()
    if views or not view.spec.numel == result.spec.numel == out.spec.numel:
        return None
    # The maker sets the coordinates, so the other operands are seen through its eyes.
    others = [*(ref for ref in node.inputs if ref != view), out]
    view_in_full = view.seen_as(view.spec.broadcast(out.spec.shape))
    carried = others if view_in_full == result else carry_over(result, view_in_full, others)
    if carried is None:
        return None
    *extras, out = carried
    if any(ref.storage is out.storage for ref in (*maker.inputs, *extras)):
        return None  # Only elementwise kernels can work in place.
    if is_copy(node) and out.spec == result.spec:
        return maker._replace(outputs=(out,))

    op, inputs, epilogue, earlier = fused.split(maker.op, maker.inputs)
    if not op.takes_epilogue or len(maker.inputs) + len(extras) > _MOST_INPUTS:
        return None
    if epilogue is not None and len(epilogue.nodes) >= MOST_STEPS:
        return None
    assembly = Assembly()
    product = result.seen_as(result.spec._replace(dtype=inputs[0].spec.dtype))
    value = assembly.input(product) if epilogue is None else assembly.run(epilogue, [product, *earlier])[0]
    remaining = iter(extras)
    values = [value if ref == view else assembly.input(next(remaining)) for ref in node.inputs]
    program, (first, *rest) = assembly.finish(assembly.builder.inline(node.op.program, values))
    if first != product:
        return None
    return Node(fused.Fused(op, len(inputs), program), (*inputs, *rest), (out,), maker.options)
