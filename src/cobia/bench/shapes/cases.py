"""The models whose inputs change size, and the order of their calls. Nothing here imports PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod
from random import Random
from typing import NamedTuple

from cobia.bench.data import Shape
from cobia.bench.zoo.cases import ZooCase, in_inference

_SEED = 0
_SMALL_COUNT = 4


class ShapesCase(NamedTuple):
    name: str
    model: ZooCase
    sizes: tuple[Sequence[int], ...]  # Those that each dimension of its inputs may have.
    distinct: int  # Shapes.
    repeats: int  # Calls at each.
    is_soak: bool = False  # Only memory counts: there are no peers, and each shape's calls come together.

    def small(self) -> ShapesCase:
        sizes = tuple(each[:: max(len(each) // 100, 1)][:_SMALL_COUNT] for each in self.sizes)
        return self._replace(sizes=sizes, distinct=_SMALL_COUNT, repeats=2)

    def shapes(self) -> list[Shape]:
        """The smallest and the largest that there can be, and a draw of the rest. They are sorted by size."""
        smallest, *others, largest = product(*self.sizes)
        return sorted([smallest, *Random(_SEED).sample(others, self.distinct - 2), largest], key=prod)

    def calls(self) -> list[Shape]:
        shapes = self.shapes() * (1 if self.is_soak else self.repeats)
        Random(_SEED).shuffle(shapes)
        return [shape for shape in shapes for _ in range(self.repeats if self.is_soak else 1)]


class Served(NamedTuple):
    """What some calls took."""

    seconds: list[float]  # Until each one's result was there.
    compiling: list[bool]  # Whether Dynamo made a graph in it.
    on_gpu: int | None  # The peak bytes so far, of the allocators,
    on_host: int  # and of the process.


_SIDES = range(192, 641)
SHAPES = [
    ShapesCase("bert-base, 200 lengths", in_inference("bert"), ([8], range(8, 513)), 200, 10),
    ShapesCase("hifi-gan, 200 lengths", in_inference("hifigan"), ([1], range(100, 801), [80]), 200, 10),
    ShapesCase("resnet-50, 50 pictures", in_inference("resnet"), ([1], [3], _SIDES, _SIDES), 50, 40),
    ShapesCase(
        "one layer, 5,000 shapes", in_inference("bert_layer"), (range(7, 17), range(13, 513)), 5000, 2, True
    ),
]
