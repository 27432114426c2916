"""Putting the idioms that are found in Dynamo's graph together again, as single calls of PyTorch's.

AOTAutograd then traces the functions here, like any others in the graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from cobia.compiler import idioms
from cobia.compiler.idiom_calls import BUILDERS, Library
from cobia.core.layout import inverse
from cobia.torch.terms import NodeTerm, call_name, example, terms_of

TORCH = Library(torch, functional, torch.broadcast_shapes, torch.promote_types)


def recompose(module: fx.GraphModule) -> None:
    for each in module.modules():  # A checkpointed function is a graph of its own.
        if isinstance(each, fx.GraphModule):
            _recompose(each.graph)
            each.recompile()


def _recompose(graph: fx.Graph) -> None:
    erased: set[fx.Node] = set()
    for term in reversed(terms_of(graph)):  # The last node of an idiom comes first, with its weight and bias.
        root = term.node
        if root in erased or (idiom := idioms.recognize(term)) is None:
            continue
        operands = fx.node.map_aggregate(tuple(idiom), lambda x: x.node if isinstance(x, NodeTerm) else x)
        if (inner := _inner_nodes(root, operands)) is None:
            continue
        result = example(root)
        order = sorted(range(result.ndim), key=lambda dim: -_hint(result.stride(dim)))
        with graph.inserting_before(root):
            call = graph.call_function(_recomposed, (type(idiom).__name__, operands, result.dtype, order))
        call.meta = root.meta
        root.replace_all_uses_with(call)
        for node in sorted(inner, reverse=True):
            graph.erase_node(node)
        erased |= inner


def _hint(size: Any) -> int:
    return size if type(size) is int else size.node.hint or 0


def _inner_nodes(root: fx.Node, operands: Any) -> set[fx.Node] | None:
    """Those from the operands to `root`. None if anything else reads one, which would then be done twice."""
    leaves: set[fx.Node] = set()
    fx.node.map_arg(operands, leaves.add)
    inner, waiting = set(), [root]
    while waiting:
        inner.add(node := waiting.pop())
        reads = node.args[:1] if call_name(node) in ("to", "type_as") else node.all_input_nodes
        waiting += [
            each for each in reads if each not in leaves | inner and isinstance(example(each), torch.Tensor)
        ]
    return inner if all(inner.issuperset(node.users) for node in inner - {root}) else None


def _recomposed(idiom: str, operands: Sequence[Any], dtype: Any, order: Sequence[int]) -> Any:
    """With the dtype and strides of the code that it replaces, whatever autocast made of that."""
    with torch.autocast(operands[0].device.type, enabled=False):
        result = BUILDERS[idiom](TORCH, dtype, *operands).to(dtype)
    if list(order) == sorted(order):
        return result.contiguous()
    return result.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse(order))
