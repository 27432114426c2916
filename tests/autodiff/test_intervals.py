"""The index finds what a scan of all the tensors finds."""

import random

import pytest

import cobia as cb
from cobia.autodiff.intervals import IntervalIndex


@pytest.mark.parametrize("seed", range(4))
def test_overlapping_tensors_are_found_as_more_are_added(seed):
    choose, arrays = random.Random(seed), [cb.zeros(200), cb.zeros(200)]

    def view():
        start, length = choose.randrange(200), choose.choice([0, 1, 2, 5, 80])
        return choose.choice(arrays)[start : start + length][:: choose.choice([1, 3, -1])]

    index, added = IntervalIndex(), []
    for _ in range(40):
        for query in (view() for _ in range(10)):
            expected = filter(query.may_overlap, added)
            assert sorted(map(id, index.overlapping(query))) == sorted(map(id, expected))
        added.append(view())
        index.add(added[-1])
