"""cuDNN's engines for a graph, as candidates."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from cobia.core import dtypes
from cobia.core.backend import Plan, Problem
from cobia.cuda.tuning.candidates import Candidate, LibraryPlan, Refused, Task

if TYPE_CHECKING:
    from cobia.cudnn.engines import Engine
    from cobia.cudnn.graph import GraphBuilder
    from cobia.cudnn.plan import ExecutionPlan

# How far down the heuristics' list a race looks. An engine that compiles at run time takes about a second.
_MOST_PRECOMPILED = 16
_MOST_COMPILED = 4


class EnginePlan(LibraryPlan):
    def __init__(self, name: str, plan: ExecutionPlan, deterministic: bool = True) -> None:
        self.name = name
        self.workspace = plan.workspace
        self.deterministic = deterministic
        self._plan = plan
        self._execute = plan.execute

    def run(self, pointers: Sequence[int], workspace: int, stream: Any) -> None:
        self._execute(pointers, workspace, stream)

    def recipe(self) -> str:
        return self._plan.serialize()


def candidates(
    task: Task,
    graph: GraphBuilder,
    *,
    worth_compiling: bool = False,
    quirks: Callable[[Engine], str | None] = lambda engine: None,
) -> Iterator[Candidate]:
    """`graph` has one tensor for each of the problem's operands, in their order.

    Engines that compile at run time are left to races, unless the problem is `worth_compiling` for.
    `quirks` gives a reason against an engine that its notes do not.
    """
    from cobia.cudnn.handle import handle_for

    handle = handle_for(task.context.ordinal)
    if task.recipe:
        name, recipe = task.recipe
        yield Candidate(name, lambda: EnginePlan(name, graph.load_plan(handle, recipe)))
        return
    left = {False: _MOST_PRECOMPILED, True: _MOST_COMPILED if task.thorough or worth_compiling else 0}
    # A race looks at all, to say why it refuses them. A plain call would spend 10 ms on that.
    exact = task.problem.inputs[0].dtype is dtypes.float32 and not task.problem.options.tf32
    limit, without = (None, []) if task.thorough else (8, ["tensor_core"] * exact)
    objections = set()
    for engine in graph.finalize(handle).engines(limit=limit, without=without):
        compiles = "runtime_compilation" in engine.behaviors
        if objection := _objection(engine, task.problem) or quirks(engine):
            if (engine.index, objection) not in objections:  # Once will do for all its settings.
                objections.add((engine.index, objection))
                yield Candidate(f"cuDNN eng{engine.index}", partial(_refuse, objection))
        elif left[compiles]:
            left[compiles] -= 1
            yield Candidate(f"cuDNN {engine.name}", partial(_build, engine))


def _refuse(objection: str) -> Plan:
    raise Refused(objection)


def _build(engine: Engine) -> Plan:
    return EnginePlan(f"cuDNN {engine.name}", engine.build(), "nondeterministic" not in engine.notes)


def transforms(engine: Engine) -> bool:
    """Whether it convolves by FFT or by Winograd's method. Some engines note only the size of their tiles."""
    return any(note.startswith(("fft", "winograd")) for note in engine.notes)


def _objection(engine: Engine, problem: Problem) -> str | None:
    dtype, notes = problem.inputs[0].dtype, engine.notes
    if "down_convert_inputs" in notes:
        return "it rounds the inputs to a narrower type"
    if (
        "reduced_precision_reduction" in notes
        and dtype.is_low_precision
        and not problem.options.sum_in_16_bits
    ):
        return "it sums in 16 bits"
    if transforms(engine) and dtype.is_low_precision:
        return "its transform is too inexact in 16 bits"
    if "tensor_core" in notes and dtype is dtypes.float32 and not problem.options.tf32:
        return "it uses TF32, and tf32 is off"
    if "nondeterministic" in notes and problem.options.deterministic:
        return "it is not deterministic"
    return None
