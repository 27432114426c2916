"""Reading an FX graph of ATen ops, whose nodes hold their values' shapes and strides as fake tensors."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

SCALARS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)


class Boundary(NamedTuple):
    """What is known of a graph's inputs and outputs."""

    kind: Literal["inference", "forward", "backward"]
    weights: frozenset[fx.Node]  # Parameters and buffers.
    frozen: frozenset[fx.Node] = frozenset()  # Those of them that may be taken for constants.
    private: frozenset[fx.Node] = frozenset()  # Outputs that only cobia's backward pass reads.


def traced(node: fx.Node) -> Any:
    return node.meta.get("val")


def is_tensor(node: fx.Node) -> bool:
    return isinstance(traced(node), torch.Tensor)


def wide_dtype(x: Any) -> Any:
    """That of arithmetic on a floating-point tensor."""
    return torch.promote_types(x.dtype, torch.float32)


def tensors_of(node: fx.Node) -> list[Any]:
    """Its value, or the tensors among its several."""
    value = traced(node)
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def is_residual(node: fx.Node) -> bool:
    """Whether it is one of a whole op's residuals, whose fake tensor says nothing of it."""
    is_ours = node.target is operator.getitem and getattr(node.args[0].target, "namespace", "") == "cobia"
    return is_ours and traced(node).dtype is torch.uint8


def outputs_of(graph: fx.Graph) -> Sequence[Any]:
    return graph.output_node().args[0]  # type: ignore[no-any-return]


def base_of(node: fx.Node) -> fx.Node:
    """The node whose memory this one is a view of, or else itself."""
    while _is_view(node) or (node.target is operator.getitem and _is_view(node.args[0])):
        node = node.args[0]
    return node


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def symbols_of(node: fx.Node) -> set[Any]:
    return set(
        free_symbols(tensors_of(node) or ([traced(node)] if isinstance(traced(node), torch.SymInt) else []))
    )


class Sizes:
    """The values that a graph's symbolic sizes have in one call."""

    def __init__(self, inputs: Iterable[tuple[fx.Node, Any]]) -> None:
        self._values: dict[Any, int] = {}
        for node, value in inputs:
            fake = traced(node)
            pairs: Iterable[tuple[Any, Any]] = [(fake, value)]
            if is_tensor(node):
                pairs = zip(fake.shape, value.shape, strict=False)
            self._values |= {size.node.expr: known for size, known in pairs if isinstance(size, torch.SymInt)}

    def strides(self, node: fx.Node, shape: Sequence[int]) -> tuple[int, ...] | None:
        """Those that PyTorch gives a node's value, which has this shape. None if that is unknown."""
        if is_residual(node):
            return None
        fake, values = traced(node), self._values
        own = {size.node.expr: n for size, n in zip(fake.shape, shape, strict=True) if type(size) is not int}
        strides = [n if type(n) is int else n.node.expr.xreplace(values | own) for n in fake.stride()]
        return None if any(getattr(n, "free_symbols", None) for n in strides) else tuple(map(int, strides))
