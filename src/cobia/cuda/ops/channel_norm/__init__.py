"""The reductions of batch, group and instance norm. Their other passes are elementwise programs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from math import prod

from cobia.core.backend import Problem
from cobia.core.layout import Spec, collapse
from cobia.core.plan import Plan, concatenate
from cobia.cuda.plan.kernel import THREADS, ceil_div, kernel_plan, power_of_two, run_length
from cobia.cuda.plan.params import Constant, Params, temporary, views
from cobia.cuda.tuning.candidates import Candidate, Provider, Task, providers
from cobia.ops.channel_norm import ChannelGradients, ChannelStatistics

_ROLES = "X DY MEAN VARIANCE RSTD WEIGHT SCALE SLOPE OFFSET D_WEIGHT D_BIAS PARTS".split()  # noqa: SIM905
_WARP = 32
_FEWEST_STEPS = 8  # Runs a thread, below which merging costs more than reading.
_MOST_STEPS = 256  # Bounds the rounding error of a thread's sums.
# Up to so many elements in all, and so many for a team, a second launch costs more than it saves.
_SMALL, _SHORT = 1 << 17, 2048


@providers.register
def _(op: ChannelStatistics | ChannelGradients, problem: Problem) -> Sequence[Provider]:
    return [channel_norm]


def channel_norm(task: Task) -> Iterator[Candidate]:
    reduction = _Reduction(task)
    x = task.problem.inputs[0]
    longest = max(reduction.groups.count(x.shape), x.numel // x.shape[1])
    suits_one = reduction.positions < 4 or (x.numel <= _SMALL and longest <= _SHORT)
    one = Candidate("channel_totals", reduction.totals, last_resort=x.numel > 16 * _SMALL and not suits_one)
    tilings = {reduction.tiling(blocks): None for blocks in (4, 2, 8)[: 3 if task.thorough else 1] if x.numel}
    two = [
        Candidate("channel_parts {}x{}, {} parts".format(*tiling), partial(reduction.in_parts, *tiling))
        for tiling in tilings
    ]
    yield from [one, *two] if suits_one else [*two, one]


class _Reduction:
    """A problem as samples, channels and positions. `channel_norm.cuh` explains them."""

    def __init__(self, task: Task) -> None:
        op, x = task.problem.op, task.problem.inputs[0]
        assert isinstance(op, ChannelStatistics | ChannelGradients)
        self._context, self._op, self.groups = task.context, op, op.groups
        self._operands = dict(zip(op.roles, task.problem.operands, strict=True))
        self._samples, self._channels = op.groups.table(x).shape[:2]
        self._images = x, self._operands.get("dy", x)
        dims = [dim for dim in x.order if dim > 1 or (dim == 0 and not op.groups.per_sample)]
        self._sizes, self._steps = collapse(
            [x.shape[dim] for dim in dims], [[spec.strides[dim] for dim in dims] for spec in self._images]
        )
        self.positions = prod(self._sizes)

        nearer = self.positions == 1 or 0 < abs(x.strides[1]) < abs(self._steps[0][-1])
        self._across = self._channels > 1 and nearer
        self._vec, dy_vec = (
            run_length(
                spec,
                (self._samples, self._channels, *self._sizes),
                (*spec.strides[:2], *steps),
                1 if self._across else -1,
            )
            for spec, steps in zip(self._images, self._steps, strict=True)
        )
        self._dy_vector = dy_vec >= self._vec
        self._width, self._length = (self._vec, 1) if self._across else (1, self._vec)  # Of a run.

    def tiling(self, blocks: int) -> tuple[int, int, int]:
        """A block's rows and lanes, and the number of parts that gives each SM about so many blocks."""
        runs, columns = self.positions // self._length, self._channels // self._width
        if self._across:
            widest = max(2 * _WARP, THREADS // runs)
            lanes = ceil_div(columns, ceil_div(columns, widest))
            rows = THREADS // lanes
        else:
            rows = min(max(power_of_two(runs // _FEWEST_STEPS), _WARP), power_of_two(runs), THREADS)
            lanes = THREADS // rows
        to_fill = self._context.sm_count * blocks // (self._samples * ceil_div(columns, lanes))
        parts = max(min(to_fill, runs // (rows * _FEWEST_STEPS)), ceil_div(runs, rows * _MOST_STEPS))
        return rows, lanes, parts

    def in_parts(self, rows: int, lanes: int, parts: int) -> Plan:
        x, dy = self._images
        states = x.fresh((self._samples, self._channels, parts), x.dtype.accumulator)
        grid = self._samples, parts, ceil_div(self._channels, lanes * self._width)
        dy_step = dy.strides[1] if self._across else self._steps[1][-1]
        first = self._kernel(
            "channel_parts",
            states,
            {"VEC": self._vec, "ACROSS": self._across, "DY_VECTOR": self._dy_vector},
            {"grid": grid, "rows": rows, "lanes": lanes, "dy_step": dy_step},
            prod(grid),
            self._length,
        )
        fields = 3 if isinstance(self._op, ChannelStatistics) else 2
        name = f"channel_parts {rows}x{lanes}, {parts} parts"
        return concatenate(name, [first, self.totals(states)], states.nbytes * fields)

    def totals(self, states: Spec | None = None) -> Plan:
        x, width = self._images[0], self.groups.width
        parts = self.positions if states is None else states.shape[-1]
        groups = self._channels // width
        teams = [min(power_of_two(lines * parts // 4), THREADS) for lines in (width, self._samples)]
        blocks = group_blocks = ceil_div(self._samples * groups * teams[0], THREADS)
        if self._operands.keys() & {"d_weight", "d_bias"}:
            blocks += ceil_div(self._channels * teams[1], THREADS)
        types = {"Weight": "weight", "DWeight": "d_weight", "DBias": "d_bias"}
        eps = self._op.eps if isinstance(self._op, ChannelStatistics) else 0
        return self._kernel(
            "channel_totals",
            states,
            {name: self._operands.get(role, x).dtype for name, role in types.items()},
            {
                "eps": eps,
                "count": max(self.groups.count(x.shape), 1),
                "groups": groups,
                "parts": parts,
                "width": width,
                "group_blocks": group_blocks,
                "group_team": teams[0],
                "channel_team": teams[1],
            },
            blocks,
        )

    def _kernel(
        self,
        file: str,
        states: Spec | None,
        constants: Mapping[str, Constant],
        params: Params,
        grid: int,
        length: int = 1,
    ) -> Plan:
        """Positions count runs of `length`."""
        x = self._images[0]
        operands = self._operands | ({} if states is None else {"parts": states})
        places = {role.upper(): place for place, role in enumerate(operands)}
        strides = [
            (0, spec.strides[0]) if role in ("weight", "d_weight", "d_bias") else spec.strides[:2]
            for role, spec in operands.items()
        ]
        sizes = [*self._sizes[:-1], self._sizes[-1] // length]
        steps = [[*each[:-1], each[-1] * length] for each in self._steps]
        arrays: Params = {
            "data": views(self._operands.values()) + ([] if states is None else [temporary(states)]),
            "strides": strides,
            "steps": steps,
            "sizes": sizes,
            "samples": self._samples,
            "channels": self._channels,
            "positions": prod(sizes),
        }
        return kernel_plan(
            self._context,
            file,
            constants={
                "T": x.dtype,
                "GRADIENT": "dy" in operands,
                "RANK": len(sizes),
                "OPERANDS": len(operands),
                **{role: places.get(role, -1) for role in _ROLES},
                **constants,
            },
            params={"a": arrays, "p": params},
            grid=grid,
        )
