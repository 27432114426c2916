"""Kernels that stand in for some of ATen's composite ops while AOTAutograd traces.

PyTorch takes these ops apart above autograd, where no table of decompositions has a say. Each kernel here
calls one of cobia's whole ops, or returns `NotImplemented` to leave a call as PyTorch would have it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree

import cobia as cb
from cobia.core import dispatch
from cobia.core.tensor import Tensor
from cobia.ops.attention import Attention
from cobia.ops.creation import uninitialized
from cobia.ops.dropout import Dropout
from cobia.ops.layer_norm import RowNorm
from cobia.ops.recurrence import Layer, Recurrence
from cobia.ops.recurrent_library import WholeLayer
from cobia.ops.strides import memory_format
from cobia.torch.lowerings.table import find_op
from cobia.torch.residuals import gradients
from cobia.torch.split import why_unreadable
from cobia.torch.whole_ops import WholeOp, define, seed

aten = torch.ops.aten
Kernel = Callable[..., Any]

_KEYS = (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd)
_kernels: dict[Any, Kernel] = {}
_originals: dict[Any, Kernel] = {}


def override(overload: str) -> Callable[[Kernel], Kernel]:
    op = find_op(overload)
    _originals[op] = op.py_kernels.get(_KEYS[0]) or partial(op._op_dk, _KEYS[0])

    def enter(function: Kernel) -> Kernel:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            is_ours = tensors[0].is_floating_point() and all(map(_is_plain, tensors))
            result = function(*args, **kwargs) if is_ours else NotImplemented
            return _originals[op](*args, **kwargs) if result is NotImplemented else result

        _kernels[op] = kernel
        return function

    return enter


def _is_plain(x: Any) -> bool:
    """A subclass, or a transform such as `vmap`, knows only ATen's ops."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(x)
    if type(x) not in (FunctionalTensor, FakeTensor) or is_wrapped or why_unreadable(x):
        return False
    return torch.autograd.forward_ad._current_level < 0 and 0 not in (n for n in x.shape if type(n) is int)


@contextmanager
def installed() -> Iterator[None]:
    """Only Python's dispatcher sees them, which is on for the thread that traces. Dynamo holds a lock."""
    before = {op: op.py_kernels for op in _kernels}
    try:
        for op, kernel in _kernels.items():
            keys = [key for key in _KEYS if key is _KEYS[0] or key in op.py_kernels]
            op.py_kernels = op.py_kernels | dict.fromkeys(keys, kernel)
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in before.items():
            op.py_kernels = kernels
            op._dispatch_cache.clear()


# Attention


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, state: Any, p: float, causal: bool, scale: Any, grouped: bool
) -> list[Tensor]:
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    op = Attention(scale, causal, grouped=grouped, has_mask=mask is not None, dropout_p=p)
    return [dispatch.apply(op, q, k, v, *(each for each in (mask, state) if each is not None))]


def _fake_attention(q: Any, k: Any, v: Any, mask: Any, _: Any, p: float, causal: bool, *rest: Any) -> Any:
    original = _originals[aten.scaled_dot_product_attention.default]
    return [torch.empty_like(original(q, k, v, mask, p, causal, scale=rest[0], enable_gqa=rest[1]))]


