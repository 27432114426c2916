"""One program, put together from others whose inputs are refs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import count

from cobia.compiler.graph import Ref
from cobia.core.dtypes import DType
from cobia.ops.program import Builder, Program, Value

_Step = DType | tuple[Program, tuple[int, ...]]  # The next input, or a program on earlier values.


class Composer:
    """It numbers the values and notes the steps. Those hold no size, so all sizes share the building."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._inputs: dict[Ref, int] = {}
        self._numbers = count()

    def input(self, ref: Ref) -> int:
        if (value := self._inputs.get(ref)) is None:
            value = self._inputs[ref] = next(self._numbers)
            self._steps.append(ref.spec.dtype)
        return value

    def inline(self, program: Program, values: Sequence[int]) -> list[int]:
        self._steps.append((program, tuple(values)))
        return [next(self._numbers) for _ in program.results]

    def run(self, program: Program, inputs: Sequence[Ref]) -> list[int]:
        return self.inline(program, [self.input(ref) for ref in inputs])

    def finish(self, results: Sequence[int]) -> tuple[Program, tuple[Ref, ...]]:
        """The program and the refs that it reads, in the order in which they came."""
        refs, (program, used) = list(self._inputs), _built(tuple(self._steps), tuple(results))
        return program, tuple([refs[position] for position in used])


@lru_cache(1024)
def _built(steps: tuple[_Step, ...], results: tuple[int, ...]) -> tuple[Program, Sequence[int]]:
    builder, positions, values = Builder(), count(), list[Value]()
    for step in steps:
        if isinstance(step, DType):
            values.append(builder.input(next(positions), step))
        else:
            values += builder.inline(step[0], [values[at] for at in step[1]])
    wanted = [values[at] for at in results]
    used = builder.inputs_of(wanted)
    return builder.finish(wanted, used), used
