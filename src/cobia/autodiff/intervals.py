"""Finding the tensors that overlap a given one, without a scan of them all."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate

from cobia.core.tensor import Tensor


class IntervalIndex:
    """Tensors by their address ranges. The first query after an `add` sorts them."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._max_ends: list[int] = []  # The highest end among the tensors up to each.

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._tensors)

    def add(self, tensor: Tensor) -> None:
        self._tensors.append(tensor)

    def overlapping(self, tensor: Tensor) -> Iterator[Tensor]:
        tensors = self._tensors
        if len(self._max_ends) < len(tensors):
            tensors.sort(key=_start)
            self._max_ends = list(accumulate(map(_end, tensors), max))
        first = bisect_right(self._max_ends, _start(tensor))
        stop = bisect_left(tensors, _end(tensor), key=_start)
        return (tensors[at] for at in range(first, stop) if tensors[at].may_overlap(tensor))


def _start(tensor: Tensor) -> int:
    return tensor.address + tensor.spec.extent[0]


def _end(tensor: Tensor) -> int:
    return tensor.address + tensor.spec.extent[1]
