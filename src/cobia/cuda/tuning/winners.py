"""The results of races, kept on disk: a problem's winner, and a bucket's ranking."""

from __future__ import annotations

import hashlib
import json
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar

from cobia.core.backend import Problem
from cobia.core.cache import BoundedCache
from cobia.core.options import Options, Sizes
from cobia.cuda.plan.sources import source_files
from cobia.driver import disk_cache

Identity = tuple[Any, ...]  # Of numbers and strings.

_memory: BoundedCache[tuple[object, str], Any] = BoundedCache(4096)  # Also for when the disk is read-only.


class Winner(NamedTuple):
    provider: int  # Its position among the problem's.
    name: str
    engine: str  # What `Candidate.save_engine` gave, if anything.
    deterministic: bool
    is_whole: bool  # The race was not cut short.

    @staticmethod
    def parse(data: Any) -> Winner:
        return Winner(*data)


class Standing(NamedTuple):
    """How a candidate did at one size of a bucket. The last three fields are the candidate's own."""

    provider: str  # Its name, since the providers' order may change within a bucket.
    name: str
    seconds: float
    identity: Identity
    estimate: float
    handicap: float


class Ranking(NamedTuple):
    standings: tuple[Standing, ...]  # The fastest first.
    varies: bool  # A function has had several sizes here. Until then, it is worth tuning each for itself.
    is_whole: bool  # The race was not cut short.

    @staticmethod
    def parse(data: Any) -> Ranking:
        rows, varies, is_whole = data
        standings = (
            Standing(
                str(provider), str(name), float(seconds), tuple(identity), float(estimate), float(handicap)
            )
            for provider, name, seconds, identity, estimate, handicap in rows
        )
        return Ranking(tuple(standings), varies, is_whole)


Result = TypeVar("Result", Winner, Ranking)


@cache
def _disk() -> disk_cache.DiskCache:
    """Its version is a digest of the backend's source, any change to which could change who wins."""
    digest = hashlib.sha256()
    for path in source_files():
        digest.update(path.read_bytes())
    return disk_cache.DiskCache("tuning", int.from_bytes(digest.digest()[:8]))


def key_for(problem: Problem, machine: str) -> str:
    operands = [(spec.shape, spec.strides, spec.dtype, spec.align) for spec in problem.operands]
    return f"{machine} {problem.op!r} {operands} {options_key(problem.options)}"


@lru_cache(64)
def options_key(options: Options) -> str:
    """Of those that bear on who wins."""
    return str(options._replace(tune=None, sizes=Sizes.EXACT, has_deadline=True))


def recall(key: str, kind: type[Result]) -> Result | None:
    if isinstance(known := _memory.get(place := (disk_cache.root(), key)), kind):
        return known
    data = _disk().get(key)
    try:
        return None if data is None else _memory.put(place, kind.parse(json.loads(data)))
    except (ValueError, TypeError):  # A whole file, but not of our fields.
        return None


def remember(key: str, result: Winner | Ranking, *, even_if_cut_short: bool = False) -> None:
    """Keep it for this process and, if its race was whole, for later ones."""
    _memory.put((disk_cache.root(), key), result)
    if result.is_whole or even_if_cut_short:
        _disk().put(key, json.dumps(result).encode())
