"""The winners of races, kept on disk."""

from __future__ import annotations

import hashlib
import json
from functools import cache
from typing import NamedTuple

from cobia.core.backend import Problem
from cobia.core.cache import BoundedCache
from cobia.cuda.plan.sources import source_files
from cobia.driver import disk_cache

_memory: BoundedCache[tuple[object, str], Winner] = BoundedCache(4096)  # For when the disk is read-only.


class Winner(NamedTuple):
    provider: int  # Its position among the problem's.
    name: str
    engine: str  # What `Candidate.save_engine` gave, if anything.
    deterministic: bool


@cache
def _disk() -> disk_cache.DiskCache:
    """Its version is a digest of the backend's source, any change to which could change who wins."""
    digest = hashlib.sha256()
    for path in source_files():
        digest.update(path.read_bytes())
    return disk_cache.DiskCache("tuning", int.from_bytes(digest.digest()[:8]))


def key_for(problem: Problem, machine: str) -> str:
    operands = [(spec.shape, spec.strides, spec.dtype, spec.align) for spec in problem.operands]
    return f"{machine} {problem.op!r} {operands} {problem.options._replace(tune=None)}"


def recall(key: str) -> Winner | None:
    if winner := _memory.get((disk_cache.root(), key)):
        return winner
    data = _disk().get(key)
    try:
        return None if data is None else Winner(*json.loads(data))
    except (ValueError, TypeError):  # A whole file, but not of our fields.
        return None


def remember(key: str, winner: Winner, *, lasting: bool = True) -> None:
    """Keep it for this process and, if `lasting`, for later ones."""
    _memory.put((disk_cache.root(), key), winner)
    if lasting:
        _disk().put(key, json.dumps(winner).encode())
