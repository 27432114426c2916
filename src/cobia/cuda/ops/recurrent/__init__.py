"""Recurrent layers: whole through cuDNN, or in parts around kernels of our own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cobia.core import dispatch
from cobia.core.backend import Problem
from cobia.core.tensor import Tensor
from cobia.cuda.ops.recurrent import kernels, library, persistent
from cobia.cuda.plan.composite import composite, copy_each
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops import recurrence
from cobia.ops.recurrence import Join, Recurrence, RecurrenceBackward, is_plain, plain
from cobia.ops.recurrent_library import LIBRARIES, WholeLayer, WholeLayerBackward

LIBRARIES["cuda"] = library.find_terms


@providers.register
def _for_join(op: Join, problem: Problem) -> Sequence[Provider]:
    return [copies]


@providers.register
def _for_steps(op: Recurrence | RecurrenceBackward, problem: Problem) -> Sequence[Provider]:
    if not all(map(is_plain, problem.operands)):
        return [repacked]
    return [persistent.persistent_kernels, kernels.own_kernels]


@providers.register
def _for_layers(op: WholeLayer | WholeLayerBackward, problem: Problem) -> Sequence[Provider]:
    if not all(map(is_plain, problem.operands)):
        return [repacked]
    # Only cuDNN can fill or read its reserve.
    return [library.cudnn, in_parts] if isinstance(op, WholeLayer) and not op.keeps else [library.cudnn]


def copies(task: Task) -> Iterator[Candidate]:
    op = task.problem.op
    assert isinstance(op, Join)

    def body(*tensors: Tensor) -> None:
        *inputs, out = tensors
        if sum(tensor.numel() for tensor in inputs) < op.size:
            out.fill_(0)
        for part, tensor in zip(op.parts(out, (tensor.shape for tensor in inputs)), inputs, strict=True):
            part.copy_(tensor)

    yield composite("copies", task, body)


def repacked(task: Task) -> Iterator[Candidate]:
    """For operands whose layout the compiler has changed."""
    op, count = task.problem.op, len(task.problem.inputs)

    def body(*tensors: Tensor) -> None:
        copy_each(dispatch.apply_all(op, list(map(plain, tensors[:count]))), tensors[count:])

    yield composite("repacked", task, body)


def in_parts(task: Task) -> Iterator[Candidate]:
    op = task.problem.op
    assert isinstance(op, WholeLayer)
    layer, count = op.layer, len(task.problem.inputs)

    def body(*tensors: Tensor) -> None:
        x, joined, *states = tensors[:count]
        parts = iter(op.terms.weights.parts(joined, [*layer.shapes.values()] * layer.directions))
        weights = [{name: next(parts) for name in layer.shapes} for _ in range(layer.directions)]
        copy_each(recurrence.in_parts(layer, x, weights, states, None), tensors[count:])

    yield composite("in parts", task, body)
