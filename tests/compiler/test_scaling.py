"""Compiling takes work in proportion to the graph. Lines run are counted, since times vary with load."""

import gc
import sys

import pytest

import cobia as cb
from cobia.compiler import arena
from cobia.compiler.passes import chains, epilogues
from tests.compiler import large_programs
from tests.compiler.test_arena import random_lives
from tests.compiler.tools import assert_close, random


def lines_run(function, *arguments):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("program", large_programs.PROGRAMS)
def test_four_times_the_ops_take_four_times_the_work(program, monkeypatch):
    for module in (chains, epilogues):  # So that small programs reach the limit too.
        monkeypatch.setattr(module, "MOST_STEPS", 8)

    def work(size):
        function, arguments = program(size)
        cb.compile(function, freeze=True)(*arguments)  # Fills the caches, whatever other tests left there.
        return lines_run(cb.compile(function, freeze=True), *arguments)

    assert work(320) < 4.4 * work(80)


def test_the_search_for_gaps_is_bounded(monkeypatch):
    monkeypatch.setattr(arena, "_PROBES", 2)
    small, large = (lines_run(arena.lay_out, random_lives(count, steps=count)) for count in (200, 1600))
    assert large < 12 * small  # n log n comes to 11.1.


def test_a_deep_constant_is_folded_and_freed_without_recursion():
    w = random("cpu", 4)

    def function(x):
        constant = w
        for _ in range(sys.getrecursionlimit()):
            constant = constant + cb.sin(constant)  # As a tree, the expression doubles each time.
        return x + constant

    assert_close(cb.compile(function, freeze=True)(w), function(w))


def test_full_collections_wait_for_the_trace_even_if_it_fails():
    before, during = gc.get_threshold(), []

    def function(x):
        during.extend(gc.get_threshold())
        return x.item()

    with pytest.raises(cb.Error):
        cb.compile(function)(cb.zeros(()))
    assert during[:2] == [100_000, before[1]]  # The young generations are still collected.
    assert during[2] > before[2]
    assert gc.get_threshold() == before
