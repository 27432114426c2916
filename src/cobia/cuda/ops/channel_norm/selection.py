"""Which tilings of `channel_slabs.cu` to offer, by a model of their time."""

from __future__ import annotations

from math import prod

from cobia.core.backend import Problem
from cobia.cuda.ops.channel_norm.slabs import Tiling, tilings
from cobia.driver.context import Context


def shortlist(problem: Problem, context: Context) -> list[Tiling]:
    def cost(t: Tiling) -> float:
        blocks = prod(t.grid)
        return abs(t.steps - 12) + 20 * max(1 - blocks / context.sm_count, 0) + t.ranks + (t.threads != 256) * 100 + 16 / t.lanes * t.arrays.across

    return sorted((t for t in tilings(problem, context) if prod(t.grid) < 30000), key=cost)[:2]
