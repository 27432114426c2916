"""A kernel may start while those before it still run, and must not read what they have yet to write."""

import re

import numpy as np
import pytest

import cobia as cb
from cobia.core.backend import Plan
from cobia.cuda.plan.sources import kernel_files


def test_every_kernel_begins_by_waiting():
    """The emulator runs one kernel at a time, so it would not notice."""
    first = {
        path.stem: re.search(r"^KERNEL[^{]*{\s*(.*)", path.read_text(), re.M)[1]
        for path in kernel_files().values()
    }
    assert [name for name, line in first.items() if line != "await_turn();"] == ["gemv"]


def test_only_inputs_that_no_step_writes_are_settled(monkeypatch):
    seen = []
    monkeypatch.setattr(Plan, "in_graph", lambda plan, settled: seen.append(settled) or plan)
    w = cb.ones(4, 4)

    @cb.compile
    def function(x, written):
        written += 1
        return x @ w @ written

    x = cb.ones(4, 4)
    function(x, cb.ones(4, 4))
    assert seen == [[], [0, 1], []]
    seen.clear()
    function(x, w)
    assert seen == [[]] * 4  # As traced, the sum and its copy are two steps.


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["eager", "written in the graph", "written before the graph"])
def test_a_product_sees_the_weights_that_were_just_written(way):
    w, x = cb.zeros(2048, 4096, device="cuda"), cb.ones(1, 4096, device="cuda")

    def product():
        return cb.linear(x, w[-8:])  # The rows that are written last.

    def both():
        cb.add(w, 1, out=w)
        return product()

    with cb.options(tune=False):
        assert "gemv" in cb.compile(product).explain().steps[0].kernel
        alone = cb.compile(product)
        step = {
            "eager": both,
            "written in the graph": cb.compile(both),
            "written before the graph": lambda: (cb.add(w, 1, out=w), alone())[1],
        }[way]
        total = cb.zeros(1, 8, device="cuda")
        for _ in range(80):
            total += step()
    np.testing.assert_array_equal(total.numpy(), np.full((1, 8), 4096 * 80 * 81 // 2))
