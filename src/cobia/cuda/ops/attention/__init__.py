"""Attention and its gradient: cuDNN, our kernels for tensor cores, and general ones."""

from __future__ import annotations

from collections.abc import Sequence

from cobia.core.backend import Problem
from cobia.cuda.ops.attention import backward, graphs, kernels
from cobia.cuda.tuning.candidates import Provider, providers
from cobia.ops.attention import Attention, AttentionBackward


@providers.register
def _(op: Attention, problem: Problem) -> Sequence[Provider]:
    if not problem.inputs[0].dtype.is_half:
        return [kernels.general]
    return [graphs.cudnn, kernels.tensor_cores, kernels.general]


@providers.register
def _(op: AttentionBackward, problem: Problem) -> Sequence[Provider]:
    if not problem.inputs[0].dtype.is_half:
        return [backward.general]
    return [graphs.cudnn, backward.tensor_cores, backward.general]
