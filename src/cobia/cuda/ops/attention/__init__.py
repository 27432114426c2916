"""Attention and its gradient: cuDNN, our kernels for tensor cores, and general ones."""

from __future__ import annotations

from collections.abc import Sequence

from cobia.core import dtypes
from cobia.core.backend import Problem
from cobia.cuda.ops.attention import backward, graphs, kernels
from cobia.cuda.tuning.candidates import Provider, providers
from cobia.ops.attention import Attention, AttentionBackward


@providers.register
def _(op: Attention, problem: Problem) -> Sequence[Provider]:
    dtype = problem.inputs[0].dtype
    if dtype is dtypes.float64:
        return [kernels.general]
    return [graphs.cudnn if dtype.is_half else kernels.matrix_vector, kernels.tensor_cores, kernels.general]


@providers.register
def _(op: AttentionBackward, problem: Problem) -> Sequence[Provider]:
    dtype = problem.inputs[0].dtype
    if dtype is dtypes.float64:
        return [backward.general]
    return [*[graphs.cudnn] * dtype.is_half, backward.tensor_cores, backward.general]
