"""Layer and RMS norm, and their gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from cobia.core.backend import Plan, Problem
from cobia.core.layout import Spec
from cobia.cuda.ops.reduce import SummedParts
from cobia.cuda.ops.rows import Rows, Teams
from cobia.cuda.plan.kernel import Constant, ceil_div
from cobia.cuda.plan.launches import Launches
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops.layer_norm import RowNorm, RowNormBackward
from cobia.ops.reduce import Reduce

_ROLES = "X ADDEND WEIGHT BIAS Y MEAN RSTD SUM DY DX D_WEIGHT D_BIAS".split()  # noqa: SIM905
_MOST_HELD = 8


@providers.register
def _(op: RowNorm, problem: Problem) -> Sequence[Provider]:
    return [norm]


@providers.register
def _(op: RowNormBackward, problem: Problem) -> Sequence[Provider]:
    return [one_pass, two_passes]


def _constants(op: RowNorm, operands: dict[str, Spec]) -> dict[str, Constant]:
    positions = {role.upper(): position for position, role in enumerate(operands)}
    parameter = next(
        (operands[role] for role in ("weight", "bias", "d_bias") if role in operands), operands["x"]
    )
    return {
        **{role: positions.get(role, -1) for role in _ROLES},
        "Parameter": parameter.dtype,
        "ABOUT_MEAN": op.about_mean,
        "CENTER": op.center,
    }


def _operands(problem: Problem) -> dict[str, Spec]:
    assert isinstance(problem.op, RowNorm | RowNormBackward)
    return dict(zip(problem.op.roles, problem.operands, strict=True))


def norm(task: Task) -> Iterator[Candidate]:
    op, operands = task.problem.op, _operands(task.problem)
    assert isinstance(op, RowNorm)
    rows = Rows(task.context, task.problem.operands, operands["x"].ndim - 1)
    # A few rows cannot fill the GPU, and then more threads for each are what shortens the wait.
    shares = (1, 2, 4) if rows.count < task.context.sm_count else (4, 2, 8)
    arrays = 1 + op.addend
    choices = rows.teams(shares if task.thorough else shares[:1], _MOST_HELD // arrays, exact=True)
    for teams in rows.with_shelves(choices, arrays):
        yield Candidate(
            f"row_norm {teams}",
            partial(rows.plan, "row_norm", teams, _constants(op, operands), epsilon=op.eps),
        )


def _backward_teams(rows: Rows, task: Task) -> Iterator[Teams]:
    # A thread holds two rows of two arrays, the weight, and two sums for each element.
    return rows.teams((1, 2, 3) if task.thorough else (1,), 3, largest=512, exact=True)


def one_pass(task: Task) -> Iterator[Candidate]:
    op, operands = task.problem.op, _operands(task.problem)
    assert isinstance(op, RowNormBackward)
    wanted = [role for role in operands if role in ("d_weight", "d_bias")]
    parts = {role: operands[role].fresh(dtype=operands["x"].dtype.accumulator) for role in wanted}
    rows = Rows(task.context, list((operands | parts).values()), operands["x"].ndim - 1)
    if not wanted or not operands["x"].numel:
        return

    def build(name: str, teams: Teams, blocks: int) -> Plan:
        count, constants = len(operands), _constants(op.norm, operands) | {"BLOCKS": blocks}
        grid = min(task.context.sm_count * blocks, rows.blocks(teams))
        first = rows.plan("norm_backward", teams, constants, grid=grid)
        steps = [(first, [*range(count - len(parts)), *range(count, count + len(parts))])]
        for at, (role, part) in enumerate(parts.items(), count):
            steps.append((_sum_of_parts(task, part, grid, operands[role]), [at, at - len(parts)]))
        return Launches(name, steps, [ceil_div(part.nbytes * grid, 256) * 256 for part in parts.values()])

    for teams in _backward_teams(rows, task):
        # More threads on an SM hide more latency, until their registers spill.
        counts = (384, 512, 768) if task.thorough and rows.blocks(teams) > task.context.sm_count else (384,)
        for blocks in dict.fromkeys(max(threads // rows.threads(teams), 1) for threads in counts):
            name = f"norm_backward {teams}, {blocks} blocks an SM"
            if teams.held:
                yield Candidate(name, partial(build, name, teams, blocks))


def _sum_of_parts(task: Task, part: Spec, count: int, out: Spec) -> Plan:
    options = task.problem.options._replace(tune=False, workspace_limit=0)
    inputs = (SummedParts.stacked(part, count),)
    return task.plan(Problem(Reduce("sum", (0,), out.dtype), inputs, (out.unsqueeze(0),), options))


def two_passes(task: Task) -> Iterator[Candidate]:
    """The input's gradient, and then the parameters' if any are wanted. It needs no workspace."""
    op, operands = task.problem.op, _operands(task.problem)
    assert isinstance(op, RowNormBackward)
    own = {role: spec for role, spec in operands.items() if role not in ("d_weight", "d_bias")}
    x = operands["x"]
    rows = Rows(task.context, list(own.values()), x.ndim - 1)

    def build(name: str, teams: Teams) -> Plan:
        steps = []
        if x.numel:
            steps.append(
                (rows.plan("norm_backward", teams, _constants(op.norm, own) | {"BLOCKS": 1}), range(len(own)))
            )
        if len(own) < len(operands):
            columns, alone = Rows(task.context, task.problem.operands, x.ndim - 1, vectors=False), Teams(1, 0)
            grid = ceil_div(columns.runs, columns.threads(alone))
            plan = columns.plan("norm_parameters", alone, _constants(op.norm, operands), grid=grid)
            steps.append((plan, range(len(operands))))
        return Launches(name, steps)

    slow = len(own) < len(operands) and rows.count > 1024
    for teams in list(_backward_teams(rows, task))[: 1 if len(own) < len(operands) else None]:
        name = f"norm_backward {teams}" + ", norm_parameters" * (len(own) < len(operands))
        yield Candidate(name, partial(build, name, teams), last_resort=slow)
