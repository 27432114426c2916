"""What the families of ops offer the tuner, and the table in which it finds them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import singledispatch
from math import inf
from typing import NamedTuple

from cobia.core import dispatch
from cobia.core.backend import Problem
from cobia.core.errors import LibraryError
from cobia.core.layout import Spec
from cobia.core.op import Op
from cobia.core.options import Options
from cobia.core.plan import Plan
from cobia.cuda.tuning.winners import Identity, Standing, Winner
from cobia.driver.context import Context

COMPARISON_SECONDS = 1e-12  # Of a whole GPU, in a kernel that compares all pairs.
_HANDICAP = 1.25
_COUNT_OF_PARTS = re.compile(r"\d+(?= parts)")


class Refused(Exception):
    """A provider or a candidate cannot take a problem. The message is the reason, which `explain` shows."""


EXCLUDED = "it is excluded"


def refuse_if_excluded(name: str, options: Options) -> None:
    if options.excludes(name):
        raise Refused(EXCLUDED)


class Task(NamedTuple):
    """A problem, as a provider gets it."""

    problem: Problem
    context: Context
    plan: Callable[[Problem], Plan]  # For the parts of a composite.
    thorough: bool  # There will be a race: offer also what is slow to build, or seldom best.
    winner: Winner | None = None  # One that was stored, and alone is wanted.
    is_part: bool = False  # Of a composite, which is itself only a candidate.
    # The provider's, from the bucket's race. Other candidates are wanted only if none of these suits.
    standings: Sequence[Standing] = ()

    def plan_op(self, op: Op, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Plan:
        """`plan`, for an op that is yet to be lowered, under the same options."""
        return self.plan(dispatch.lowered(Problem(op, tuple(inputs), tuple(outputs), self.problem.options)))


class Candidate(NamedTuple):
    name: str
    build: Callable[[], Plan]  # It may still raise `Refused`.
    composite: bool = False  # Building it plans other problems, and so may race them.
    last_resort: bool = False  # Right on everything, but too slow here to be worth racing.
    refused: str | None = None  # It is offered only so that `explain` can give this reason.
    seconds: float = 0  # Roughly, for a last resort that may take longer than a race can afford.
    launches: int = 0  # Of a library's call, if it is meant to launch many kernels.
    family: str = ""  # Shared by the settings of one engine.
    # A library's candidate has this, which gives the text from which a later process restores its engine.
    # Such a plan may build and yet fail, so it is launched once before it is chosen.
    save_engine: Callable[[], str] | None = None
    settings: Identity = ()  # What it is known by at other sizes, where its name will not do.
    estimate: float = 1  # Its time by its provider's model, in any unit. That scales a time to other sizes.
    is_slow_to_build: bool = False  # Even once its code is cached, and again for each size.
    discount: float = 1  # On its time in a race, for what it gains only within a model.

    @property
    def handicap(self) -> float:
        """How many times as slow a candidate that is quicker to build may be, and stand in for it at first.

        A library's plan or a composite takes milliseconds more than a kernel of ours.
        """
        return inf if self.is_slow_to_build else _HANDICAP if self.save_engine or self.composite else 1

    @property
    def identity(self) -> Identity:
        """It holds no size, and so no number of parts."""
        return self.settings or (_COUNT_OF_PARTS.sub("", self.name),)


# Gives its candidates, the likely fastest first, or raises `Refused`.
Provider = Callable[[Task], Iterable[Candidate]]


@singledispatch
def providers(op: Op, problem: Problem) -> Sequence[Provider]:
    """The providers for a problem whose op is `op` or a fusion of it, the likely fastest first.

    The last one is our own, and takes every valid problem with no workspace.
    """
    raise LibraryError(f"{op.name} has no CUDA implementation")
