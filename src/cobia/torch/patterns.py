"""Putting the idioms that are found in Dynamo's graph together again, as single calls of PyTorch's.

AOTAutograd then traces the functions here, like any others in the graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from cobia.compiler import idioms
from cobia.core.layout import inverse
from cobia.torch.nodes import wide_dtype
from cobia.torch.terms import NodeTerm, example, terms_of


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
        reads = node.args[:1] if node.target in ("to", "type_as") else node.all_input_nodes
        waiting += [
            each for each in reads if each not in leaves | inner and isinstance(example(each), torch.Tensor)
        ]
    return inner if all(inner.issuperset(node.users) for node in inner - {root}) else None


def _recomposed(idiom: str, operands: Sequence[Any], dtype: Any, order: Sequence[int]) -> Any:
    """With the dtype and strides of the code that it replaces, whatever autocast made of that."""
    with torch.autocast(operands[0].device.type, enabled=False):
        result = _BUILDERS[idiom](dtype, *operands).to(dtype)
    if list(order) == sorted(order):
        return result.contiguous()
    return result.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse(order))


def _gelu(dtype: Any, x: Any, approximate: str) -> Any:
    return functional.gelu(x if x.is_floating_point() else x.to(dtype), approximate=approximate)


def _norm(dtype: Any, x: Any, dims: Sequence[int], eps: Any, is_centered: bool, *parameters: Any) -> Any:
    dtype = reduce(torch.promote_types, (each.dtype for each in (x, *parameters) if each is not None), dtype)
    last = tuple(range(x.ndim - len(dims), x.ndim))
    rows = x.to(dtype).movedim(tuple(dims), last)
    shape = rows.shape[last[0] :]
    weight, bias = (None if each is None else each.reshape(shape).to(dtype) for each in parameters)
    if is_centered:
        return functional.layer_norm(rows, shape, weight, bias, eps).movedim(last, tuple(dims))
    return functional.rms_norm(rows, shape, weight, eps).movedim(last, tuple(dims))


def _attention(
    dtype: Any, q: Any, k: Any, is_transposed: bool, v: Any, steps: Sequence[Any], dropout_p: Any
) -> Any:
    k = k.mT if is_transposed else k
    scores = _Scores(q.to(dtype), k.to(dtype))
    for name, *operands in steps:
        getattr(scores, name)(*operands)
    return scores.attend(v.to(dtype), dropout_p)


class _Scores:
    """`scale * q @ k.mT + bias`, without the product. Its methods are the steps of `idioms.Attention`."""

    def __init__(self, q: Any, k: Any) -> None:
        self._batch = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2])
        self._q, self._k = (x.expand(*self._batch, -1, -1) for x in (q, k))
        self._next_batch = self._batch  # A reshape waits for a mask: a last one would only spread masks out.
        self._scale: Any = 1.0
        self._bias: Any = None
        self._hidden: Any = None  # Where a fill has replaced the score.
        self._is_finite = False  # Whether any fill is.

    def mul(self, factor: Any) -> None:
        if isinstance(factor, int | float):
            self._scale *= factor
        else:
            self._q = (self._q * factor).to(self._k.dtype)
        if self._bias is not None:
            self._bias = self._bias * factor

    def div(self, divisor: Any) -> None:
        self.mul(1 / divisor)

    def add(self, bias: Any) -> None:
        if isinstance(bias, torch.Tensor):  # A number changes no softmax.
            self._catch_up()
            bias = bias if bias.dtype is self._q.dtype else bias.to(self._wide)
            self._bias = bias if self._bias is None else self._bias + bias

    def fill(self, mask: Any, where_true: bool, value: float) -> None:
        self._catch_up()
        mask = mask if where_true else ~mask
        self._hidden = mask if self._hidden is None else self._hidden | mask
        self._is_finite |= math.isfinite(value)
        bias = self._q.new_zeros((), dtype=self._wide) if self._bias is None else self._bias.to(self._wide)
        self._bias = torch.where(mask, value, bias)

    def reshape(self, shape: Sequence[Any]) -> None:
        matrix = self._q.shape[-2], self._k.shape[-2]
        self._next_batch = self._q.new_empty(*self._batch, *matrix).view(*shape).shape[:-2]

    def _catch_up(self) -> None:
        if (batch := self._next_batch) is self._batch:
            return
        self._q, self._k = (x.reshape(*batch, *x.shape[-2:]) for x in (self._q, self._k))
        self._bias, self._hidden = (self._rebatched(x, batch) for x in (self._bias, self._hidden))
        self._batch = batch

    def _rebatched(self, x: Any, batch: Sequence[Any]) -> Any:
        if x is None:
            return None
        while x.ndim > 2 and x.shape[0] == 1:
            x = x[0]
        if (count := x.ndim - 2) <= 0 or tuple(self._batch[-count:]) == tuple(batch[-count:]):
            return x  # It broadcasts as before.
        return x.expand(*self._batch, -1, -1).reshape(*batch, *x.shape[-2:])

    @property
    def _wide(self) -> Any:
        return wide_dtype(self._q)

    def attend(self, v: Any, dropout_p: Any) -> Any:
        q, bias, batch = self._q, self._bias, self._next_batch
        if self._is_finite:  # A query that sees no key weighs the filled ones alike, and gets no gradient.
            seen, filled = (
                bias.detach().where(each, -math.inf).amax(-1, True) for each in (~self._hidden, self._hidden)
            )
            q = torch.where(seen < filled, 0, q)
        v = v.expand(*batch, -1, -1).reshape(*self._batch, *v.shape[-2:])
        bias = None if bias is None else torch.atleast_2d(bias).to(q.device)
        y = functional.scaled_dot_product_attention(q, self._k, v, bias, dropout_p, scale=self._scale)
        return y.reshape(*batch, *y.shape[-2:])


_BUILDERS: dict[str, Callable[..., Any]] = {"Gelu": _gelu, "Norm": _norm, "Attention": _attention}
