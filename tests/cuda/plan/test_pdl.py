"""A kernel may start while those before it still run, and must not read what they have yet to write."""

import re

import numpy as np
import pytest

import cobia as cb
from cobia.core.plan import Plan
from cobia.cuda.plan.composite import composite
from cobia.cuda.plan.sources import kernel_files
from tests.cuda.tools import copy, enter


def test_every_kernel_begins_by_waiting():
    """The emulator runs one kernel at a time, so it would not notice."""
    first = {
        path.stem: re.search(r"^KERNEL[^{]*{\s*(.*)", path.read_text(), re.M)[1]
        for path in kernel_files().values()
    }
    late = [name for name, line in first.items() if line != "pdl_wait();"]
    assert sorted(late) == [
        "back_to_back",
        "gemm_wgmma",
        "gemv",
        "skinny",
    ]  # They load weights or set up barriers first.
    assert all("pdl_wait();" in kernel_files()[name].read_text() for name in late)


@pytest.fixture
def early_loads(monkeypatch):
    """For each matrix-vector product in a graph, whether it was told that no step writes its weights."""
    told, in_graph = [], Plan.in_graph

    def noting(plan, read_only):
        found = in_graph(plan, read_only)
        flagged = [call for call, _ in found.commands if getattr(call, "read_only_flags", ())]
        told.extend(call.scalars[at] for call in flagged for _, at in call.read_only_flags)
        return found

    monkeypatch.setattr(Plan, "in_graph", noting)
    with cb.options(tune=False):
        yield told


def test_only_weights_that_no_step_writes_are_loaded_before_the_wait(early_loads):
    w, x = cb.ones(64, 64, device="cuda"), cb.ones(1, 64, device="cuda")

    @cb.compile
    def function(x, written):
        written += 1
        return cb.linear(cb.linear(x, w), written)

    assert function(x, cb.ones(64, 64, device="cuda")).tolist() == [[8192.0] * 64]
    assert early_loads == [1, 0]
    early_loads.clear()
    function(x, w)
    assert early_loads == [0, 0]


def test_the_parts_of_a_composite_are_told_too(early_loads, monkeypatch, restart):
    w = cb.ones(64, 64, device="cuda")

    def body(w, out):
        ones = cb.ones(1, 64, device="cuda")
        out.copy_(cb.linear(ones, w) + cb.linear(ones, w * 2))

    enter(monkeypatch, lambda task: [composite("products", task, body)])
    assert (cb.compile(lambda: copy(w))().numpy() == 192).all()
    assert early_loads == [1, 0]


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
