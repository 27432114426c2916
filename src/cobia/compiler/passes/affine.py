"""Folding a constant scale of each output channel, such as a batch norm's, into the weights before it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cobia.compiler.graph import Kind, Node, OpGraph, Ref, make_node
from cobia.core.layout import Spec
from cobia.ops import fused
from cobia.ops.elementwise import Elementwise
from cobia.ops.program import Builder, Program, Value

Affine = tuple[Value | None, Value]  # Slope and intercept. A constant has no slope.


def fold_scales_into_weights(graph: OpGraph) -> OpGraph:
    nodes: list[list[Node]] = [[node] for node in graph.nodes]
    for position, node in enumerate(graph.nodes):
        op, inputs, epilogue, extras = fused.split(node.op, node.inputs)
        dims = op.channel_dims([ref.spec for ref in inputs])
        if dims is None or node.writes or inputs[1].storage.kind is not Kind.CONSTANT:
            continue
        chain = _Chain(node.outputs[0].spec, dims[0])
        if epilogue is not None and not chain.extend(epilogue, [None, *extras]):
            continue
        last, result = position, node.outputs[0]
        while (consumer := _sole_reader(graph, result)) is not None:
            step = graph.nodes[consumer]
            assert isinstance(step.op, Elementwise)
            if not chain.extend(step.op.program, [None if ref == result else ref for ref in step.inputs]):
                break
            last, result = consumer, step.outputs[0]
        if chain.scales:  # The rest of the chain is then dead code.
            nodes[position], nodes[last] = [*nodes[position], *chain.fold(node, dims[1], result)], []
    return graph.with_nodes(node for group in nodes for node in group)


def _sole_reader(graph: OpGraph, result: Ref) -> int | None:
    if result.storage not in graph.pinned and len(graph.readers[result.storage]) == 1:
        (position,) = graph.readers[result.storage]
        op, _, outputs, _ = node = graph.nodes[position]
        if isinstance(op, Elementwise) and not node.writes and [ref.spec for ref in outputs] == [result.spec]:
            return position
    return None


class _Chain:
    """Elementwise steps after an op, for as long as they come to `result * slope + intercept` per channel."""

    def __init__(self, result: Spec, channel: int) -> None:
        self._result, self._channel = result, channel
        self._builder = Builder()
        self._constants: list[Ref] = []
        self._one = self._builder.literal(1, result.dtype.accumulator)
        self._slope, self._intercept = self._one, self._builder.literal(0, result.dtype.accumulator)

    @property
    def scales(self) -> bool:
        return self._slope.index != self._one.index

    def extend(self, program: Program, inputs: Sequence[Ref | None]) -> bool:
        """Append a step if it keeps to that form. In `inputs`, None is the chain's value so far."""
        forms: list[Affine] = []
        for node in program.nodes:
            args = [forms[arg] for arg in node.args]
            if node.function == "input":
                form = self._input(inputs[int(node.text)])
            elif not any(slope for slope, _ in args):
                form = None, self._builder.add(node._replace(args=tuple(value.index for _, value in args)))
            elif node.function == "cast":  # Rounding is what folding leaves out.
                form = args[0] if node.dtype.accumulator is self._one.dtype else None
            else:
                form = _RULES[node.function](*args) if node.function in _RULES else None
            if form is None:
                return False
            forms.append(form)
        slope, intercept = forms[program.results[0]]
        if slope is not None:
            self._slope, self._intercept = slope, intercept
        return slope is not None

    def _input(self, ref: Ref | None) -> Affine | None:
        if ref is None:
            return self._slope, self._intercept
        spec = ref.spec.broadcast(self._result.shape)
        if ref.storage.kind is not Kind.CONSTANT or set(spec.moving_dims) - {self._channel}:
            return None
        self._constants.append(ref.seen_as(spec.permute([self._channel])))
        return None, self._builder.input(len(self._constants) - 1, spec.dtype)

    def fold(self, node: Node, weight_dim: int, result: Ref) -> list[Node]:
        """Nodes that compute the new weights and bias, and the one that gives `result` from them."""
        op, (x, w), _, _ = fused.split(node.op, node.inputs)
        dtype, count = w.spec.dtype, len(self._constants)
        scaled = self._builder.finish([(self._builder.input(count, dtype).widened() * self._slope).to(dtype)])
        constants = [_along(ref, weight_dim, w.spec.ndim) for ref in self._constants]
        weights = make_node(Elementwise(scaled, w.spec), [*constants, w], node.options)
        channels = result.spec.fresh([result.spec.shape[self._channel]])
        shift = Elementwise(self._builder.finish([self._intercept.to(dtype)]), channels)
        bias = make_node(shift, self._constants, node.options)
        inputs = (x, weights.outputs[0], _along(bias.outputs[0], self._channel, result.spec.ndim))
        return [
            weights,
            bias,
            Node(fused.Fused(op, 2, fused.add_bias(dtype)), inputs, (result,), node.options),
        ]


def _along(vector: Ref, dim: int, ndim: int) -> Ref:
    ones = (1,) * (ndim - 1 - dim)
    return vector.seen_as(vector.spec.view((*vector.spec.shape, *ones), (*vector.spec.strides, *ones)))


def _add(a: Affine, b: Affine) -> Affine:
    return a[0] + b[0] if a[0] and b[0] else a[0] or b[0], a[1] + b[1]


def _neg(a: Affine) -> Affine:
    return a[0] and -a[0], -a[1]


def _mul(a: Affine, b: Affine) -> Affine | None:
    (slope, intercept), (other, factor) = (a, b) if a[0] else (b, a)
    return None if other or not slope else (slope * factor, intercept * factor)


def _div(a: Affine, b: Affine) -> Affine | None:
    return None if b[0] or not a[0] else (a[0] / b[1], a[1] / b[1])


_RULES: dict[str, Callable[..., Affine | None]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, _neg(b)),
    "neg": _neg,
    "mul": _mul,
    "div": _div,
}
