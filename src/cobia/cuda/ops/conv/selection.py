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
    over_pixels,
    padded,
    repacked,
)
from cobia.cuda.ops.conv.stem import stem
from cobia.cuda.ops.conv.unfolding import col2im, unfolded
from cobia.cuda.ops.tensor_cores import tensor_cores
from cobia.cuda.plan.composite import unfused
from cobia.cuda.tuning.candidates import Provider
from cobia.ops.conv import ConvBackwardData, ConvBackwardFilter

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
    as_gemv, narrow, direct, over_pixels,
]  # fmt: skip

# In multiplications.
_WORTH_A_RACE = 1 << 20  # Of kernels that are compiled for their shares of the work.
_TINY = 1 << 22  # Up to here one call of cuDNN is as fast as anything, and compiles nothing.
_WORTH_A_COMPILE = 1 << 28  # Of a kernel on tensor cores, which takes about a second.

_NARROW = 48  # Channels, up to which the libraries' tiles are mostly empty.
_LONG_FILTER = 16  # Taps, with which cuDNN has no fast engine for groups.
_FILLS_THE_GPU = 1 << 20  # Results, for cuDNN's float32 engines, which do not split their sums.


def dense_providers(problem: Problem) -> list[Provider]:
    op, _, w, y = operands_of(problem)
    usual = _OF_DATA_GRADIENT if isinstance(op, ConvBackwardData) else _OF_OTHERS
    size = y.numel * prod(w.shape[1:])
    usual = [each for each in usual if size >= _WORTH_A_RACE or each not in (direct, over_pixels)]
    first = _favourites(problem) if size > _TINY else []
    return [*dict.fromkeys([*(each for each in first if each in usual), *usual]), implicit_gemm]


def _favourites(problem: Problem) -> list[Provider]:
    """Those that are likely to beat cuDNN's first engine. One that does not suit offers nothing."""
    op, x, w, y = operands_of(problem)
    on_tensor_cores = x.dtype.is_low_precision or problem.options.tf32
    is_planar = not all(spec.is_channels_last for spec in (x, w, y))
    if op.geometry.groups > 1:
        return _of_groups(problem, is_planar)
    if is_pointwise(problem):
        return _of_pointwise(problem, is_planar)
    return _on_tensor_cores(problem, is_planar) if on_tensor_cores else _in_float32(problem, is_planar)


def _of_groups(problem: Problem, is_planar: bool) -> list[Provider]:
    op, x, w, _ = operands_of(problem)
    depth, is_strided = w.shape[1], prod(op.geometry.stride) > 1
    # cuDNN has fast engines for 16 bits, channels-last, in groups whose width is a power of two.
    fewest = 64 if is_planar else 16
    suits_cudnn = x.dtype.is_low_precision and depth >= fewest and depth.bit_count() == 1
    first = [direct] * (not suits_cudnn or (is_strided and isinstance(op, ConvBackwardData)))
    if not (x.dtype.is_low_precision or problem.options.tf32):
        return [*first]
    return [*first, merged_groups, *[by_groups] * (prod(w.shape[2:]) >= _LONG_FILTER), repacked]


def _of_pointwise(problem: Problem, is_planar: bool) -> list[Provider]:
    op, x, w, y = operands_of(problem)
    outputs, channels = w.shape[:2]
    is_gradient = isinstance(op, ConvBackwardFilter)
    if not x.dtype.is_low_precision:
        return [*[direct] * (is_gradient and max(outputs, channels) <= _NARROW), as_matmul, repacked]
    read = [spec for spec in problem.inputs[: 1 + is_gradient] if not spec.is_channels_last]
    has_odd_planes = read and prod(y.shape[2:]) * y.dtype.itemsize % MAX_ALIGN
    # Beyond these channels, it pays to copy odd planes for wgmma.
    if has_odd_planes and outputs * channels > (outputs + channels) * (
        _NARROW if is_gradient else 3 * _NARROW
    ):
        return [repacked]
    return [over_pixels, as_matmul, repacked] if is_planar else [as_matmul]


def _in_float32(problem: Problem, is_planar: bool) -> list[Provider]:
    op, x, w, y = operands_of(problem)
    overlaps = prod(w.shape[2:]) > prod(op.geometry.stride)
    depth = y.shape[1] if isinstance(op, ConvBackwardData) else x.shape[1]
    if isinstance(op, ConvBackwardFilter):
        is_narrow = overlaps and w.shape[0] * w.shape[1] <= _NARROW * 2 * _NARROW
        return [direct, unfolded] if is_narrow else [unfolded, direct]
    first = [direct] * (overlaps and depth <= _NARROW)
    if isinstance(op, ConvBackwardData):
        return [*first, as_forward, repacked, col2im]
    # cuBLASLt's float32 kernels are faster than cuDNN's by more than writing out the patches costs.
    is_large = y.numel >= _FILLS_THE_GPU and depth > 4 and (is_planar or x.ndim > 4)
    return [*first] if is_large or prod(w.shape[1:]) < 16 else [*first, unfolded]


def _on_tensor_cores(problem: Problem, is_planar: bool) -> list[Provider]:
    op, x, w, y = operands_of(problem)
    (outputs, channels), taps, strides = w.shape[:2], prod(w.shape[2:]), prod(op.geometry.stride)
    is_gradient, is_transposed = isinstance(op, ConvBackwardFilter), isinstance(op, ConvBackwardData)
    if is_gradient:
        is_narrow = outputs * channels <= _NARROW * 2 * _NARROW
    else:  # wgmma needs 32 channels, in whole runs.
        depth = outputs if is_transposed else channels
        is_narrow = depth < 32 or depth % 8 > 0 or min(outputs, channels) < 16
        is_narrow |= is_planar and max(outputs, channels) <= 32
    first = [stem, *[direct] * (is_narrow and taps > strides and x.dtype.is_low_precision)]
    if is_transposed and strides > 1:
        return [*first, as_forward, repacked]
    if channels * x.dtype.itemsize % MAX_ALIGN or (taps == 1 and is_planar):
        return [*first, unfolded, repacked]
    # Our model of wgmma is within half of the best, where cuDNN's heuristics can be five times off.
    ours: list[Provider] = (
        [over_pixels, tensor_cores] if y.numel * channels * taps >= _WORTH_A_COMPILE else []
    )
    return [*first, *ours, narrow, repacked]
