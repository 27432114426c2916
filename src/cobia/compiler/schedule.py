"""A graph as plans and addresses."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from cobia.compiler import arena
from cobia.compiler.graph import Kind, OpGraph, Ref, Storage
from cobia.core import dispatch
from cobia.core.backend import Plan, Problem


class Step(NamedTuple):
    problem: Problem
    plan: Plan
    places: list[tuple[int, int]]  # For each operand: which base address, and the offset from it.
    workspace: int  # An offset in the arena.
    settled: list[int]  # The positions of the inputs that no step writes.


class Schedule:
    """The base addresses are those of `arguments`, then of `outputs`, then of the arena, and then zero."""

    def __init__(self, graph: OpGraph, overlaps: bool) -> None:
        """With `overlaps`, a write to one of the user's arrays may reach any other."""
        nodes = [node for node in graph.nodes if any(ref.spec.numel for ref in node.outputs)]
        touched = dict.fromkeys(ref.storage for node in nodes for ref in (*node.inputs, *node.outputs))
        self.arguments = [storage for storage in graph.arguments if storage in touched]
        returned = dict.fromkeys(ref.storage for ref in graph.results)
        self.outputs = [storage for storage in returned if storage.kind is Kind.TEMPORARY]
        self.fixed = [storage for storage in touched if storage.buffer is not None]
        bases = {storage: index for index, storage in enumerate(self.arguments + self.outputs)}

        problems = [_tuned(node.problem) for node in nodes]
        plans = dispatch.plans_for(problems)

        lives: dict[Hashable, arena.Life] = {}
        for at, (node, problem) in enumerate(zip(nodes, problems, strict=True)):
            lives[at] = arena.Life(plans[problem].workspace, at, at)
            for storage in (ref.storage for ref in (*node.inputs, *node.outputs)):
                if storage.kind is Kind.TEMPORARY and storage not in bases:
                    first = lives[storage].first if storage in lives else at
                    lives[storage] = arena.Life(storage.whole.nbytes, first, at)
        offsets, self.arena_bytes = arena.lay_out(lives)

        def place(ref: Ref) -> tuple[int, int]:
            if ref.storage.buffer is not None:
                return -1, ref.storage.buffer.address + ref.offset
            if ref.storage in bases:
                return bases[ref.storage], ref.offset
            return -2, offsets[ref.storage] + ref.offset

        def is_settled(storage: Storage) -> bool:
            return not (overlaps or storage.kind is Kind.TEMPORARY or storage in graph.written)

        self.steps = [
            Step(
                problem,
                plans[problem],
                [place(ref) for ref in (*node.inputs, *node.outputs)],
                offsets[at],
                [position for position, ref in enumerate(node.inputs) if is_settled(ref.storage)],
            )
            for at, (node, problem) in enumerate(zip(nodes, problems, strict=True))
        ]

    def run(self, addresses: Sequence[int], arena_address: int, stream: Any, in_graph: bool = False) -> None:
        """`in_graph`: the steps become a graph of their own, which starts when all before it has ended."""
        bases = (*addresses, arena_address, 0)
        for _, plan, places, workspace, settled in self.steps:
            pointers = [bases[base] + offset for base, offset in places]
            (plan.in_graph(settled) if in_graph else plan).run(pointers, arena_address + workspace, stream)


def _tuned(problem: Problem) -> Problem:
    options = problem.options
    return problem._replace(options=options._replace(tune=options.tune is not False))
