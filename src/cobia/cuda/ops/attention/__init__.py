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
    return _for_dtype(problem, kernels.tensor_cores, kernels.general)


@providers.register
def _(op: AttentionBackward, problem: Problem) -> Sequence[Provider]:
    return _for_dtype(problem, backward.tensor_cores, backward.general)


def _for_dtype(problem: Problem, tensor_cores: Provider, general: Provider) -> Sequence[Provider]:
    dtype = problem.inputs[0].dtype
    if dtype.is_half:
        return [graphs.cudnn, tensor_cores, general]
    return [tensor_cores, general] if dtype is dtypes.float32 else [general]
