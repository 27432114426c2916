"""A bounded dictionary whose hits cost no more than a plain one's."""

from __future__ import annotations

from itertools import islice
from typing import TypeVar

from cobia.core import forks

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """Read it as a dict and fill it with `put`. When full it forgets its oldest entries."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self._lock = forks.new_lock()

    def put(self, key: K, value: V) -> V:
        with self._lock:
            self[key] = value
            if len(self) > self.capacity:  # Several at once: finding the oldest steps over all that are gone.
                for old in [*islice(self, len(self) - self.capacity + self.capacity // 64)]:
                    del self[old]
        return value

    def clear(self) -> None:
        with self._lock:
            super().clear()
