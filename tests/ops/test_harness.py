"""The generic tests are worth only as much as the faults that they can see."""

from unittest import mock

import numpy as np
import pytest

import cobia as cb
from cobia.core.backend import backend_for
from cobia.core.device import as_device
from cobia.core.plan import Plan
from tests.ops import candidates
from tests.ops.layouts import INPUT_LAYOUTS, Placed
from tests.ops.oracle import Expected
from tests.ops.records import array, call
from tests.ops.table import RECORDS
from tests.ops.trial import Trial

MATMUL = next(record for record in RECORDS if record.name == "matmul")


def test_a_last_candidate_that_writes_nothing_fails_by_name():
    trial = Trial(MATMUL, MATMUL.samples[0], cb.float32, "cuda")
    choose = backend_for(as_device("cuda")).plan

    def with_an_idle_one(backend, problem, narrow_limit):
        return [choose(problem), Plan()]

    with mock.patch.object(candidates, "_plans", with_an_idle_one), pytest.raises(AssertionError) as caught:
        trial.check(trial.operands())
    assert "is nan" in str(caught.value)
    assert caught.value.__notes__ == [f"candidate: {Plan.name}"]


def test_the_tolerance_lets_no_lesser_precision_pass():
    def expect(dtype):
        trial = Trial(MATMUL, call(array(8, 256), array(256, 8)), dtype, "cpu")
        return *trial.values, trial.expect(trial.operands())[0]

    a, b, expected = expect(cb.float32)
    expected.check(a @ b)
    with pytest.raises(AssertionError):  # float16 has the digits of TF32.
        expected.check(a.astype(np.float16).astype(np.float32) @ b)

    a, b, expected = expect(cb.float16)
    expected.check((a.astype(np.float32) @ b).astype(np.float16))
    with pytest.raises(AssertionError):  # Two halves of the sum, each rounded.
        expected.check(a[:, :128] @ b[:128] + a[:, 128:] @ b[128:])


@pytest.mark.parametrize(("wanted", "actual"), [(np.inf, 3e38), (np.inf, -np.inf), (np.nan, 0), (0, np.nan)])
def test_values_that_are_not_finite_must_match(wanted, actual):
    with pytest.raises(AssertionError):
        Expected(np.array([wanted]), cb.float32).check(np.array([actual], np.float32))


def test_a_write_between_the_elements_is_seen(device):
    placed = Placed(np.ones(3, np.float32), device, INPUT_LAYOUTS["stepped"])
    placed.tensor.copy_(2)
    assert placed.read().tolist() == [2, 2, 2]
    placed.storage[1] = 2
    with pytest.raises(AssertionError, match="outside the result"):
        placed.read()
