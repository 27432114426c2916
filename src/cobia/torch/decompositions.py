"""ATen's long tail in terms of the table's ops: PyTorch's own decompositions, and a few of ours."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._inductor import inductor_prims

from cobia.torch.lowerings import TABLE
from cobia.torch.lowerings.table import Function, find_op

# Beyond those that lead to Core ATen.
_MORE = """
    _batch_norm_no_update _batch_norm_with_update_functional addmv as_strided_copy batch_norm_backward
    bucketize diagonal_copy dist narrow_copy native_dropout permute_copy rrelu_with_noise_functional
    unbind_copy unsafe_chunk view_copy
"""

# Dynamo writes `addcmul_` and its kin with this op of Inductor's.
_own: dict[Any, Callable[..., Any]] = {inductor_prims.fma: lambda a, b, c: a * b + c}


def decompose(overloads: str) -> Callable[[Function], Function]:
    """Enter a function of PyTorch's tensors for these overloads. It may return `NotImplemented`."""

    def enter(function: Function) -> Function:
        _own.update(dict.fromkeys(map(find_op, overloads.split()), function))
        return function

    return enter


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _MORE.split()])
    table = dict(core_aten_decompositions().items()) | more
    return {op: function for op, function in table.items() if op not in TABLE} | _own
