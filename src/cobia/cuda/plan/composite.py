"""Candidates that are made of other ops, written as plain code on tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from cobia.core import dispatch
from cobia.core.interceptor import current_interceptor
from cobia.core.layout import MAX_ALIGN, Spec
from cobia.core.op import Op
from cobia.core.plan import WORKSPACE, Plan, Pointer, concatenate
from cobia.core.tensor import Tensor
from cobia.cuda.tuning.candidates import Candidate, Task
from cobia.driver.allocator import ALIGNMENT
from cobia.ops import fused
from cobia.ops.conversion import convert
from cobia.ops.creation import uninitialized
from cobia.ops.elementwise import Elementwise

_WORTH_TRANSPOSING = 1 << 20  # Bytes. With fewer, a second launch costs more than it saves.


class _Recorder:
    """The interceptor that plans each op of a composite's body, with its temporaries in the workspace."""

    def __init__(self, task: Task, operands: Sequence[Tensor]) -> None:
        self.steps: list[tuple[Plan, list[Pointer]]] = []
        self.temporaries = 0  # Bytes.
        self._task = task
        self._bases = {tensor.buffer: Pointer(base, -tensor.address) for base, tensor in enumerate(operands)}

    def apply(self, op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = [Tensor.without_data(spec) for spec in op.infer(*(tensor.spec for tensor in inputs))]
        for tensor in outputs:
            self._bases[tensor.buffer] = Pointer(WORKSPACE, self.temporaries - tensor.address)
            self.temporaries += tensor.spec.nbytes + -tensor.spec.nbytes % ALIGNMENT
        self.add(op, inputs, outputs)
        return outputs

    def write(self, op: Op, inputs: Sequence[Tensor], out: Tensor) -> None:
        self.add(op, inputs, [out])

    def read(self, tensor: Tensor, how: str) -> None:
        pass  # Tensors without data raise by themselves.

    def add(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        plan = self._task.plan_op(op, [t.spec for t in inputs], [t.spec for t in outputs])
        self.steps.append((plan, [self._pointer(tensor) for tensor in (*inputs, *outputs)]))

    def _pointer(self, tensor: Tensor) -> Pointer:
        base, offset = self._bases[tensor.buffer]
        return Pointer(base, offset + tensor.address)


def composite(name: str, task: Task, body: Callable[..., None]) -> Candidate:
    """The candidate that does the ops which `body(*inputs, *outputs)` runs, in turn."""

    def build() -> Plan:
        operands = [Tensor.without_data(spec) for spec in task.problem.operands]
        recorder = _Recorder(task, operands)
        current_interceptor.call_with(recorder, body, *operands)
        parts = [plan.rebased(pointers, recorder.temporaries) for plan, pointers in recorder.steps]
        return concatenate(f"{name}({', '.join(part.name for part in parts)})", parts)

    return Candidate(name, build, composite=True)


def write_all(op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """`dispatch.write` with several outputs, in a composite's body."""
    recorder = current_interceptor.value
    assert isinstance(recorder, _Recorder)
    recorder.add(op, inputs, outputs)


def is_packed(tensor: Tensor | Spec, order: Sequence[int]) -> bool:
    """Whether a tensor or a spec is as the libraries like it best: dense in `order`, and aligned."""
    spec = tensor.spec if isinstance(tensor, Tensor) else tensor
    return spec.is_dense_in(order) and spec.align == MAX_ALIGN


def packed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor if is_packed(tensor, order) else convert(tensor, tensor.dtype, tuple(order))


def write_by_way_of(order: Sequence[int], op: Op, inputs: Sequence[Tensor], out: Tensor) -> None:
    """Run `op` into `out`. If that is not packed, the epilogue makes the copy from a temporary that is."""
    if is_packed(out, order):
        return dispatch.write(op, inputs, out)
    core, operands, _, extras = fused.split(op, inputs)
    finish(op, dispatch.apply(core, *operands), *extras, out)


def finish(op: Op, result: Tensor, *rest: Tensor) -> None:
    """Write `result` to the last of `rest`, through the epilogue of `op` if it has one."""
    if isinstance(op, fused.Fused):
        dispatch.write(Elementwise(op.epilogue), [result, *rest[:-1]], rest[-1])
    else:
        rest[-1].copy_(result)


def copy_each(results: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    for result, out in zip(results, outputs, strict=True):
        out.copy_(result)


def in_input_layout(task: Task) -> Iterator[Candidate]:
    """The op, with its first result laid out like its input, and then a copy that transposes it in tiles.

    It is for kernels whose threads follow the input, and whose stores to another layout would not coalesce.
    """
    op, (x, *_), (y, *_), _ = problem = task.problem
    arity = len(problem.inputs)

    def body(*tensors: Tensor) -> None:
        out, *others = tensors[arity:]
        result = uninitialized(y.fresh(order=x.order))
        write_all(op, tensors[:arity], [result, *others])
        out.copy_(result)

    inner = [[dim for dim in spec.order if dim in x.moving_dims][-1:] for spec in (x, y)]
    if inner[0] != inner[1] and y.nbytes >= _WORTH_TRANSPOSING:
        yield composite("in the input's layout", task, body)


def unfused(task: Task) -> Iterator[Candidate]:
    """The op, and then its epilogue as a kernel of its own."""

    def body(*tensors: Tensor) -> None:
        *inputs, out = tensors
        core, operands, _, extras = fused.split(task.problem.op, inputs)
        if out.dtype is operands[0].dtype:
            dispatch.write(core, operands, result := out)
        else:
            result = dispatch.apply(core, *operands)
        finish(task.problem.op, result, *extras, out)

    if isinstance(task.problem.op, fused.Fused):
        # These take any epilogue and are in the race already. Without one they would be another compile.
        options = task.problem.options
        without = options._replace(exclude=tuple(sorted({*options.exclude, "mma", "wgmma"})))
        parts = task._replace(problem=task.problem._replace(options=without)) if task.thorough else task
        yield composite("unfused", parts, body)
