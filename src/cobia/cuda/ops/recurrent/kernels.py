"""Our own kernels for the steps of a recurrent layer. `recurrence.cuh` explains their stages and teams."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import gcd, prod
from typing import NamedTuple

from cobia.core.dtypes import DType
from cobia.core.layout import MAX_ALIGN, Spec
from cobia.core.options import Options
from cobia.core.plan import NULL, Command, Plan, Pointer
from cobia.cuda.plan.kernel import ceil_div, kernel_plan, power_of_two
from cobia.cuda.plan.params import Constant, views
from cobia.cuda.tuning.candidates import Candidate, Task
from cobia.ops.recurrence import GATES, Layer, Recurrence, RecurrenceBackward

_CELLS = ("relu", "tanh", "lstm", "gru")  # As the kernels number them.
_FORWARD = "gates weight_hh bias_hh weight_hr h0 c0 lengths y hn cn unprojected before kept"
_BACKWARD = "d_y d_hn d_cn weight_hh weight_hr kept before lengths d_gates d_recurrent d_h d_h0 d_c0"

# An SM reads about this many bytes of weights in the time that one more launch takes.
_BYTES_OF_A_LAUNCH = 256 << 10
_MOST_BYTES_A_STEP = 48 << 20  # Of weights from L2, up to which we beat cuDNN's standard algorithm.


class _Tiling(NamedTuple):
    name: str
    stepwise: bool
    rows: int
    threads: int
    mma: bool = False


_WHOLE = _Tiling("one launch, a block a sequence", False, 1, 512)
_STEPWISE = _Tiling("a launch a step", True, 4, 128)
_ON_TENSOR_CORES = _Tiling("a launch a step, on tensor cores", True, 16, 256, mma=True)


def _weight_bytes(layer: Layer, dtype: DType) -> int:
    return prod(layer.shapes["weight_hh"]) * dtype.itemsize


def _tilings(layer: Layer, dtype: DType) -> list[_Tiling]:
    """The likely fastest first."""
    has_fragments = dtype.is_low_precision and gcd(layer.hidden, layer.width) % 8 == 0
    stepwise = [*[_ON_TENSOR_CORES] * has_fragments, _STEPWISE]
    return [*stepwise, _WHOLE] if _weight_bytes(layer, dtype) >= _BYTES_OF_A_LAUNCH else [_WHOLE, *stepwise]


def beats_two_launches_a_step(layer: Layer, x: Spec, options: Options) -> bool:
    """As cuDNN's standard algorithm has, whose product is the better one for a large batch."""
    tiling = _tilings(layer, x.dtype)[0]
    nbytes = _weight_bytes(layer, x.dtype) * layer.directions * ceil_div(x.shape[1], tiling.rows)
    return nbytes <= _MOST_BYTES_A_STEP and not options.excludes(tiling.name)


def own_kernels(task: Task) -> Iterator[Candidate]:
    op = task.problem.op
    assert isinstance(op, Recurrence | RecurrenceBackward)
    for tiling in _tilings(op.layer, task.problem.inputs[0].dtype):
        yield Candidate(tiling.name, partial(_plan, task, op, tiling))


def cell_constants(op: Recurrence | RecurrenceBackward, dtype: DType) -> dict[str, Constant]:
    return {
        "T": dtype,
        "CELL": _CELLS.index(op.layer.cell),
        "HIDDEN": op.layer.hidden,
        "DIRECTIONS": op.layer.directions,
        "LENGTHS": op.lengths,
        "BIAS": isinstance(op, Recurrence) and op.layer.bias,
        "KEEPS": isinstance(op, Recurrence) and op.keeps,
    }


def _plan(task: Task, op: Recurrence | RecurrenceBackward, tiling: _Tiling) -> Plan:
    layer, operands, forward = op.layer, task.problem.operands, isinstance(op, Recurrence)
    (steps, batch, *_), dtype = operands[0].shape, operands[0].dtype
    length = gcd(layer.hidden, layer.width, MAX_ALIGN // dtype.itemsize)
    units, size = (layer.hidden, layer.width) if forward else (layer.width, GATES[layer.cell] * layer.hidden)
    team = min(power_of_two(size // length), 32)
    if not tiling.stepwise:  # All units at once if they fit, but no load of less than a sector.
        team = min(team, max(tiling.threads // power_of_two(units), 2))
    team = max(team, tiling.rows)
    threads = min(tiling.threads, max(power_of_two(units * team), 32))
    if tiling.mma:
        threads = tiling.threads * (2 if size >= 2048 and not forward else 1)
    units_a_block = 8 if tiling.mma else threads // team
    tiles = min(ceil_div(layer.hidden, units_a_block), 65535) if tiling.stepwise else 1
    given = dict(zip(op.roles, views(operands), strict=True))
    arrays = {role: given.get(role) for role in (_FORWARD if forward else _BACKWARD).split()}
    kernel = kernel_plan(
        task.context,
        "recurrence" if forward else "recurrence_backward",
        constants={
            **cell_constants(op, dtype),
            "WIDTH": layer.width,
            "PROJECTS": bool(layer.projection),
            "STEPWISE": tiling.stepwise,
            "MMA": tiling.mma,
            "ROWS": tiling.rows,
            "TEAM": team,
            "VEC": length,
        },
        params={**arrays, "only": Pointer(NULL), "p": {"steps": steps, "batch": batch}},
        grid=(ceil_div(batch, tiling.rows), tiles, layer.directions),
        threads=threads,
    )
    stages = steps * (2 if layer.projection else 1) + (not forward)
    # The stage goes as an operand, so that all launches share one call.
    ((call, (*pointers, _)),) = kernel.commands
    launches = range(stages if tiling.stepwise else 1)
    return Plan(tiling.name, tuple(Command(call, (*pointers, Pointer(NULL, stage))) for stage in launches))
