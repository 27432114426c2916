"""The order of a dense convolution's providers, the first of which an untuned call takes.

The rules are fitted to an H200's and an H100's times on about 1,000 problems of the sweep.
"""

from __future__ import annotations

from math import prod

from cobia.core.backend import Problem
from cobia.core.layout import MAX_ALIGN
from cobia.cuda.ops.conv.direct import direct
from cobia.cuda.ops.conv.general import implicit_gemm, narrow
from cobia.cuda.ops.conv.graphs import cudnn
from cobia.cuda.ops.conv.operands import has_planar_operand, is_pointwise, operands_of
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
_TINY = 1 << 22  # Up to here cuDNN is as fast as anything, and compiles nothing. Groups cost it launches.
_WORTH_A_COMPILE = 1 << 27  # Of a kernel on tensor cores, which takes about a second.

_NARROW = 48  # Channels, up to which the libraries' tiles are mostly empty.
_MOST_SHIFTED = 128  # Multiplications for each element of the images.
_LONG_FILTER = 16  # Taps, with which cuDNN has no fast engine for groups.
_FILLS_THE_GPU = 1 << 20  # Results, for cuDNN's float32 engines, which do not split their sums.


def dense_providers(problem: Problem) -> list[Provider]:
    op, _, w, y = operands_of(problem)
    usual = _OF_DATA_GRADIENT if isinstance(op, ConvBackwardData) else _OF_OTHERS
    size = y.numel * prod(w.shape[1:])
    usual = [each for each in usual if size >= _WORTH_A_RACE or each not in (direct, over_pixels)]
    first = _favourites(problem) if size > (_WORTH_A_RACE if op.geometry.groups > 1 else _TINY) else []
    return [*dict.fromkeys([*(each for each in first if each in usual), *usual]), implicit_gemm]


def _favourites(problem: Problem) -> list[Provider]:
    """Those that are likely to beat cuDNN's first engine. One that does not suit offers nothing."""
    op, is_planar = operands_of(problem)[0], has_planar_operand(problem)
    if not problem.allows_tensor_cores:
        return _in_float32(problem, is_planar)
    if op.geometry.groups > 1:
        return _of_groups(problem, is_planar)
    return _of_pointwise(problem, is_planar) if is_pointwise(problem) else _of_windows(problem, is_planar)


def _of_groups(problem: Problem, is_planar: bool) -> list[Provider]:
    op, _, w, _ = operands_of(problem)
    # cuDNN has fast engines for channels-last groups whose width is a power of two.
    suits_cudnn = w.shape[1] >= (64 if is_planar else 16) and w.shape[1].bit_count() == 1
    has_phases = isinstance(op, ConvBackwardData) and prod(op.geometry.stride) > 1
    apart = [by_groups] * (prod(w.shape[2:]) >= _LONG_FILTER)
    return [*[direct] * (has_phases or not suits_cudnn), merged_groups, *apart, repacked]


def _of_pointwise(problem: Problem, is_planar: bool) -> list[Provider]:
    op, _, w, y = operands_of(problem)
    (outputs, channels), plane = w.shape[:2], prod(y.shape[2:])
    is_gradient, image = isinstance(op, ConvBackwardFilter), problem.inputs[0]
    if not is_planar or not plane * y.dtype.itemsize % MAX_ALIGN:
        return [over_pixels, as_matmul, repacked]
    # Odd planes are either shifted in shared memory, for mma, or copied, for wgmma.
    is_light = outputs * channels <= _MOST_SHIFTED * (outputs + channels)
    if is_gradient:
        return [over_pixels, repacked] if is_light else [repacked]
    if image.is_channels_last:
        return [tensor_cores, repacked]
    return [as_matmul, repacked] if is_light and image.shape[1] == max(outputs, channels) else [repacked]


def _in_float32(problem: Problem, is_planar: bool) -> list[Provider]:
    op, x, w, y = operands_of(problem)
    if op.geometry.groups > 1:
        return [direct]
    if is_pointwise(problem):
        is_narrow = isinstance(op, ConvBackwardFilter) and max(w.shape[:2]) <= _NARROW
        return [*[direct] * is_narrow, as_matmul, repacked]
    overlaps = prod(w.shape[2:]) > prod(op.geometry.stride)
    depth = y.shape[1] if isinstance(op, ConvBackwardData) else x.shape[1]
    if isinstance(op, ConvBackwardFilter):
        is_narrow = overlaps and w.shape[0] * w.shape[1] <= _NARROW * 2 * _NARROW
        return [direct, unfolded] if is_narrow else [unfolded, direct]
    if isinstance(op, ConvBackwardData):
        deepest = 64 if prod(op.geometry.stride) > 1 else _NARROW
        return [*[direct] * (overlaps and depth <= deepest), as_forward, col2im]
    first = [direct] * (overlaps and depth <= _NARROW)
    # cuBLASLt's float32 kernels are faster than cuDNN's by more than writing out the patches costs.
    is_large = y.numel >= _FILLS_THE_GPU and depth > 4 and (is_planar or x.ndim > 4)
    return [*first] if is_large or prod(w.shape[1:]) < 16 else [*first, unfolded]


def _of_windows(problem: Problem, is_planar: bool) -> list[Provider]:
    op, x, w, y = operands_of(problem)
    (outputs, channels), taps, strides = w.shape[:2], prod(w.shape[2:]), prod(op.geometry.stride)
    is_gradient, is_transposed = isinstance(op, ConvBackwardFilter), isinstance(op, ConvBackwardData)
    if is_gradient:
        is_narrow = outputs * channels <= _NARROW * 64 or channels < 32
    else:  # wgmma needs 32 channels, in whole runs.
        is_narrow = min(outputs, channels) < 32 or (outputs if is_transposed else channels) % 8 > 0
        is_narrow |= is_planar and max(outputs, channels) <= 32
    first = [stem, *[direct] * (is_narrow and taps > strides and x.dtype.is_low_precision)]
    if is_transposed and (strides > 1 or outputs * x.dtype.itemsize % MAX_ALIGN):
        return [*first, as_forward, repacked]
    if channels * x.dtype.itemsize % MAX_ALIGN or (taps == 1 and is_planar):
        return [*first, unfolded, repacked]
    # Our model of wgmma is within half of the best, where cuDNN's heuristics can be five times off.
    is_ours = taps == 1 or y.numel * channels * taps >= _WORTH_A_COMPILE
    return [*first, *[over_pixels, tensor_cores] * is_ours, narrow, repacked]
