"""Describe a computation to cuDNN, one operation at a time.

graph = GraphBuilder(float32)
x, w, y = map(graph.tensor, specs)
graph.pointwise("relu_fwd", graph.convolution(x, w, **window, shape=y.shape), out=y)
plan = graph.finalize(handle).engines()[0].build()
plan.execute(addresses, workspace, stream)
"""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_float
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

import numpy as np

from cobia.core import dtypes
from cobia.core.dtypes import DType
from cobia.core.errors import ArgumentError
from cobia.core.layout import MAX_ALIGN, Shape, Spec, broadcast_shapes, dense_strides
from cobia.cudnn import raw
from cobia.cudnn.backend import Descriptor, constant, describe
from cobia.cudnn.description import GraphDescription, Signature
from cobia.cudnn.engines import OperationGraph, load_plan
from cobia.cudnn.handle import Handle
from cobia.cudnn.plan import ExecutionPlan


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor of a graph: an operand, a scalar, or a virtual result that never reaches memory."""

    uid: int
    shape: Shape
    strides: Shape
    dtype: DType
    descriptor: Descriptor

    @property
    def order(self) -> list[int]:
        """The dimensions from outermost to innermost. cuDNN reads a layout from those of size 1 too."""

        def rank(dim: int) -> tuple[bool, int, bool]:
            single = self.shape[dim] == 1
            return not (single and dim == 0), -self.strides[dim], single

        return sorted(range(len(self.shape)), key=rank)


class Window(TypedDict):
    """How a filter moves, for each spatial dimension. `before` and `after` are the paddings."""

    stride: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    dilation: Sequence[int]


class GraphBuilder:
    """A graph under construction, whose arithmetic is done in `compute`.

    Each operation writes to `out`, a node from `tensor`, or else to a new virtual node.
    """

    def __init__(self, compute: DType) -> None:
        self.compute = compute
        self._nodes: list[Node] = []
        self._operands: list[Node] = []
        self._scalars: dict[Node, bytes] = {}
        self._operations: list[Descriptor] = []
        self._used: set[Node] = set()

    def tensor(self, spec: Spec) -> Node:
        """An operand in device memory. `execute` takes their addresses in the order of these calls."""
        node = self._node(spec.shape, spec.strides, spec.dtype, spec.align)
        self._operands.append(node)
        return node

    def scalar(self, value: float, dtype: DType, ndim: int) -> Node:
        """A number that the plan passes by value."""
        node = self._node((1,) * ndim, (1,) * ndim, dtype, dtype.itemsize, is_by_value=True)
        self._scalars[node] = np.array(value, dtype.numpy).tobytes()
        return node

    def convolution(
        self, x: Node, w: Node, *, shape: Sequence[int], out: Node | None = None, **window: Unpack[Window]
    ) -> Node:
        """Cross-correlate. The number of groups is the ratio of the channels of `x` to those of `w`."""
        y = self._result(out, shape, x.order)
        self._convolve("forward", window, x=x, w=w, y=y)
        return y

    def convolution_backward_data(
        self, dy: Node, w: Node, *, shape: Sequence[int], out: Node | None = None, **window: Unpack[Window]
    ) -> Node:
        dx = self._result(out, shape, dy.order)
        self._convolve("backward_data", window, dy=dy, w=w, dx=dx)
        return dx

    def convolution_backward_filter(
        self, x: Node, dy: Node, *, shape: Sequence[int], out: Node | None = None, **window: Unpack[Window]
    ) -> Node:
        dw = self._result(out, shape, x.order)
        self._convolve("backward_filter", window, x=x, dy=dy, dw=dw)
        return dw

    def matmul(self, a: Node, b: Node, out: Node | None = None, dtype: DType | None = None) -> Node:
        """Multiply batches of matrices. A virtual result is row-major.

        A batch dimension may divide the other operand's, as key heads divide query heads.
        """
        shape = (*map(max, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        c = self._result(out, shape, range(len(shape)), dtype)
        settings = Descriptor.of("matmul", comp_type=self.compute)
        self._operation("matmul", desc=settings, adesc=a, bdesc=b, cdesc=c)
        return c

    def transpose(self, x: Node, dtype: DType | None = None) -> Node:
        """A virtual node with the last two dimensions swapped, as the fused attention engines spell it."""
        (*batch, rows, columns), (*steps, row, column) = x.shape, x.strides
        shape, strides = (*batch, columns, rows), (*steps, column, row)
        y = self._node(shape, strides, dtype or self.compute, MAX_ALIGN, is_virtual=True)
        self._operation("reshape", xdesc=x, ydesc=y)
        return y

    def pointwise(
        self, mode: str, *inputs: Node, out: Node | None = None, dtype: DType | None = None, **attributes: Any
    ) -> Node:
        """Apply a CUDNN_POINTWISE_ mode, such as "add" or "relu_fwd". `dtype` is that of a virtual result.

        A backward mode takes (dy, x), and "binary_select" takes (if true, if false, condition).
        `attributes` are the CUDNN_ATTR_POINTWISE_ ones, such as `axis` or `elu_alpha`.
        """
        code = constant(raw.cudnnPointwiseMode_t, "CUDNN_POINTWISE_", mode)
        backward = mode.endswith("_bwd")
        ports = ("dydesc", "xdesc") if backward else ("xdesc", "bdesc", "tdesc")
        if not 0 < len(inputs) <= len(ports):
            raise ArgumentError(f"the pointwise mode {mode} cannot take {len(inputs)} inputs")
        shape = broadcast_shapes(*(node.shape for node in inputs))
        model = next((node for node in inputs if node.shape == shape), inputs[0])
        result = self._result(out, shape, model.order, dtype)
        settings: dict[str, Any] = {"mode": code, "math_prec": self.compute}
        if mode == "relu_fwd":
            settings["nan_propagation"] = raw.CUDNN_PROPAGATE_NAN
        for name, value in attributes.items():
            settings[name] = float(value) if type(value) is int and name != "axis" else value
        self._operation(
            "pointwise",
            pw_descriptor=Descriptor.of("pointwise", **settings),
            **dict(zip(ports, inputs, strict=False)),
            **{"dxdesc" if backward else "ydesc": result},
            alpha1=self._factor(1),
            alpha2=self._factor(1),
        )
        return result

    def reduction(self, mode: str, x: Node, shape: Sequence[int], out: Node | None = None) -> Node:
        """Apply a CUDNN_REDUCE_TENSOR_ mode, such as "add" or "max", along dimensions that shrink to 1."""
        code = constant(raw.cudnnReduceTensorOp_t, "CUDNN_REDUCE_TENSOR_", mode)
        y = self._result(out, shape, x.order)
        settings = Descriptor.of("reduction", operator=code, comp_type=self.compute)
        self._operation("reduction", desc=settings, xdesc=x, ydesc=y)
        return y

    def finalize(self, handle: Handle | None) -> OperationGraph:
        """Have cuDNN check the whole graph. With no handle that needs no GPU, and gives no engines."""
        return OperationGraph(self._operations, self._signature(), handle)

    def load_plan(self, handle: Handle, text: str) -> ExecutionPlan:
        """Restore a plan that was serialised for an equal graph, GPU model and cuDNN version."""
        return load_plan(text, self._operations, self._signature(), handle)

    def _signature(self) -> Signature:
        # cuDNN refuses an address for a tensor that no operation touches.
        return Signature(
            operands=tuple(node.uid if node in self._used else None for node in self._operands),
            scalars=tuple((node.uid, value) for node, value in self._scalars.items() if node in self._used),
        )

    def _node(self, shape: Shape, strides: Shape, dtype: DType, align: int, **flags: bool) -> Node:
        uid = len(self._nodes) + 1
        descriptor = Descriptor.of(
            "tensor",
            unique_id=uid,
            data_type=dtype,
            dimensions=[int(size) for size in shape],
            strides=[int(stride) for stride in strides],
            byte_alignment=align,
            **flags,
        )
        self._nodes.append(Node(uid, shape, strides, dtype, descriptor))
        return self._nodes[-1]

    def _result(
        self, out: Node | None, shape: Sequence[int], order: Sequence[int], dtype: DType | None = None
    ) -> Node:
        shape = tuple(shape)
        if len(shape) != len(order):
            raise ArgumentError(f"a result of shape {shape} needs inputs of {len(shape)} dimensions")
        if out is None:
            strides = dense_strides(shape, order)
            return self._node(shape, strides, dtype or self.compute, MAX_ALIGN, is_virtual=True)
        if out.shape != shape:
            raise ArgumentError(f"the result has shape {shape}, but `out` has {out.shape}")
        return out

    def _convolve(self, direction: str, window: Window, **nodes: Node) -> None:
        settings = Descriptor.of(
            "convolution",
            comp_type=self.compute,
            conv_mode=raw.CUDNN_CROSS_CORRELATION,
            spatial_dims=len(window["stride"]),
            filter_strides=list(window["stride"]),
            pre_paddings=list(window["before"]),
            post_paddings=list(window["after"]),
            dilations=list(window["dilation"]),
        )
        self._operation(
            f"convolution_{direction}",
            conv_desc=settings,
            alpha=self._factor(1),
            beta=self._factor(0),
            **nodes,
        )

    def _factor(self, value: int) -> float | c_float:
        return float(value) if self.compute is dtypes.float64 else c_float(value)

    def _operation(self, kind: str, /, **attributes: object) -> None:
        nodes = {name: value for name, value in attributes.items() if isinstance(value, Node)}
        if not set(nodes.values()) <= set(self._nodes):
            raise ArgumentError(f"an operand of this {kind} belongs to another graph")
        attributes |= {name: node.descriptor for name, node in nodes.items()}
        self._operations.append(Descriptor.of(f"operation_{kind}", **attributes))
        self._used.update(nodes.values())


def description_of(graph: GraphBuilder) -> GraphDescription:
    """No method, since the public `cobia.cudnn.Graph` would inherit it."""
    return GraphDescription(*describe(graph._operations), graph._signature())
