"""Building in the background the plans that provisional ones stand in for: cuDNN's attention above all."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter
from typing import ClassVar

from cobia.compiler.schedule import Step
from cobia.compiler.traces import Shared
from cobia.core.backend import Backend, Problem, Stream
from cobia.core.errors import Error
from cobia.core.options import Sizes
from cobia.core.plan import Plan


class Successor:
    # One runs at a time, so that they take one core and hold up no exit for long.
    _builder: ClassVar[threading.Thread | None] = None

    def __init__(self, steps: Sequence[Step], shared: Shared, backend: Backend[Stream]) -> None:
        self._steps, self._shared, self._backend = steps, shared, backend
        self._plans: dict[Problem, Plan] = {}  # `shared` has them while this does.
        self._thread: threading.Thread | None = None
        self.seconds = 0.0

    def is_ready(self) -> bool:
        """Asking starts the work."""
        if self._thread is None and not (Successor._builder and Successor._builder.is_alive()):
            self._thread = Successor._builder = threading.Thread(target=self._build)
            with suppress(RuntimeError):  # Python may start no thread while it shuts down.
                self._thread.start()
            return False
        return self._thread is not None and not self._thread.is_alive()

    def _build(self) -> None:
        began = perf_counter()
        with suppress(Error), self._backend.apart():  # The call that needs these plans meets it again.
            for problem, plan in dict(self._steps).items():
                if problem.options.sizes is Sizes.URGENT:
                    later = problem._replace(options=problem.options._replace(sizes=Sizes.VARYING))
                    if not plan.provisional:
                        self._shared.offer(later, plan)
                    self._plans |= self._shared.plans_for([later])
        self.seconds = perf_counter() - began
