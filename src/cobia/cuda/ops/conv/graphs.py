"""A convolution and its epilogue as a cuDNN graph."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from cobia.core.backend import Problem
from cobia.core.dtypes import float32
from cobia.core.layout import MAX_ALIGN, Spec, channels_last, dense_strides
from cobia.cuda import libraries
from cobia.cuda.libraries import engines
from cobia.cuda.ops.conv.operands import mirrored, operands_of
from cobia.cuda.tuning.candidates import Candidate, Refused, Task
from cobia.ops.conv import Conv, ConvBackwardData, ConvBackwardFilter

if TYPE_CHECKING:
    from cobia.cudnn.graph import GraphBuilder

_ACTIVATIONS = {
    "relu": "relu_fwd",
    "sigmoid": "sigmoid_fwd",
    "tanh": "tanh_fwd",
    "silu": "swish_fwd",
    "gelu": "gelu_fwd",
    "gelu_tanh": "gelu_approx_tanh_fwd",
}
# An engine's number holds within one minor version, and its speed on one architecture.
_MEASURED = {(919, 90)}


def cudnn(task: Task) -> Iterator[Candidate]:
    libraries.require(libraries.CUDNN, task.context)
    op, x, w, y = operands_of(task.problem)
    # Otherwise its workspace holds padded or transposed copies too.
    needs_no_copies = op.geometry.groups == 1 and all(
        each.is_channels_last and each.shape[1] % 8 == 0 for each in (x, y)
    )
    float32_result = 4 * w.numel if needs_no_copies else None
    return engines.candidates(
        task, graph_of(task.problem), float32_result=float32_result, first=_best_engines(task)
    )


def _best_engines(task: Task) -> tuple[int, ...]:
    """Where its heuristics often name an engine that is ten times slower."""
    problem, version = task.problem, partial(libraries.version_of, task.context)
    op, x, w, _ = operands_of(problem)
    if (version("cudnn") // 100, version("sm")) not in _MEASURED:
        return ()
    is_float32 = x.dtype is float32 and not problem.options.tf32
    if isinstance(op, Conv) and is_float32 and op.geometry.groups == 1:
        return (70,) if op is problem.op else (44,)
    if op is not problem.op or (w.shape[1] == 1 and op.geometry.groups > 1):
        return ()
    if isinstance(op, ConvBackwardFilter):
        return (65,) if x.dtype.is_low_precision else (20,) if is_float32 and x.ndim < 5 else ()
    if op.geometry.groups == 1 or not x.dtype.is_low_precision:
        return ()
    if w.shape[1].bit_count() > 1:
        return (71, 45) if isinstance(op, Conv) else (64, 57)
    return (62, 22) if isinstance(op, Conv) else (67, 46, 22)


def graph_of(problem: Problem) -> GraphBuilder:
    from cobia.cudnn.graph import GraphBuilder, Window

    op, geometry = operands_of(problem)[0], mirrored(problem)
    if geometry is None:
        raise Refused("the output padding is a stride or more beyond the padding")
    if geometry.before != geometry.after and not isinstance(op, Conv):
        raise Refused("the padding is uneven, which its backward engines accept and then get wrong")
    if max(*geometry.stride, *geometry.before, *geometry.after, *geometry.dilation) >= 2**31:
        raise Refused("a stride, padding or dilation does not fit in 32 bits")
    pattern = libraries.epilogue_pattern(problem, list(_ACTIVATIONS))
    broadcast = [
        spec for at in pattern.addends if (spec := problem.inputs[at]).numel < problem.outputs[0].numel
    ]
    if len(broadcast) > 1 or any(len(spec.moving_dims) > 1 for spec in broadcast):
        # As with a bias for each sample. Engine 4 then reads misaligned addresses (seen in 9.19 on sm_90).
        raise Refused("its fused engines can fault on an addend that is broadcast, other than one bias")
    graph = GraphBuilder(problem.inputs[0].dtype.accumulator)
    nodes = [graph.tensor(spec) for spec in _as_cudnn_reads_them(problem)]
    first, second, y = nodes[0], nodes[1], nodes[-1]
    ones, zeros = (1,) * (geometry.rank == 1), (0,) * (geometry.rank == 1)
    window = Window(
        stride=ones + geometry.stride,
        before=zeros + geometry.before,
        after=zeros + geometry.after,
        dilation=ones + geometry.dilation,
    )
    # The precompiled engines match the residual before the bias, and no other order.
    steps = [("add", [nodes[position]]) for position in pattern.addends]
    if pattern.activation:
        steps.append((_ACTIVATIONS[pattern.activation], []))
    convolve = {
        Conv: graph.convolution,
        ConvBackwardData: graph.convolution_backward_data,
        ConvBackwardFilter: graph.convolution_backward_filter,
    }[type(op)]
    value = convolve(first, second, shape=y.shape, out=None if steps else y, **window)
    for number, (mode, others) in enumerate(steps, 1):
        value = graph.pointwise(mode, value, *others, out=y if number == len(steps) else None)
    return graph


def _as_cudnn_reads_them(problem: Problem) -> list[Spec]:
    """The operands with two or three spatial dimensions, and with strides that spell out one layout.

    cuDNN tells the layout from the strides of size-1 dimensions too.
    """
    # It is told each alignment, but its fused engines fault on a misaligned bias, and the rest are slow.
    if any(spec.align < MAX_ALIGN for spec in problem.operands):
        raise Refused(f"an operand is not aligned to {MAX_ALIGN} bytes")
    ndim = problem.outputs[0].ndim
    specs = [spec.broadcast((1,) * (ndim - spec.ndim) + spec.shape) for spec in problem.operands]
    if ndim == 3:
        specs, ndim = [spec.unsqueeze(2) for spec in specs], 4
    for order in (channels_last(ndim), range(ndim)):
        if all(spec.is_dense_in(order) for spec in specs):
            return [spec._replace(strides=dense_strides(spec.shape, order)) for spec in specs]
    raise Refused("the operands are not all dense in one layout")
