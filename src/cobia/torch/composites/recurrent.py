"""Recurrent nets, a layer at a time. PyTorch would unroll them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

import cobia as cb
from cobia.core.tensor import Tensor
from cobia.ops.recurrence import Layer, Recurrence
from cobia.ops.recurrent_library import WholeLayer
from cobia.torch.overrides import override
from cobia.torch.whole_ops import WholeOp

aten = torch.ops.aten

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
