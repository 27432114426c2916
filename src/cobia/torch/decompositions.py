"""ATen's long tail in terms of the table's ops: PyTorch's own decompositions, and a few of ours."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

from cobia.core import dispatch
from cobia.core.dtypes import as_dtype
from cobia.ops.random import Random
from cobia.torch.lowerings import TABLE
from cobia.torch.lowerings.table import find_op
from cobia.torch.split import why_unreadable
from cobia.torch.whole_ops import define, seed

aten = torch.ops.aten

# Beyond those that lead to Core ATen.
_MORE = """
    _batch_norm_no_update _batch_norm_with_update_functional addmv as_strided_copy batch_norm_backward
    bucketize diagonal_copy dist narrow_copy native_dropout permute_copy rrelu_with_noise_functional
    unbind_copy unsafe_chunk view_copy
"""

_DRAW = define(
    "draw(Tensor state, SymInt[] shape, ScalarType dtype, bool normal) -> Tensor",
    lambda state, shape, dtype, normal: dispatch.apply(
        Random(state.spec.fresh(shape, as_dtype(dtype)), normal), state
    ),
    lambda state, shape, dtype, normal: state.new_empty(shape, dtype=dtype),
)


def _draw_like(x: Any, *, normal: bool, dtype: Any = None, **settings: Any) -> Any:
    result = torch.empty_like(x, dtype=dtype, **settings)
    if why_unreadable(result):
        return NotImplemented
    return aten.copy(result, _DRAW(seed(result.device), result.shape, result.dtype, normal))


def _draw(shape: Any, *, normal: bool, **settings: Any) -> Any:
    return _draw_like(torch.empty(shape, **settings), normal=normal)


def _bernoulli(x: Any, p: Any = None, *, generator: Any = None) -> Any:
    if generator is not None:
        return NotImplemented
    draws = _draw_like(x, normal=False, dtype=torch.promote_types(x.dtype, torch.float32))
    return aten.copy(x, draws < (x if p is None else p))


def _shifted(x: Any, a: float = 0.0, b: float = 1.0, *, normal: bool, generator: Any = None) -> Any:
    """`a` and `b` are the mean and the deviation, or else the bounds."""
    if generator is not None or not x.is_floating_point():
        return NotImplemented
    return _draw_like(x, normal=normal) * (b if normal else b - a) + a


# The fast paths that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` take in inference.


def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if query.is_nested:
        return NotImplemented
    if query is key is value:
        projected = functional.linear(query, weight, bias).chunk(3, -1)
    else:
        projected = map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    is_seen = None if mask is None else (mask[:, None, None] if mask_type == 1 else mask) == 0
    weights = q.new_empty(0)
    if need_weights:
        scores = q @ k.mT * q.shape[-1] ** -0.5
        weights = (scores if mask is None else scores.where(is_seen, -torch.inf)).softmax(-1)
    y = weights @ v if need_weights else functional.scaled_dot_product_attention(q, k, v, is_seen)
    y = functional.linear(y.transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, weights.mean(1) if need_weights and average_weights else weights


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    if x.is_nested:
        return NotImplemented
    projections, (use_gelu, norm_first, eps), norms, layers = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Any) -> Any:
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *layers[:2])), *layers[2:])

    for branch, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = partial(functional.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=eps)
        x = x + branch(norm(x)) if norm_first else norm(x + branch(x))
    return x


_OWN: dict[str, Callable[..., Any]] = {
    "rand": partial(_draw, normal=False),
    "randn": partial(_draw, normal=True),
    "rand_like": partial(_draw_like, normal=False),
    "randn_like": partial(_draw_like, normal=True),
    "uniform": partial(_shifted, normal=False),
    "normal_functional": partial(_shifted, normal=True),
    **dict.fromkeys(("bernoulli", "bernoulli.p", "bernoulli.Tensor"), _bernoulli),
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    more = get_decompositions([getattr(aten, name) for name in _MORE.split()])
    table = dict(core_aten_decompositions().items()) | more
    kept = {op: function for op, function in table.items() if op not in TABLE}
    return kept | {find_op(name): function for name, function in _OWN.items()}
