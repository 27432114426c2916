"""What is particular to the C runtime: its arguments and its resources."""

import numpy as np
import pytest

import cobia as cb
from tests.capi import programs
from tests.exporting.tools import on_gpu, randn

X = randn(8)


@pytest.fixture(scope="module")
def doubling(tmp_path_factory):
    path, two = tmp_path_factory.mktemp("doubling") / "doubling.cobia", on_gpu(np.full(8, 2, np.float32))
    cb.export(lambda x: x * two, on_gpu(X), path)
    return path


def test_wrong_arguments(apart, doubling):
    apart(programs.wrong_arguments, doubling, X)


def test_an_instance_outlives_its_program_and_its_bytes(apart, doubling):
    found = apart(programs.an_instance_outlives_its_program_and_its_bytes, doubling, X)
    np.testing.assert_array_equal(found, 2 * X)


@pytest.mark.emulator
def test_a_run_is_one_graph_and_all_is_freed(apart, doubling):
    names = ["live_allocations", "live_graphs"]
    assert apart(programs.counting, names, programs.a_run_allocates_nothing, doubling, X)[1] == [0, 0]
