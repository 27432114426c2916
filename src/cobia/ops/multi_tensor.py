"""Independent programs on many arrays, as one op that the compiler makes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeVar

from cobia.core.layout import Spec
from cobia.core.op import Op
from cobia.ops.elementwise import Elementwise
from cobia.ops.row_program import REDUCTIONS, RowProgram, extract, nodes_of

Operand = TypeVar("Operand")


class Part(NamedTuple):
    op: Elementwise | RowProgram
    arity: int


@dataclass(frozen=True)
class MultiTensor(Op):
    """The inputs are each part's in turn, and so are the outputs. No part reads what another writes."""

    parts: tuple[Part, ...]

    @property
    def name(self) -> str:
        counts = Counter(part.op.name for part in self.parts)
        return f"MultiTensor[{'; '.join(f'{count} x {name}' for name, count in counts.items())}]"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        given = iter(inputs)
        return tuple(spec for op, arity in self.parts for spec in op.infer(*islice(given, arity)))

    def split(
        self, operands: Sequence[Operand]
    ) -> Iterator[tuple[Elementwise | RowProgram, list[Operand], list[Operand]]]:
        """Each part's op, inputs and outputs."""
        count = sum(part.arity for part in self.parts)
        inputs, outputs = iter(operands[:count]), iter(operands[count:])
        for op, arity in self.parts:
            yield op, list(islice(inputs, arity)), list(islice(outputs, len(op.program.results)))


def is_total(op: RowProgram) -> bool:
    """Whether it is one sum or maximum over a whole array, as a gradient's norm is. Those can be parts."""
    reductions = [op.program.nodes[index] for index in nodes_of(op.program, REDUCTIONS)]
    if op.rows > 1 or len(reductions) != 1 or any(spec.numel > 1 for spec in op.outputs):
        return False
    (total,) = reductions
    _, reads = extract(op.program, total.args, {})
    return total.function in ("sum", "amax") and total.dtype.is_floating_point and bool(reads)
