"""Blocks that are alive together never overlap, and each takes the lowest gap."""

import itertools
import random

import pytest

from cobia.compiler import arena
from cobia.compiler.arena import Life


def random_lives(count, steps, seed=0):
    choose = random.Random(seed)
    sizes = [0, *(choose.randrange(1, 30000) for _ in range(choose.choice([3, count])))]
    return {n: Life(choose.choice(sizes), *sorted(choose.choices(range(steps), k=2))) for n in range(count)}


def conflict(a, at, b, other_at):
    together = max(a.first, b.first) <= min(a.last, b.last)
    return together and max(at, other_at) < min(at + a.nbytes, other_at + b.nbytes)


@pytest.mark.parametrize("probes", [1, 2, arena._PROBES])
@pytest.mark.parametrize("steps", [1, 2, 7, 32, 33, 500])
def test_live_blocks_never_overlap(steps, probes, monkeypatch):
    monkeypatch.setattr(arena, "_PROBES", probes)
    for seed in range(4):
        lives = random_lives(80, steps, seed)
        offsets, size = arena.lay_out(lives)
        assert all(offset % arena.ALIGNMENT == 0 for offset in offsets.values())
        assert all(0 <= offsets[n] <= size - life.nbytes for n, life in lives.items())
        for a, b in itertools.combinations(lives, 2):
            assert not conflict(lives[a], offsets[a], lives[b], offsets[b])


@pytest.mark.parametrize("seed", range(8))
def test_the_largest_go_first_into_the_lowest_gap(seed):
    lives, expected, ends = random_lives(50, 40, seed), {}, {0}
    for n, life in sorted(lives.items(), key=lambda item: -item[1].nbytes):
        free = (
            at for at in sorted(ends) if not any(conflict(life, at, lives[m], expected[m]) for m in expected)
        )
        expected[n] = next(free)
        ends.add(expected[n] + life.nbytes + -life.nbytes % arena.ALIGNMENT)
    assert arena.lay_out(lives) == (expected, max(ends))


def test_nothing_takes_no_room():
    assert arena.lay_out({}) == ({}, 0)
    assert arena.lay_out({"empty": Life(0, 3, 5)}) == ({"empty": 0}, 0)
