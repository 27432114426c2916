"""`explain`: how each candidate for a call fares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cobia.core import dispatch
from cobia.core.backend import Problem, Verdict, backend_for
from cobia.core.interceptor import Observer, current_interceptor
from cobia.core.op import Op
from cobia.core.options import current_options
from cobia.core.subgraph import Subgraph
from cobia.core.tensor import Tensor


@dataclass
class Explanation:
    """Print it. `ops` pairs a description of each op with the verdicts on its candidates."""

    ops: list[tuple[str, list[Verdict]]] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n\n".join(f"{title}\n{_table(verdicts)}" for title, verdicts in self.ops)

    __repr__ = __str__


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Try every candidate for each op that `function(*args, **kwargs)` would run, under the current options.

    The function is followed, not run, and the candidates work on scratch memory: no array changes.
    """
    recorder = _Recorder()
    current_interceptor.call_with(recorder, function, *args, **kwargs)
    explanation = Explanation()
    for problem in recorder.problems:
        idle = all(spec.numel == 0 for spec in problem.outputs)
        verdicts = [] if idle else backend_for(problem.outputs[0].device).explain(problem)
        explanation.ops.append((str(problem), verdicts))
    return explanation


class _Recorder(Observer):
    is_eager = True

    def __init__(self) -> None:
        self.problems: dict[Problem, None] = {}

    def apply(self, op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
        specs = tuple(tensor.spec for tensor in inputs)
        outputs = op.infer(*specs)
        self._record(Problem(op, specs, outputs, current_options.value))
        return [Tensor.without_data(spec) for spec in outputs]

    def write(self, op: Op, inputs: Sequence[Tensor], out: Tensor) -> None:
        problem = Problem(op, tuple(tensor.spec for tensor in inputs), (out.spec,), current_options.value)
        self._record(dispatch.lowered(problem))

    def read(self, tensor: Tensor, how: str) -> None:
        pass  # Real arrays may be read, and placeholders raise by themselves.

    def _record(self, problem: Problem) -> None:
        """A subgraph has no candidates of its own, but its steps do."""
        op = problem.op
        steps = op.steps(problem.inputs, problem.options) if isinstance(op, Subgraph) else [problem]
        self.problems.update(dict.fromkeys(steps))


def _table(verdicts: Sequence[Verdict]) -> str:
    rows = [("  candidate", "time", "workspace", "deterministic", "")]
    for verdict in sorted(verdicts, key=lambda verdict: (verdict.seconds is None, verdict.seconds)):
        rows.append(
            (
                ("* " if verdict.chosen else "  ") + verdict.name,
                "" if verdict.seconds is None else f"{verdict.seconds * 1e6:.1f} us",
                "" if verdict.workspace is None else f"{verdict.workspace:,} B",
                {None: "", True: "yes", False: "no"}[verdict.deterministic],
                f"refused: {verdict.refused}" if verdict.refused else "",
            )
        )
    name, time, space, fixed = (max(len(row[column]) for row in rows) for column in range(4))
    return "\n".join(
        f"{a:<{name}}  {b:>{time}}  {c:>{space}}  {d:<{fixed}}  {e}".rstrip() for a, b, c, d, e in rows
    )
