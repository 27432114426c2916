"""Laying temporaries out in one block of memory, where those that are never alive together overlap."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

ALIGNMENT = 256  # What the libraries ask of a workspace.

K = TypeVar("K", bound=Hashable)


class Life(NamedTuple):
    nbytes: int
    first: int  # The steps that use it, both included.
    last: int


def lay_out(lives: Mapping[K, Life]) -> tuple[dict[K, int], int]:
    """The offset of each, and the size of the block. The largest go first, each into the lowest gap."""
    offsets: dict[K, int] = {}
    placed: list[tuple[int, int, Life]] = []
    for key, life in sorted(lives.items(), key=lambda item: -item[1].nbytes):
        size, offset = life.nbytes + -life.nbytes % ALIGNMENT, 0
        rivals = (each[:2] for each in placed if each[2].first <= life.last and life.first <= each[2].last)
        for start, end in sorted(rivals):
            if start - offset >= size:
                break
            offset = max(offset, end)
        offsets[key] = offset
        placed.append((offset, offset + size, life))
    return offsets, max((end for _, end, _ in placed), default=0)
