"""Convolution: which providers take a problem, and in what order an untuned call tries them."""

from __future__ import annotations

from collections.abc import Sequence

from cobia.core.backend import Problem
from cobia.cuda.ops.conv.depthwise import depthwise, is_depthwise
from cobia.cuda.ops.conv.depthwise_sliding import sliding
from cobia.cuda.ops.conv.depthwise_toeplitz import suits_tensor_cores, toeplitz
from cobia.cuda.ops.conv.general import implicit_gemm
from cobia.cuda.ops.conv.graphs import cudnn
from cobia.cuda.ops.conv.operands import operands_of
from cobia.cuda.ops.conv.selection import dense_providers
from cobia.cuda.plan.composite import unfused
from cobia.cuda.tuning.candidates import Provider, providers
from cobia.ops.conv import Convolution


@providers.register
def _(op: Convolution, problem: Problem) -> Sequence[Provider]:
    if not all(spec.numel for spec in operands_of(problem)[1:]):
        return [implicit_gemm]
    if is_depthwise(problem):
        own = (
            [toeplitz, sliding, depthwise] if suits_tensor_cores(problem) else [sliding, depthwise, toeplitz]
        )
        return [*own, cudnn, unfused, implicit_gemm]
    return dense_providers(problem)
