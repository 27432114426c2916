"""The graph builder on arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from cobia.core.arrays import Array, Marshaller
from cobia.core.dtypes import as_dtype, float32
from cobia.core.errors import ArgumentError, ArgumentTypeError, FileFormatError
from cobia.core.layout import MAX_ALIGN, Spec, dense_strides, image_order
from cobia.core.tensor import Tensor
from cobia.cudnn import graph, raw
from cobia.cudnn.backend import constant
from cobia.cudnn.engines import Engine
from cobia.cudnn.graph import Node
from cobia.cudnn.plan import ExecutionPlan
from cobia.cudnn.typed.call import Call, Handle, Layout
from cobia.cudnn.typed.descriptor import as_sizes


class Graph(graph.GraphBuilder):
    """Operations that cuDNN runs as one. Each gives a virtual node, or writes to `out`, from `output`."""

    def __init__(self, compute: Any = float32) -> None:
        super().__init__(as_dtype(compute))
        self._inputs: dict[Node, Spec] = {}
        self._outputs: dict[Node, Spec] = {}
        self._written: set[Node] = set()

    def input(self, like: Array[Any]) -> Node:
        """An operand with the shape, strides and dtype of an array, which may be on any device."""
        with Marshaller(lasting=False) as marshaller:
            if (tensor := marshaller.wrap(like)) is None:
                raise ArgumentTypeError(f"expected an array, got {type(like).__name__}")
        spec = tensor.spec._replace(align=MAX_ALIGN)
        return self._operand(self._inputs, spec, self._order(spec.ndim, spec))

    def output(self, shape: Sequence[int], dtype: Any = None) -> Node:
        """A dense result, channels-last if the inputs are. Its dtype defaults to the first input's."""
        if not self._inputs:
            raise ArgumentError("a graph's inputs come before its outputs")
        shape, first = as_sizes(shape, "each size"), next(iter(self._inputs.values()))
        order = self._order(len(shape))
        spec = first.fresh(shape, None if dtype is None else as_dtype(dtype), order)
        return self._operand(self._outputs, spec, order)

    def engines(self, handle: Handle, *, without: Iterable[str] = ()) -> list[Engine]:
        """The likely fastest first, less those that have one of the notes in `without`."""
        with Call(handle, "Graph.engines"):
            self._require_outputs()
            notes = [without] if isinstance(without, str) else list(without)
            for note in notes:
                constant(raw.cudnnBackendNumericalNote_t, "CUDNN_NUMERICAL_NOTE_", note)
            return self.finalize(handle._raw).engines(without=[note.lower() for note in notes])

    def build(self, handle: Handle, engine: Engine | str | None = None) -> Plan:
        """A plan from one of `engines`, from the text of `Plan.serialize`, or from the first that builds."""
        with Call(handle, "Graph.build"):
            self._require_outputs()
            if isinstance(engine, str):
                outline, _, text = engine.partition("\n")
                if outline != self._outline():  # Its kernels would overrun these arrays.
                    raise FileFormatError(f"this is not a plan for this graph: {engine[:60]!r}")
                return Plan(self, handle, self.load_plan(handle._raw, text))
            if engine is None:
                *others, engine = self.engines(handle)
                for each in others:
                    with suppress(raw.CudnnError):
                        return Plan(self, handle, each.build())
            elif not isinstance(engine, Engine):
                raise ArgumentTypeError(f"expected an engine or a serialised plan, got {engine!r}")
            # From its knobs, so that one of another graph or handle cannot bring its own shapes along.
            return Plan(self, handle, self.finalize(handle._raw).engine(engine.index, engine.knobs).build())

    def _operand(self, operands: dict[Node, Spec], spec: Spec, order: Sequence[int]) -> Node:
        # cuDNN tells a layout from the strides of size-1 dimensions too.
        strides = dense_strides(spec.shape, order) if spec.is_dense_in(order) else spec.strides
        node = self.tensor(spec._replace(strides=strides))
        operands[node] = spec
        return node

    def _order(self, ndim: int, *more: Spec) -> Sequence[int]:
        images = [spec for spec in (*self._inputs.values(), *more) if spec.ndim == ndim > 3]
        return image_order(*images) if images else range(ndim)

    def _result(self, out: Node | None, *details: Any, **keywords: Any) -> Node:
        if out is not None and out not in self._outputs:
            raise ArgumentError("`out` must be a node that this graph's `output` gave")
        result = super()._result(out, *details, **keywords)
        self._written.add(result)
        return result

    def _outline(self) -> str:
        return str([(node.shape, node.strides, node.dtype) for node in self._nodes])

    def _require_outputs(self) -> None:
        if not self._outputs or not self._written >= self._outputs.keys():
            raise ArgumentError("a graph needs an output, and for each output an operation that writes it")


class Plan:
    """A built graph, which runs on the handle that it was built with."""

    def __init__(self, source: Graph, handle: Handle, plan: ExecutionPlan) -> None:
        self._handle, self._plan, self._operands = handle, plan, tuple(source._operands)
        self._inputs, self._outputs = dict(source._inputs), dict(source._outputs)
        self._outline = source._outline()

    @property
    def workspace(self) -> int:
        """The bytes that each call takes."""
        return self._plan.workspace

    def serialize(self) -> str:
        """Text for `Graph.build`, given an equal graph, GPU model and cuDNN version."""
        return f"{self._outline}\n{self._plan.serialize()}"

    def __call__(self, *inputs: Array[Any], out: Array[Any] | Sequence[Array[Any]] | None = None) -> Any:
        """Run on an array for each input, in their order. Several outputs come as a tuple."""
        with Call(self._handle, "Plan", Layout.STRIDED, MAX_ALIGN) as call:
            outs = [] if out is None else list(out) if isinstance(out, tuple | list) else [out]
            if len(inputs) != len(self._inputs) or len(outs) not in (0, len(self._outputs)):
                wanted = f"{len(self._inputs)} inputs and {len(self._outputs)} outputs"
                raise ArgumentError(f"the graph has {wanted}, but got {len(inputs)} and {len(outs)}")
            tensors = _check_operands(call, "input", self._inputs, inputs) | _check_operands(
                call, "output", self._outputs, outs
            )
            if not outs:
                device = self._handle.device
                tensors |= {
                    node: call.new(spec._replace(device=device)) for node, spec in self._outputs.items()
                }
            workspace = call.scratch(self.workspace)
            with call.launching() as stream:
                self._plan.execute(
                    [tensors[node].address for node in self._operands], workspace.address, stream
                )
            results = tuple(call.leave(tensors[node]) for node in self._outputs)
            return results if len(results) > 1 else results[0]


def _check_operands(
    call: Call, role: str, specs: dict[Node, Spec], arrays: Sequence[object]
) -> dict[Node, Tensor]:
    tensors = {}
    for number, ((node, spec), array) in enumerate(zip(specs.items(), arrays, strict=False)):
        name = f"{role} {number}"
        tensors[node] = tensor = call.input(name, array, spec.shape, spec.dtype, written=role == "output")
        if tensor.strides != spec.strides:
            raise ArgumentError(f"{name} must have the strides {spec.strides}, but has {tensor.strides}")
    return tensors
