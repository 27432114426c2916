"""Random numbers and dropout, as pure functions of a state."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from cobia.core import dispatch
from cobia.core.dtypes import as_dtype
from cobia.ops.dropout import Dropout
from cobia.ops.random import Random
from cobia.torch.decompositions import decompose
from cobia.torch.nodes import wide_dtype
from cobia.torch.overrides import override
from cobia.torch.split import why_unreadable
from cobia.torch.whole_ops import LinearMap, define, seed

aten = torch.ops.aten

_DROPOUT = define(
    "dropout(Tensor input, Tensor state, float p) -> Tensor",
    lambda x, state, p: dispatch.apply(Dropout(p), x, state),
    lambda x, state, p: torch.empty_like(x),
)


@override("dropout")
def _dropout(x: Any, p: float, train: bool) -> Any:
    if not (train and 0 < p <= 1):
        return NotImplemented
    state = seed(x.device)
    drop = lambda x: _DROPOUT(x, state, p)  # noqa: E731
    return LinearMap.apply(x, drop, drop)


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


@decompose("bernoulli bernoulli.p bernoulli.Tensor")
def _bernoulli(x: Any, p: Any = None, *, generator: Any = None) -> Any:
    if generator is not None or why_unreadable(x):
        return NotImplemented
    draws = _draw_like(x, normal=False, dtype=wide_dtype(x))
    return aten.copy(x, draws < (x if p is None else p))


def _shifted(x: Any, a: float = 0.0, b: float = 1.0, *, normal: bool, generator: Any = None) -> Any:
    """`a` and `b` are the mean and the deviation, or else the bounds."""
    if generator is not None or not x.is_floating_point() or why_unreadable(x):
        return NotImplemented
    draws = _draw_like(x, normal=normal, dtype=wide_dtype(x))
    values = (draws * (b if normal else b - a) + a).to(x.dtype)
    return values if normal else values.where(values < b, a)  # Rounding may reach the bound that is left out.


for _normal, _name, _shift in ((False, "rand", "uniform"), (True, "randn", "normal_functional")):
    decompose(_name)(partial(_draw, normal=_normal))
    decompose(f"{_name}_like")(partial(_draw_like, normal=_normal))
    decompose(_shift)(partial(_shifted, normal=_normal))
