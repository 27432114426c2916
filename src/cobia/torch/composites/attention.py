"""Attention, which ATen runs by one of four kernels or else in parts, each with its own saved values."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from cobia.core import dispatch
from cobia.core.tensor import Tensor
from cobia.ops.attention import Attention
from cobia.torch.decompositions import decompose
from cobia.torch.overrides import original, override
from cobia.torch.whole_ops import WholeOp, seed


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, state: Any, p: float, causal: bool, scale: Any, grouped: bool
) -> list[Tensor]:
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    op = Attention(scale, causal, grouped=grouped, has_mask=mask is not None, dropout_p=p)
    operands = [_with_dense_rows(each) for each in (q, k, v, mask, state) if each is not None]
    return [dispatch.apply(op, *operands)]


def _with_dense_rows(x: Tensor) -> Tensor:
    """The model may have asked for this with a `contiguous()`, which the interpreter has left out."""
    if x.ndim < 2 or x.strides[-1] in (0, 1) or x.shape[-1] == 1:
        return x
    return x.contiguous()


def _fake_attention(q: Any, k: Any, v: Any, mask: Any, _: Any, p: float, causal: bool, *rest: Any) -> Any:
    attend = original("scaled_dot_product_attention")
    return [torch.empty_like(attend(q, k, v, mask, p, causal, scale=rest[0], enable_gqa=rest[1]))]


ATTENTION = WholeOp(
    "attention",
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? state, float dropout_p, bool causal, "
    "float? scale, bool grouped",
    _attend,
    _fake_attention,
    (Attention,),
    residuals=2,
    family="matmul",
)


@override("scaled_dot_product_attention")
def _attention(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa and k.shape[-3] != v.shape[-3]:
        return NotImplemented
    state = seed(q.device) if dropout_p else None
    return ATTENTION(q, k, v, attn_mask, state, dropout_p, is_causal, scale, enable_gqa)[0]


# The fast paths that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` take in inference.


@decompose("_native_multi_head_attention")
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


@decompose("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    if x.is_nested:
        return NotImplemented
    projections, (use_gelu, norm_first, eps), norms, layers = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Any) -> Any:
        arguments: Any = x, x, x, width, heads, *projections, mask, False, False, mask_type
        return _multi_head_attention(*arguments)[0]

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *layers[:2])), *layers[2:])

    for branch, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = partial(functional.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=eps)
        x = x + branch(norm(x)) if norm_first else norm(x + branch(x))
    return x
