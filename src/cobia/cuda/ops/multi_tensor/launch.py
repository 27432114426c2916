"""Launches of multi_tensor.cu."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

from cobia.core.layout import MAX_ALIGN, collapse_dims
from cobia.core.plan import Plan
from cobia.cuda.ops.program import access_of, numbers_of, source_of
from cobia.cuda.plan.kernel import THREADS, ceil_div, kernel_plan, power_of_two
from cobia.cuda.plan.params import Params, View
from cobia.driver.context import Context
from cobia.ops.program import Program

_RUNS = 2
_ROUNDS = 4  # Of a block that reduces, which so has fewer barriers for its loads.
_PARAMETER_BYTES = 32_000  # CUDA allows 32,764.
_MOST_KINDS = 8  # Each has its own code to compile.
_FOLDS = (None, "sum", "amax")  # In the order of `FoldKind`.


class _Kind(NamedTuple):
    source: Program  # Without the values of its numbers.
    vec: int
    access: tuple[str, ...]
    fold: str | None


class Work(NamedTuple):
    """One program on one set of arrays."""

    program: Program
    kind: _Kind
    arrays: Sequence[View]
    sizes: list[int]
    strides: list[list[int]]
    rounds: int
    total: View | None = None  # With a fold: where its blocks leave theirs.

    @staticmethod
    def of(
        program: Program,
        inputs: Sequence[View],
        outputs: Sequence[View],
        shape: Sequence[int] | None = None,
        fold: str | None = None,
        *,
        vectors: bool = True,
    ) -> Work:
        arrays = [*inputs, *outputs]
        specs = [view.spec.broadcast(outputs[0].spec.shape if shape is None else shape) for view in arrays]
        order = (specs[-1] if outputs else max(specs, key=lambda spec: len(spec.moving_dims))).order
        sizes, strides = collapse_dims(specs, order)
        streamed = [spec.dtype.itemsize for spec, steps in zip(specs, strides, strict=True) if all(steps)]
        vec = min(MAX_ALIGN // max(streamed, default=1), 8) if vectors else 1
        while True:
            access = [access_of(spec, sizes, steps, vec) for spec, steps in zip(specs, strides, strict=True)]
            if vec == 1 or not (sizes[-1] % vec or "STRIDED" in access[len(inputs) :]):
                break
            vec //= 2
        kind = _Kind(program.without_numbers(), vec, tuple(access), fold)
        return Work(program, kind, arrays, sizes, strides, _ROUNDS if fold else 1)

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    @property
    def blocks(self) -> int:
        return ceil_div(self.numel, THREADS * _RUNS * self.kind.vec * self.rounds)

    @property
    def is_vectorized(self) -> bool:
        return self.kind.vec > 1 and "STRIDED" not in self.kind.access

    def in_one_block(self) -> Work:
        return self._replace(rounds=self.rounds * self.blocks)


def launches(works: Sequence[Work], context: Context) -> Iterator[Plan]:
    """As few as have room for them all."""
    by_kind: dict[_Kind, list[Work]] = {}
    for work in works:
        by_kind.setdefault(work.kind, []).append(work)
    for first in range(0, len(by_kind), _MOST_KINDS):
        kinds = list(by_kind)[first : first + _MOST_KINDS]
        table = _Table(kinds, parts := [work for kind in kinds for work in by_kind[kind]])
        for start in range(0, len(parts), table.length):
            yield table.launch(parts[start : start + table.length], context)


class _Table:
    """The dimensions of a table of parts. Its length is a power of two, so that few kernels are compiled."""

    def __init__(self, kinds: list[_Kind], parts: Sequence[Work]) -> None:
        self._kinds, self._rank = kinds, max(len(work.sizes) for work in parts)
        self._operands = max(len(kind.access) + bool(kind.fold) for kind in kinds)
        self._numbers = max(len(numbers_of(work.program)) or 1 for work in parts)
        widest = 8 * (self._operands + self._numbers + 4 + self._rank * (3 + self._operands))  # In bytes.
        self.length = min(power_of_two(len(parts)), power_of_two(_PARAMETER_BYTES // widest + 1) // 2)

    def launch(self, parts: Sequence[Work], context: Context) -> Plan:
        first_blocks = list(accumulate((work.blocks for work in parts), initial=0))
        spare, kinds = self.length - len(parts), self._kinds
        access = [[*kind.access, *["SPLAT"] * (self._operands - len(kind.access))] for kind in kinds]
        return kernel_plan(
            context,
            "multi_tensor",
            constants={
                "OPERANDS": self._operands,
                "NUMBERS": self._numbers,
                "COORD_RANK": self._rank,
                "ACCESS": [each for row in access for each in row],
                "PARTS": self.length,
                "KINDS": len(kinds),
                "VEC": [kind.vec for kind in kinds],
                "FOLD": [_FOLDS.index(kind.fold) for kind in kinds],
                "RUNS": _RUNS,
            },
            params={
                "arrays": {"data": [*map(self._arrays, parts), *[[None] * self._operands] * spare]},
                "table": {
                    "parts": [self._part(work) for work in (*parts, *[parts[-1]] * spare)],
                    "first_blocks": first_blocks[:-1] + first_blocks[-1:] * spare,
                },
            },
            grid=first_blocks[-1],
            code=_source(kinds),
        )

    def _arrays(self, work: Work) -> list[View | None]:
        arrays: list[View | None] = [*work.arrays, *[None] * (self._operands - len(work.arrays))]
        return [*arrays[:-1], work.total or arrays[-1]]

    def _part(self, work: Work) -> Params:
        numbers, missing = numbers_of(work.program), self._rank - len(work.sizes)
        strides = [[0] * missing + steps for steps in work.strides]
        return {
            "numbers": [*numbers, *[{"as_int64": 0}] * (self._numbers - len(numbers))],
            "kind": self._kinds.index(work.kind),
            "count": work.numel,
            "rounds": work.rounds,
            "sizes": [1] * missing + work.sizes,
            "strides": strides + [[0] * self._rank] * (self._operands - len(strides)),
        }


def _source(kinds: Sequence[_Kind]) -> str:
    """Each kind's program, and one that picks among them."""
    outputs = [len(kind.access) - (0 if kind.fold else len(kind.source.results)) for kind in kinds]
    programs = [source_of(kind.source, 0, outputs[at], f"program{at}") for at, kind in enumerate(kinds)]
    cases = [f"  if constexpr (Accessor::KIND == {at}) program{at}(accessor);" for at in range(len(kinds))]
    return "\n".join(
        [
            *programs,
            "template <class Accessor>\nINLINE void program(const Accessor& accessor) {",
            *cases,
            "}\n",
        ]
    )
