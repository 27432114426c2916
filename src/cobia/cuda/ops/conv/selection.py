"""The order of a dense convolution's providers, the first of which an untuned call takes.

The rules are fitted to an H200's races on 800 problems of the sweep.
"""

from __future__ import annotations

from math import prod

from cobia.core.backend import Problem
from cobia.core.layout import MAX_ALIGN
from cobia.cuda.ops.conv.direct import direct
from cobia.cuda.ops.conv.general import implicit_gemm, narrow
from cobia.cuda.ops.conv.graphs import cudnn
from cobia.cuda.ops.conv.operands import is_pointwise, operands_of
from cobia.cuda.ops.conv.rewrites import (
    as_forward,
    as_gemv,
    as_matmul,
    by_groups,
    merged_groups,
    over_images,
    padded,
    repacked,
    stores_any_layout,
)
from cobia.cuda.ops.conv.stem import stem
from cobia.cuda.ops.conv.unfolding import col2im, unfolded
from cobia.cuda.ops.tensor_cores import tensor_cores
from cobia.cuda.plan.composite import unfused
from cobia.cuda.tuning.candidates import Provider
from cobia.ops import fused
from cobia.ops.conv import Conv, ConvBackwardData, ConvBackwardFilter

_OF_DATA_GRADIENT: list[Provider] = [
    cudnn,
    as_matmul,
    tensor_cores,
    padded,
    unfused,
    repacked,
    as_forward,
    col2im,
    direct,
]
_OF_OTHERS: list[Provider] = [
    cudnn, as_matmul, tensor_cores, by_groups, merged_groups, padded, unfused, stem, repacked, unfolded,
    as_gemv, narrow, direct, over_images,
]  # fmt: skip

# In multiplications.
_TINY = 1 << 22  # Up to here one call of cuDNN is as fast as anything, and compiles nothing.
_WORTH_A_COMPILE = 1 << 28  # Of a kernel on tensor cores, which takes about a second.

_LONG_FILTER = 16  # Taps, with which cuDNN has no fast engine for groups.
_FILLS_THE_GPU = 1 << 20  # Results, for cuDNN's float32 engines, which do not split their sums.


def dense_providers(problem: Problem) -> list[Provider]:
    op = operands_of(problem)[0]
    usual, first = _OF_DATA_GRADIENT if isinstance(op, ConvBackwardData) else _OF_OTHERS, _favourites(problem)
    return [*dict.fromkeys([*(each for each in first if each in usual), *usual]), implicit_gemm]


def _favourites(problem: Problem) -> list[Provider]:
    """Those that are likely to beat cuDNN's first engine. One that does not suit offers nothing."""
    op, x, w, y = operands_of(problem)
    depth = prod(w.shape[1:])
    on_tensor_cores = x.dtype.is_low_precision or problem.options.tf32
    is_planar = not all(spec.is_channels_last for spec in (x, w, y))
    if y.numel * depth <= _TINY:
        return []
    if op.geometry.groups > 1:
        apart = [by_groups] * (prod(w.shape[2:]) >= _LONG_FILTER)
        return [merged_groups, *apart, repacked] if on_tensor_cores else []
    if is_pointwise(problem):
        has_odd_planes = is_planar and prod(y.shape[2:]) * y.dtype.itemsize % MAX_ALIGN
        return [repacked] if has_odd_planes and on_tensor_cores else [as_matmul, repacked]
    if on_tensor_cores:
        return _on_tensor_cores(problem, is_planar)
    if isinstance(op, ConvBackwardData):
        return [as_forward, repacked, col2im]
    # cuBLASLt's float32 kernels are faster than cuDNN's by more than writing out the patches costs.
    is_large = y.numel >= _FILLS_THE_GPU and x.shape[1] > 4 and (is_planar or x.ndim > 4)
    return [] if isinstance(op, Conv) and (is_large or depth < 16) else [unfolded]


def _on_tensor_cores(problem: Problem, is_planar: bool) -> list[Provider]:
    op, x, w, y = operands_of(problem)
    is_strided, is_fused = prod(op.geometry.stride) > 1, isinstance(problem.op, fused.Fused)
    if isinstance(op, ConvBackwardData) and is_strided:
        return [as_forward, repacked]
    if x.shape[1] * x.dtype.itemsize % MAX_ALIGN or prod(w.shape[2:]) == 1:
        return [stem, unfolded, repacked]
    is_large = y.numel * prod(w.shape[1:]) >= _WORTH_A_COMPILE
    if is_planar:  # cuDNN would transpose too, with slower kernels.
        return [tensor_cores, repacked] if is_large and stores_any_layout(problem) else [repacked]
    # Its heuristics are good where the channels fill its tiles, and can be four times off where they do not.
    has_ragged_tiles = (x.shape[1] % 64 or y.shape[1] % 64) and min(x.shape[1], y.shape[1]) > 32
    is_ours = is_large and (has_ragged_tiles or is_fused) and not isinstance(op, ConvBackwardFilter)
    return [tensor_cores] if is_ours else []
