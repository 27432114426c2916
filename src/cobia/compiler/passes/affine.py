"""Folding a constant scale of each channel, such as a norm's, into the weights on either side of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import and_

from cobia.compiler.graph import Kind, Node, OpGraph, Ref, make_node
from cobia.compiler.passes.ranges import is_normal_or_exact, keeps_range
from cobia.core import dispatch
from cobia.core.layout import Spec
from cobia.core.options import Options, current_options
from cobia.core.tensor import Tensor
from cobia.ops import fused
from cobia.ops.elementwise import Elementwise
from cobia.ops.layer_norm import RowNorm
from cobia.ops.products import Matmul
from cobia.ops.program import Builder, Program, Value
from cobia.ops.reduce import Reduce

Affine = tuple[Value | None, Value]  # Slope and intercept. A constant has no slope.


def fold_scales_into_weights(graph: OpGraph) -> OpGraph:
    folds: list[tuple[int, int, list[Node], Tensor]] = []
    for position, node in enumerate(graph.nodes):
        op, inputs, epilogue, extras = fused.split(node.op, node.inputs)
        dims = op.channel_dims([ref.spec for ref in inputs])
        if dims is None or node.writes or inputs[1].storage.kind is not Kind.CONSTANT:
            continue
        weights, product = inputs[1].spec, node.outputs[0].spec
        if not (weights.numel and weights.dtype.is_floating_point and weights.dtype is product.dtype):
            continue
        chain = _Chain(product, dims[0])
        if epilogue is not None and not chain.extend(epilogue, [None, *extras]):
            continue
        last, result = position, node.outputs[0]
        while (consumer := _sole_reader(graph, result)) is not None:
            step = graph.nodes[consumer]
            assert isinstance(step.op, Elementwise)
            if not chain.extend(step.op.program, [None if ref == result else ref for ref in step.inputs]):
                break
            last, result = consumer, step.outputs[0]
        if chain.scales or chain.length > 1:  # The latter are biases, to be added together.
            untuned = node.options._replace(tune=False)  # It runs only once.
            in_range = current_options.call_with(untuned, chain.in_range, inputs[1], dims[1])
            folds.append((position, last, chain.fold(node, dims[1], result), in_range))
    nodes: list[list[Node]] = [[node] for node in graph.nodes]
    for position, last, folded, in_range in folds:  # Read only now, so that the host waits for a GPU once.
        if in_range.numpy().all():  # The rest of the chain is then dead code.
            nodes[position], nodes[last] = [*nodes[position], *folded], []
    return graph.with_nodes(node for group in nodes for node in group)


def fold_norms_into_weights(graph: OpGraph) -> OpGraph:
    """A norm with no bias gives its weight to the products that read it.

    That saves little, so it is done only for several products, whose weights are copied anyway to be joined.
    """
    folds: list[tuple[dict[int, list[Node]], list[Tensor]]] = []
    for position, node in enumerate(graph.nodes):
        op, y = node.op, node.outputs[0]
        if not isinstance(op, RowNorm) or not op.weight or op.bias or y.storage in graph.pinned:
            continue
        readers = {at: graph.nodes[at] for at in graph.readers[y.storage]}
        if len(readers) < 2 or not all(_multiplies_rows(reader, y) for reader in readers.values()):
            continue
        (x, scale), builder, chain = node.inputs, Builder(), _Chain(y.spec, y.spec.ndim - 1)
        product = builder.input(0, y.spec.dtype).widened() * builder.input(1, scale.spec.dtype).widened()
        if chain.extend(builder.finish([product]), [None, scale]):
            steps, checks = {position: [node._replace(op=replace(op, weight=False), inputs=(x,))]}, []
            for at, reader in readers.items():
                rows, w, *others = reader.inputs
                weights = chain.scaled(w, 0, reader.options)
                steps[at] = [weights, reader._replace(inputs=(rows, *weights.outputs, *others))]
                checks.append(
                    current_options.call_with(node.options._replace(tune=False), chain.in_range, w, 0)
                )
            folds.append((steps, checks))
    done = {
        at: group
        for steps, checks in folds
        if all(x.numpy().all() for x in checks)
        for at, group in steps.items()
    }
    return graph.with_nodes(each for at, node in enumerate(graph.nodes) for each in done.get(at, [node]))


def _multiplies_rows(node: Node, y: Ref) -> bool:
    """Whether all that it does with `y` is to multiply its rows by a constant matrix."""
    op, (rows, *others) = fused.split(node.op, node.inputs).op, node.inputs
    if not isinstance(op, Matmul) or any(ref.storage is y.storage for ref in others) or not y.spec.numel:
        return False
    is_whole = rows.spec.is_contiguous and (rows.spec.numel, rows.spec.shape[-1]) == (
        y.spec.numel,
        y.spec.shape[-1],
    )
    return (
        is_whole
        and others[0].storage.kind is Kind.CONSTANT
        and others[0].spec.ndim == 2
        and others[0].spec.numel > 0
    )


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
        self._conditions: list[Value] = []  # That no slope on the way underflows.
        self.length = 0

    @property
    def scales(self) -> bool:
        return self._slope.index != self._one.index

    def extend(self, program: Program, inputs: Sequence[Ref | None]) -> bool:
        """Append a step if it keeps to that form. In `inputs`, None is the chain's value so far."""
        forms: list[Affine] = []
        conditions = []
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
            if node.function in ("mul", "div") and form[0]:
                conditions.append(is_normal_or_exact(form[0], *(slope or value for slope, value in args)))
            forms.append(form)
        slope, intercept = forms[program.results[0]]
        if slope is not None:
            self._slope, self._intercept = slope, intercept
            self._conditions += conditions
            self.length += 1
        return slope is not None

    def _input(self, ref: Ref | None) -> Affine | None:
        if ref is None:
            return self._slope, self._intercept
        spec = ref.spec.broadcast(self._result.shape)
        if ref.storage.kind is not Kind.CONSTANT or set(spec.moving_dims) - {self._channel}:
            return None
        self._constants.append(ref.seen_as(spec.permute([self._channel])))
        return None, self._builder.input(len(self._constants) - 1, spec.dtype)

    def in_range(self, w: Ref, weight_dim: int) -> Tensor:
        """For each channel, whether folding leaves its weights and its bias within their dtype's range."""
        dtype, others = w.spec.dtype, tuple(dim for dim in range(w.spec.ndim) if dim != weight_dim)
        peaks = dispatch.apply(Reduce("max_norm", others, dtype), _tensor(w)).reshape(-1)
        peak = self._builder.input(len(self._constants), dtype).widened()
        verdict = reduce(and_, self._conditions, keeps_range(dtype, peak, self._slope, self._intercept))
        program = self._builder.finish([verdict])
        return dispatch.apply(Elementwise(program), *map(_tensor, self._constants), peaks)

    def scaled(self, w: Ref, weight_dim: int, options: Options) -> Node:
        """The node that computes the new weights."""
        dtype, count = w.spec.dtype, len(self._constants)
        scaled = self._builder.finish([(self._builder.input(count, dtype).widened() * self._slope).to(dtype)])
        constants = [_along(ref, weight_dim, w.spec.ndim) for ref in self._constants]
        return make_node(Elementwise(scaled, w.spec), [*constants, w], options)

    def fold(self, node: Node, weight_dim: int, result: Ref) -> list[Node]:
        """Nodes that compute the new weights and bias, and the one that gives `result` from them."""
        op, (x, w), _, _ = fused.split(node.op, node.inputs)
        dtype, weights = w.spec.dtype, self.scaled(w, weight_dim, node.options)
        channels = result.spec.fresh([result.spec.shape[self._channel]])
        shift = Elementwise(self._builder.finish([self._intercept.to(dtype)]), channels)
        bias = make_node(shift, self._constants, node.options)
        factor = weights.outputs[0] if self.scales else w
        inputs = (x, factor, _along(bias.outputs[0], self._channel, result.spec.ndim))
        return [
            weights,
            bias,
            Node(fused.Fused(op, 2, fused.add_bias(dtype)), inputs, (result,), node.options),
        ]


def _tensor(constant: Ref) -> Tensor:
    memory = constant.storage.memory
    return Tensor(memory, memory.address + constant.offset, constant.spec)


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
