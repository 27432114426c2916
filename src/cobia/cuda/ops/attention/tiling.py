"""From an attention problem and a tile size to launches, in the terms of attention.cuh."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cobia.core import dtypes
from cobia.core.backend import Plan
from cobia.core.layout import Spec, collapse
from cobia.core.op import Op
from cobia.cuda.plan.kernel import THREADS, Constant, KernelPlan, ceil_div, divisors, power_of_two
from cobia.cuda.tuning.candidates import Task
from cobia.ops.attention import Attention, AttentionBackward

_SUMS_AT = 4  # As in softmax_parts.cuh.
_MOST_SPLITS = 256


class Tiling(NamedTuple):
    """A kernel, and the rows, value columns and keys that one of its blocks takes at a time."""

    file: str
    rows: int
    columns: int
    keys: int
    constants: Mapping[str, Constant]
    threads: int = THREADS
    shared: int = 0


def forward_of(op: Op) -> Attention:
    op = op.forward if isinstance(op, AttentionBackward) else op
    assert isinstance(op, Attention)
    return op


class Matrices:
    """A problem as a batch of matrices, whose rows are the queries of all heads that share their keys."""

    def __init__(self, task: Task) -> None:
        op = forward_of(task.problem.op)
        self.op, self.context = op, task.context
        views = op.arrange(task.problem.operands)
        self.q, self.k, self.v, self.mask, self.lengths = op.unpack(views)
        self.out, *others = views[op.arity :]
        self.statistics = others[0] if op.statistics else None
        self.gradients = others[1:]  # The cotangent, and then those of the inputs.
        *batch, self.group, self.queries, self.depth = self.q.shape
        self.keys, self.width = self.v.shape[-2:]
        self.count, self.rows = prod(batch), self.queries * self.group
        self.reach = min(self.keys, (op.window or self.keys) + self.queries)  # Bounds a block's keys.

        # A kernel never reads an operand that the op lacks, so the query stands in.
        inputs = self.q, self.k, self.v, self.mask or self.q, self.lengths or self.q
        self.operands = [*inputs, self.out, self.statistics or self.q]
        self.places = [
            *(place or 0 for place in op.unpack(range(5))),
            op.arity,
            (op.arity + 1) * op.statistics,
        ]
        specs = [*self.operands, *self.gradients]
        sizes, steps = collapse(batch, [spec.strides[:-3] for spec in specs])
        pad = max(2 - len(sizes), 0)  # Always (batch, heads) at least, so that one kernel serves any batch.
        self.batch = [1] * pad + sizes
        strides = [[0] * pad + [*own, *spec.strides[-3:]] for own, spec in zip(steps, specs, strict=True)]
        self.strides, self.gradient_strides = strides[: len(self.operands)], strides[len(self.operands) :]

    @property
    def constants(self) -> dict[str, Constant]:
        return {
            "T": self.q.dtype,
            "Mask": self.mask.dtype if self.mask else self.q.dtype,
            "Length": self.lengths.dtype if self.lengths else dtypes.int32,
            "MASKED": self.op.has_mask,
            "LIMITED": self.op.has_lengths,
            "STATISTICS": self.statistics.shape[-1] if self.statistics else 0,
            "RANK": len(self.batch),
        }

    def params(self, tiles: tuple[int, int], part_size: int = 0) -> list[Any]:
        """`tiles` counts a matrix's blocks along its rows and along its columns."""
        op, longest = self.op, max(self.queries, self.keys)
        return [
            [self.queries, self.keys, self.rows, self.depth, self.width],
            [op.causal, op.bottom_right, min(op.window or longest, longest), part_size],
            divisors([self.group, *tiles, *self.batch]),
            self.strides,
        ]

    @property
    def scale(self) -> bytes:
        return np.array(self.op.scale, self.q.dtype.accumulator.numpy).tobytes()

    def blocks(self, tiling: Tiling) -> int:
        return self.count * ceil_div(self.rows, tiling.rows) * ceil_div(self.width, tiling.columns)

    def splits(self, tiling: Tiling, per_sm: int) -> int:
        """Among how many blocks to split the keys, so that each multiprocessor gets up to `per_sm`."""
        tiles = max(ceil_div(self.reach, tiling.keys), 1)
        most = min(max(self.context.sm_count * per_sm // self.blocks(tiling), 1), _MOST_SPLITS)
        return ceil_div(tiles, ceil_div(tiles, most))


class AttentionPlan(Plan):
    """One launch; or, if blocks split the keys, a second that combines their parts in a fixed order."""

    def __init__(self, name: str, m: Matrices, tiling: Tiling, splits: int) -> None:
        self.name = name
        part_size = _SUMS_AT + ceil_div(m.width, 4) * 4
        parts = m.q.fresh((m.count * m.rows, splits if splits > 1 else 0, part_size), m.q.dtype.accumulator)
        self.workspace = parts.nbytes
        self._places = m.places
        tiles = ceil_div(m.rows, tiling.rows), ceil_div(m.width, tiling.columns)
        self._attend = KernelPlan(
            m.context,
            tiling.file,
            [*m.operands, parts],
            constants={**m.constants, **tiling.constants},
            params=[m.params(tiles, part_size), [m.scale]],
            grid=(m.blocks(tiling), splits),
            threads=tiling.threads,
            shared=tiling.shared,
        )
        self._combine = _combining(m, parts) if splits > 1 else None

    def run(self, pointers: Sequence[int], workspace: int, stream: Any) -> None:
        operands = [pointers[place] for place in self._places]
        self._attend.run([*operands, workspace], 0, stream)
        if self._combine:
            self._combine.run((workspace, *operands[-2:]), 0, stream)


def _combining(m: Matrices, parts: Spec) -> Plan:
    rows, splits, part_size = parts.shape
    out, statistics = ([*steps, row, head] for *steps, head, row, _ in m.strides[-2:])
    quads = ceil_div(m.width, 4)
    members = min(power_of_two(ceil_div(splits, 2)), 32)
    return KernelPlan(
        m.context,
        "attention_combine",
        [parts, *m.operands[-2:]],
        constants={"T": m.out.dtype, "RANK": len(out), "STATISTICS": m.constants["STATISTICS"]},
        params=[
            [
                [rows * quads, members.bit_length() - 1, splits, m.width, part_size],
                divisors([quads, *m.batch, m.queries, m.group]),
                [out, m.out.strides[-1], statistics],
            ]
        ],
        grid=ceil_div(rows * quads * members, THREADS),
    )
