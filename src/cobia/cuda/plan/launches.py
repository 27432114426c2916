"""A plan of several launches that share a workspace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cobia.core.backend import Plan


class Launches(Plan):
    """Kernels in turn. The workspace is cut into arrays of `sizes` bytes, which follow the operands.

    A step is a kernel that takes all of these, or a kernel and the positions of those that it takes.
    """

    def __init__(
        self, name: str, steps: Sequence[Plan | tuple[Plan, Sequence[int]]], sizes: Sequence[int] = ()
    ) -> None:
        self.name, self.workspace = name, sum(sizes)
        self._steps = [(step, None) if isinstance(step, Plan) else step for step in steps]
        self._offsets = [sum(sizes[:count]) for count in range(len(sizes))]

    def run(self, pointers: Sequence[int], workspace: int, stream: Any) -> None:
        places = [*pointers, *(workspace + offset for offset in self._offsets)]
        for plan, positions in self._steps:
            plan.run(places if positions is None else [places[at] for at in positions], 0, stream)
