"""The winners of races, kept on disk."""

from __future__ import annotations

import json
from typing import NamedTuple

from cobia.core.backend import Problem
from cobia.core.cache import BoundedCache
from cobia.driver import disk_cache

# Raise it when a stored name or recipe changes its meaning, or a new candidate should get a turn.
VERSION = 2

_disk = disk_cache.DiskCache("tuning", VERSION)
_memory: BoundedCache[tuple[object, str], Decision] = BoundedCache(4096)  # For when the disk is read-only.


class Decision(NamedTuple):
    provider: str
    name: str
    recipe: str
    deterministic: bool


def key_for(problem: Problem, machine: str) -> str:
    operands = [(spec.shape, spec.strides, spec.dtype, spec.align) for spec in problem.operands]
    return f"{machine} {problem.op!r} {operands} {problem.options._replace(tune=None)}"


def recall(key: str) -> Decision | None:
    if decision := _memory.get((disk_cache.root(), key)):
        return decision
    data = _disk.get(key)
    try:
        return None if data is None else Decision(*json.loads(data))
    except (ValueError, TypeError):  # A whole file, but not of our fields.
        return None


def remember(key: str, decision: Decision, *, lasting: bool = True) -> None:
    """Keep it for this process and, if `lasting`, for later ones."""
    _memory.put((disk_cache.root(), key), decision)
    if lasting:
        _disk.put(key, json.dumps(decision).encode())
