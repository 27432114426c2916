"""ATen's long tail in terms of the table's ops: PyTorch's own decompositions, and those of random numbers."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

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
    addmv native_dropout fmax fmin hypot copysign
    signbit narrow_copy permute_copy view_copy bucketize diagonal_copy dist unsafe_chunk masked_scatter
    rrelu_with_noise_functional _batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward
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


_RANDOM: dict[str, Callable[..., Any]] = {
    "rand": partial(_draw, normal=False),
    "randn": partial(_draw, normal=True),
    "rand_like": partial(_draw_like, normal=False),
    "randn_like": partial(_draw_like, normal=True),
    "uniform": partial(_shifted, normal=False),
    "normal_functional": partial(_shifted, normal=True),
    **dict.fromkeys(("bernoulli", "bernoulli.p", "bernoulli.Tensor"), _bernoulli),
}


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    more = get_decompositions([getattr(aten, name) for name in _MORE.split()])
    table = dict(core_aten_decompositions().items()) | more
    kept = {op: function for op, function in table.items() if op not in TABLE}
    return kept | {find_op(name): function for name, function in _RANDOM.items()}
