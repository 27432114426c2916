"""The compiler's compound products: one kernel of ours, or their parts one after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cobia.core import dispatch
from cobia.core.backend import Problem
from cobia.core.tensor import Tensor
from cobia.cuda.ops.tensor_cores import tensor_cores
from cobia.cuda.ops.tensor_cores.back_to_back import back_to_back
from cobia.cuda.plan.composite import composite, write_all
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops.compound import BackToBack, ExtendedEpilogue
from cobia.ops.creation import uninitialized
from cobia.ops.elementwise import Elementwise
from cobia.ops.program import Node
from cobia.ops.reduce import Reduce


@providers.register
def _(op: ExtendedEpilogue, problem: Problem) -> Sequence[Provider]:
    return [tensor_cores, epilogue_apart]


@providers.register
def _(op: BackToBack, problem: Problem) -> Sequence[Provider]:
    return [back_to_back, products_apart]


def epilogue_apart(task: Task) -> Iterator[Candidate]:
    op, count = task.problem.op, len(task.problem.inputs)
    assert isinstance(op, ExtendedEpilogue)
    program = op.program

    def body(*tensors: Tensor) -> None:
        inputs, outputs = tensors[:count], list(tensors[count:])
        if op.keeps:
            dispatch.write(op.op, inputs[: op.arity], result := outputs.pop(0))
        else:
            result = dispatch.apply(op.op, *inputs[: op.arity])
        operands = [*(result.chunk(2, op.dim) if op.halves else [result]), *inputs[op.arity :]]
        computed = list(zip(program.results[: op.stored], outputs, strict=False))
        sources = {} if op.halves else {i: result for i, node in enumerate(program.nodes) if _is_first(node)}
        for node in program.results[op.stored :]:
            if node not in sources and node not in dict(computed):
                like = result.spec.fresh(operands[0].shape, program.nodes[node].dtype, result.spec.order)
                computed.append((node, uninitialized(like)))
        if computed:
            elementwise = Elementwise(program._replace(results=tuple(node for node, _ in computed)))
            write_all(elementwise, operands, [tensor for _, tensor in computed])
        rows = tuple(dim for dim in range(result.ndim) if dim != op.dim)
        for node, out in zip(program.results[op.stored :], outputs[op.stored :], strict=True):
            dispatch.write(Reduce("sum", rows, out.dtype), [(dict(computed) | sources)[node]], out)

    yield composite("apart", task, body)


def _is_first(node: Node) -> bool:
    return node.function == "input" and node.text == "0"


def products_apart(task: Task) -> Iterator[Candidate]:
    op = task.problem.op
    assert isinstance(op, BackToBack)

    def body(*tensors: Tensor) -> None:
        hidden = dispatch.apply(op.first, *tensors[: op.arity]).reshape(op.hidden)
        dispatch.write(op.second, [hidden, *tensors[op.arity : -1]], tensors[-1])

    yield composite("apart", task, body)
