"""Laying temporaries out in one block of memory, where those that are never alive together overlap.

The order is "greedy by size" (Pisarchyk and Lee, Efficient Memory Management for Deep Neural Net Inference,
2020), and each block takes the lowest gap that fits. A segment tree over the steps finds the addresses in use
during a lifetime without visiting the blocks there, of which a training step has thousands.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

ALIGNMENT = 256  # What the libraries ask of a workspace.

# The search for gaps gets so many probes a block, on average. Without a limit, thousands of live blocks of
# different sizes would make it quadratic.
_PROBES = 64

K = TypeVar("K", bound=Hashable)


class Life(NamedTuple):
    nbytes: int
    first: int  # The steps that use it, both included.
    last: int


def lay_out(lives: Mapping[K, Life]) -> tuple[dict[K, int], int]:
    """The offset of each block, and the size of the arena."""
    offsets = dict.fromkeys(lives, 0)
    blocks = [(key, life) for key, life in lives.items() if life.nbytes]
    occupancy = _Occupancy([life for _, life in blocks])
    total = budget = 0
    for key, (nbytes, first, last) in sorted(blocks, key=lambda block: -block[1].nbytes):
        size = nbytes + -nbytes % ALIGNMENT
        offset, budget = _first_fit(occupancy.during(first, last), size, budget + _PROBES)
        occupancy.add(first, last, offset, offset + size)
        offsets[key], total = offset, max(total, offset + size)
    return offsets, total


def _first_fit(taken: Sequence[_Ranges], size: int, budget: int) -> tuple[int, int]:
    """The lowest free offset, or one above all that is taken if the probes run out. Also the probes left."""
    offset = 0
    for left in reversed(range(budget)):
        probed = offset
        for bounds in taken:
            if below := bisect_left(bounds, offset + size):
                end = bounds[(below - 1) | 1]  # Of the last range that starts below the block's end.
                if end > offset:
                    offset = end
        if offset == probed:
            return offset, left
    return max(bounds[-1] for bounds in taken), 0


class _Ranges(list[int]):
    """A set of addresses, as the sorted bounds of disjoint ranges: start, end, start, end and so on."""

    __slots__ = ()

    def add(self, start: int, end: int) -> None:
        low, high = bisect_left(self, start), bisect_right(self, end)
        self[low:high] = (start, end)[low % 2 : 2 - high % 2]  # Ranges that touch are coalesced.


class _Occupancy:
    """The addresses in use over time: a segment tree whose node `n` has the children `2n` and `2n + 1`.

    Two lifetimes meet if either one starts during the other, so a block is indexed for both cases.
    """

    def __init__(self, lives: Sequence[Life]) -> None:
        self._leaves = 1 << max((life.last for life in lives), default=0).bit_length()
        self._spanning: defaultdict[int, _Ranges] = defaultdict(_Ranges)  # Alive in all of a node's steps.
        self._starting: defaultdict[int, _Ranges] = defaultdict(_Ranges)  # First used in one of them.
        # A training step's activations all meet at one step. The tree scatters them over many nodes, but in
        # a set of their own they coalesce, and one probe passes them all.
        self._peak, self._at_peak = _busiest_step(lives, self._leaves), _Ranges()

    def add(self, first: int, last: int, start: int, end: int) -> None:
        for node in self._cover(first, last):
            self._spanning[node].add(start, end)
        for node in self._path(first):
            self._starting[node].add(start, end)
        if first <= self._peak <= last:
            self._at_peak.add(start, end)

    def during(self, first: int, last: int) -> list[_Ranges]:
        """Oldest first. Blocks of one size are stacked in that order, so one probe passes many of them."""
        taken = [self._at_peak] if self._at_peak and first <= self._peak <= last else []
        taken += [self._spanning[node] for node in self._path(first) if node in self._spanning]
        return taken + [self._starting[node] for node in self._cover(first, last) if node in self._starting]

    def _path(self, step: int) -> list[int]:
        """The nodes that contain `step`, from the root down."""
        leaf = self._leaves + step
        return [leaf >> height for height in reversed(range(leaf.bit_length()))]

    def _cover(self, first: int, last: int) -> list[int]:
        """The fewest nodes that together contain just these steps, from left to right."""
        low, high = self._leaves + first, self._leaves + last + 1
        left, right = [], []
        while low < high:
            if low % 2:
                left.append(low)
            if high % 2:
                right.append(high - 1)
            low, high = (low + 1) // 2, high // 2
        return left + right[::-1]


def _busiest_step(lives: Sequence[Life], steps: int) -> int:
    changes = [0] * (steps + 1)
    for life in lives:
        changes[life.first] += 1
        changes[life.last + 1] -= 1
    alive = list(accumulate(changes))
    return alive.index(max(alive))