_ATTENTION = WholeOp(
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
    return _ATTENTION(q, k, v, attn_mask, state, dropout_p, is_causal, scale, enable_gqa)[0]


# RMS norm and dropout

_RMS_NORM = WholeOp(
    "rms_norm",
    "Tensor input, Tensor? weight, SymInt[] shape, float? eps",
    lambda x, weight, shape, eps: [cb.rms_norm(x, shape, weight, eps)],
    lambda x, weight, shape, eps: [
        torch.empty_like(_originals[aten.rms_norm.default](x, shape, weight, eps))
    ],
    (RowNorm,),
    residuals=3,
)


@override("rms_norm")
def _rms_norm(x: Any, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    dtypes = x.dtype, torch.promote_types(x.dtype, torch.float32)
    if (weight is not None and weight.dtype not in dtypes) or (eps or 0) < 0:
        return NotImplemented
    return _RMS_NORM(x, weight, shape, eps)[0]


_DROPOUT = define(
    "dropout(Tensor input, Tensor state, float p) -> Tensor",
    lambda x, state, p: dispatch.apply(Dropout(p), x, state),
    lambda x, state, p: torch.empty_like(x),
)


class _Linear(torch.autograd.Function):  # type: ignore[misc]
    """A linear map and its transpose. Neither keeps its operand, as a `WholeOp` would."""

    @staticmethod
    def forward(ctx: Any, x: Any, function: Kernel, transpose: Kernel) -> Any:
        ctx.transpose = transpose
        return function(x)

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        return ctx.transpose(cotangent), None, None


@override("dropout")
def _dropout(x: Any, p: float, train: bool) -> Any:
    if not (train and 0 < p <= 1):
        return NotImplemented
    state = seed(x.device)
    drop = lambda x: _DROPOUT(x, state, p)  # noqa: E731
    return _Linear.apply(x, drop, drop)


# Resampling

_RESAMPLING = {
    "upsample_nearest1d": "nearest", "upsample_nearest2d": "nearest", "upsample_nearest3d": "nearest",
    "_upsample_nearest_exact1d": "nearest-exact", "_upsample_nearest_exact2d": "nearest-exact",
    "_upsample_nearest_exact3d": "nearest-exact", "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear", "upsample_bicubic2d": "bicubic", "upsample_trilinear3d": "trilinear",
    "_upsample_bilinear2d_aa": "bilinear", "_upsample_bicubic2d_aa": "bicubic",
}  # fmt: skip
_SAMPLING = "str op, SymInt[]? size, bool? align_corners, float[]? factors"


def _interpolate(x: Tensor, op: str, size: Any, corners: bool | None, factors: Any) -> Tensor:
    return cb.interpolate(x, size, factors, _RESAMPLING[op], corners, antialias=op.endswith("_aa"))


def _fake_interpolate(x: Any, op: str, size: Any, corners: bool | None, factors: Any) -> Any:
    original = _originals[find_op(f"{op}.vec")]
    return torch.empty_like(original(x, size, *([] if corners is None else [corners]), factors))


def _interpolate_backward(grad: Tensor, shape: Sequence[int], *sampling: Any) -> Any:
    x = uninitialized(grad.spec.fresh(shape, order=memory_format(grad.spec)))
    return gradients(_interpolate, [x, *sampling], grad)[0]


_INTERPOLATE = define(f"interpolate(Tensor input, {_SAMPLING}) -> Tensor", _interpolate, _fake_interpolate)
_INTERPOLATE_BACKWARD = define(
    f"interpolate_backward(Tensor cotangent, SymInt[] shape, {_SAMPLING}) -> Tensor",
    _interpolate_backward,
    lambda grad, shape, *_: grad.new_empty(shape),
)


def _upsample(op: str, x: Any, size: Any, *rest: Any) -> Any:
    sampling = op, size, rest[0] if len(rest) > 1 else None, rest[-1]
    shape = x.shape
    return _Linear.apply(
        x, lambda x: _INTERPOLATE(x, *sampling), lambda grad: _INTERPOLATE_BACKWARD(grad, shape, *sampling)
    )


for _op in _RESAMPLING:
    override(f"{_op}.vec")(partial(_upsample, _op))


# Recurrent nets, a layer at a time

_WEIGHTS = [
    f"{kind}_l0{suffix}"
    for suffix in ("", "_reverse")
    for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
]


def _recur(x: Tensor, h: Tensor, c: Tensor | None, *rest: Any) -> list[Tensor]:
    *given, cell = rest
    weights = {name: weight for name, weight in zip(_WEIGHTS, given, strict=True) if weight is not None}
    if c is not None:
        y, states = cb.lstm(x, weights, (h, c))
        return [y, *states]
    return list(cb.gru(x, weights, h) if cell == "gru" else cb.rnn(x, weights, h, nonlinearity=cell))


def _fake_layer(x: Any, h: Any, c: Any, *_: Any) -> list[Any]:
    y = x.new_empty(*x.shape[:2], h.shape[0] * h.shape[2])
    return [y, *(state.new_empty(state.shape) for state in (h, c) if state is not None)]


_LAYER = WholeOp(
    "recurrent_layer",
    f"Tensor input, Tensor h, Tensor? c, {', '.join(f'Tensor? {name}' for name in _WEIGHTS)}, str cell",
    _recur,
    _fake_layer,
    (Recurrence, WholeLayer),
    residuals=6,
    family="rnn",
)


def _network(cell: str, x: Any, hx: Any, parameters: Sequence[Any], *settings: Any) -> tuple[Any, ...]:
    bias, depth, dropout, train, bidirectional, batch_first = settings
    states, directions = hx if cell == "lstm" else [hx], 1 + bidirectional
    if torch.is_autocast_enabled(x.device.type) and x.dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        x, states, parameters = pytree.tree_map(lambda each: each.to(dtype), (x, states, list(parameters)))
    projects = states[0].shape[2] != states[-1].shape[2]
    kinds = Layer(cell, 1, 1, projects, directions, bias).shapes
    remaining, finals = iter(parameters), []
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(depth):
        weights = {
            f"{kind}_l0{end}": next(remaining) for end in ("", "_reverse")[:directions] for kind in kinds
        }
        h, c, *_ = *(state[layer * directions : (layer + 1) * directions] for state in states), None
        x = torch.dropout(x, dropout, train) if layer and dropout else x
        x, *final = _LAYER(x, h, c, *map(weights.get, _WEIGHTS), cell)
        finals.append(final)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


for _op, _cell in {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}.items():
    override(f"{_op}.input")(partial(_network, _cell))


# On a GPU these two are fused kernels of PyTorch's, with a workspace of their own.


@override("lstm_cell")
def _lstm_cell(x: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    gates = aten.linear(x, w_ih, b_ih) + aten.linear(hx[0], w_hh, b_hh)
    entry, forget, candidate, output = gates.chunk(4, 1)
    c = forget.sigmoid() * hx[1] + entry.sigmoid() * candidate.tanh()
    return output.sigmoid() * c.tanh(), c


@override("gru_cell")
def _gru_cell(x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    by_input, by_state = aten.linear(x, w_ih, b_ih).chunk(3, 1), aten.linear(h, w_hh, b_hh).chunk(3, 1)
    reset, update = ((by_input[gate] + by_state[gate]).sigmoid() for gate in (0, 1))
    candidate = (by_input[2] + reset * by_state[2]).tanh()
    return (h - candidate) * update + candidate


# Bags of embeddings


def _bag(
    weight: Tensor, scales: Any, indices: Tensor, offsets: Tensor, mode: int, *rest: Any
) -> list[Tensor]:
    settings = {"per_sample_weights": scales, "include_last_offset": rest[0], "padding_idx": rest[1]}
    return [cb.embedding_bag(indices, weight, offsets, mode=("sum", "mean", "max")[mode], **settings)]


_BAG = WholeOp(
    "embedding_bag",
    "Tensor weight, Tensor? scales, Tensor indices, Tensor offsets, int mode, bool has_last, int? padding",
    _bag,
    lambda weight, _, __, offsets, mode, has_last, ___: [
        weight.new_empty(offsets.shape[0] - has_last, weight.shape[1])
    ],
)


@override("embedding_bag.padding_idx")
def _embedding_bag(weight: Any, indices: Any, offsets: Any, by_frequency: bool, *rest: Any) -> Any:
    mode, sparse, scales, has_last, padding = rest
    if by_frequency or sparse or indices.ndim != 1:
        return NotImplemented
    # `F.embedding_bag` returns only the first. The others are for ATen's backward op.
    return _BAG(weight, scales, indices, offsets, mode, has_last, padding)[0], *[offsets.new_empty(0)] * 3
