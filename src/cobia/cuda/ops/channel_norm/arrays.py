"""A norm's operands as samples, channels and positions. `channel_norm.cuh` explains them."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from cobia.core.backend import Problem
from cobia.core.layout import MAX_ALIGN, Spec, collapse
from cobia.cuda.ops.program import numbers_of, source_of
from cobia.cuda.plan.kernel import ceil_div, run_length
from cobia.cuda.plan.params import Constant, Params, temporary, views
from cobia.ops.channel_norm import ChannelGradients, ChannelPasses, ChannelStatistics

WARP = 32
MOST_STEPS = 256  # Runs a thread. It bounds the rounding error of its sums.
_ROLES = "X DY MEAN VARIANCE RSTD RUNNING_MEAN RUNNING_VAR WEIGHT SCALE SLOPE OFFSET D_WEIGHT D_BIAS PARTS"


class Arrays:
    """`folded` and `ragged` ask for those forms of `slab.cuh`, where every operand allows them."""

    def __init__(self, problem: Problem, *, folded: bool = False, ragged: bool = False) -> None:
        op, x = problem.op, problem.inputs[0]
        reduction = op.reduction if isinstance(op, ChannelPasses) else op
        assert isinstance(reduction, ChannelStatistics | ChannelGradients)
        self.problem, self.op, self.x, self.operands = problem, reduction, x, problem.operands
        self.is_gradient = isinstance(reduction, ChannelGradients)
        self.kept = 1 + self.is_gradient  # The first operands, x and dy, which both passes read.
        self.places = {role: at for at, role in enumerate(reduction.takes)}
        self.places |= {role: at for at, role in enumerate(reduction.gives, len(problem.inputs))}
        self.samples, self.channels = reduction.groups.table(x).shape[:2]

        broadcast = [self._broadcast(at) for at in range(len(self.operands))]
        dims = [dim for dim in x.order if dim > 1 or (dim == 0 and not reduction.groups.per_sample)]
        results = len(problem.inputs) + len(reduction.gives)
        # The others have one entry a channel.
        self.images = [
            at
            for at, strides in enumerate(broadcast)
            if at < self.kept or at >= results or any(strides[dim] for dim in dims)
        ]
        self.strides = [strides[:2] for strides in broadcast]
        self.plane = 1  # Columns a channel.
        if folded:
            sizes, steps = collapse(x.shape[1:], [broadcast[at][1:] for at in self.images])
            if len(sizes) == 1:
                self.plane, dims = prod(x.shape[2:]), [dim for dim in dims if dim == 0]
                for at, (step,) in zip(self.images, steps, strict=True):
                    self.strides[at][1] = step
        self.sizes, self.steps = collapse(
            [x.shape[dim] for dim in dims], [[strides[dim] for dim in dims] for strides in broadcast]
        )
        self.positions, self.columns = prod(self.sizes), self.channels * self.plane

        nearer = self.positions == 1 or 0 < abs(self.strides[0][1]) < abs(self.steps[0][-1])
        self.across = self.columns > 1 and nearer
        self.vec, self.widest = self._run_length(0), MAX_ALIGN // x.dtype.itemsize
        self.ragged = ragged and self._can_be_ragged()
        self.line = self.sizes[-1] // (1 if self.across else self.vec)  # The runs in the last dimension.
        if self.ragged:
            skew, self.vec = self.widest - self.vec, self.widest
            self.line = ceil_div(self.sizes[-1] + skew, self.vec)
        self.run_width, self.run_depth = (self.vec, 1) if self.across else (1, self.vec)
        self.runs = prod(self.sizes[:-1]) * self.line  # Down a column.

    def is_vector(self, at: int) -> bool:
        """Whether an image's runs are side by side and aligned, as those of x always are."""
        return self.ragged or self._is_aligned(at, self.vec)

    def access(self, at: int, vec: int) -> str:
        """How a run of `vec` lies in an operand, image or not."""
        if at >= len(self.operands) or not self.run_step(at):
            return "SPLAT"
        return "VECTOR" if self._is_aligned(at, vec) else "STRIDED"

    def _is_aligned(self, at: int, vec: int) -> bool:
        return self._run_length(at) >= min(vec, MAX_ALIGN // self.operands[at].dtype.itemsize)

    def run_step(self, at: int) -> int:
        return self.strides[at][1] if self.across else self.steps[at][-1]

    @property
    def run_bytes(self) -> int:
        return self.vec * self.x.dtype.itemsize

    @property
    def state_bytes(self) -> int:
        return self.x.dtype.accumulator.itemsize * (2 if self.is_gradient else 3)

    @property
    def sums_parameters(self) -> bool:
        return "d_weight" in self.places or "d_bias" in self.places

    def states(self, parts: int) -> Spec:
        """Partial states in the workspace, each in the place of one element."""
        return self.x.fresh((self.samples, self.channels, parts), self.x.dtype.accumulator)

    @property
    def sample_sums(self) -> Spec | None:
        """Where a kernel of both passes leaves each sample's part of the parameters' gradients."""
        return self.states(1) if self.sums_parameters and self.samples > 1 else None

    @property
    def places_in_passes(self) -> range:
        return range(len(self.operands) + (self.sample_sums is not None))

    def bind_passes(self) -> tuple[Mapping[str, Constant], Params, Params, str]:
        """For a kernel of both passes: `bind`, and its program's parameters and code."""
        op = self.problem.op
        assert isinstance(op, ChannelPasses)
        program, (constants, a) = op.elementwise.program, self.bind(self.sample_sums, in_runs=True)
        numbers = numbers_of(program) or [{"as_int64": 0}]  # C++ has no empty arrays.
        own: dict[str, Constant] = {
            "ACROSS": self.across,
            "INPUTS": len(self.problem.inputs),
            "SOURCES": op.sources,
            "NUMBERS": len(numbers),
            "COORD_RANK": 1,
        }
        steps = [self.run_step(at) if at < len(self.operands) else 0 for at in self.places_in_passes]
        code = source_of(program, 0, len(self.operands) - len(program.results))
        return {**constants, **own}, a, {"numbers": numbers, "run_steps": steps}, code

    def bind(self, states: Spec | None, *, in_runs: bool) -> tuple[Mapping[str, Constant], Params]:
        """The header's constants, and the value of its `Arrays`."""
        data, strides, steps, places = views(self.operands), self.strides, self.steps, self.places
        if states is not None:
            places = places | {"parts": len(data)}
            data, strides = [*data, temporary(states)], [*strides, [*states.strides[:2]]]
            steps = [*steps, [0] * len(self.sizes)]
        depth = self.run_depth if in_runs else 1
        op, count = self.op, self.op.groups.count(self.x.shape)
        eps, momentum = (op.eps, op.momentum or 0) if isinstance(op, ChannelStatistics) else (0, 0)
        constants: dict[str, Constant] = {
            "T": self.x.dtype,
            "GRADIENT": self.is_gradient,
            "RANK": len(self.sizes),
            "OPERANDS": len(data),
            "IS_WIDE": [int(view.spec.dtype is not self.x.dtype) for view in data],
            **{role: places.get(role.lower(), -1) for role in _ROLES.split()},
        }
        return constants, {
            "data": data,
            "eps": eps,
            "share": 1 / max(count, 1),
            "decay": 1 - momentum,
            "momentum": momentum,
            "unbiased_momentum": momentum * count / max(count - 1, 1),
            "strides": strides,
            "steps": [[*each[:-1], each[-1] * depth] for each in steps],
            "sizes": [*self.sizes[:-1], self.line if in_runs else self.sizes[-1]],
            "samples": self.samples,
            "channels": self.channels,
            "positions": self.runs if in_runs else self.positions,
        }

    def _can_be_ragged(self) -> bool:
        x, images = self.x, [self.operands[at] for at in self.images]
        are_alike = all((spec.strides, spec.align) == (x.strides, MAX_ALIGN) for spec in images)
        is_whole_runs = x.is_dense and x.numel % self.widest == 0
        return (
            not self.across
            and self.vec < self.widest
            and self.steps[0][-1] == 1
            and are_alike
            and is_whole_runs
        )

    def _broadcast(self, at: int) -> list[int]:
        """An operand's strides along the dimensions of x."""
        spec, ndim = self.operands[at], self.x.ndim
        strides = [stride * (size > 1) for size, stride in zip(spec.shape, spec.strides, strict=True)]
        if at in (self.places.get("running_mean"), self.places.get("running_var")):
            return [0, *strides, *[0] * (ndim - 2)]
        return [0] * (ndim - spec.ndim) + strides

    def _run_length(self, at: int) -> int:
        shape, strides = (self.samples, self.columns, *self.sizes), (*self.strides[at], *self.steps[at])
        return run_length(self.operands[at], shape, strides, 1 if self.across else -1)
