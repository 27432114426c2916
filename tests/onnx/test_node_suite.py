"""ONNX's own tests of single nodes. Each passes, or is refused with a `cb.Error`."""

import warnings
from functools import cache, partial

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import cobia as cb
from tests.conftest import REAL_GPU, is_in_sample

SHARDS = 16

pytest.importorskip("onnx", "1.24", "earlier releases expect another Resize than onnxruntime gives")


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def assert_as_expected(found, expected, case):
    if isinstance(expected, list):
        for ours, theirs in zip(found, expected, strict=True):
            assert_as_expected(ours, theirs, case)
    elif expected is None:
        assert found is None
    else:
        expected = np.asarray(expected)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        rtol = max(case.rtol, 2**-6) if found.dtype.name == "bfloat16" else case.rtol  # As in ONNX's runner.
        if found.dtype.kind in "biu":
            np.testing.assert_array_equal(found, expected)
        else:
            np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, case.atol)


def is_a_draw(found, expected, inputs):
    """The suite holds one draw of NumPy's. `test_ops.py` checks the distribution."""
    return found.dtype == expected.dtype and set(found.flat) <= {0, 1}


def is_as_near_the_exact_transform(found, expected, inputs):
    """The suite's zeros are off by more than its tolerance."""
    exact = np.fft.ifft(inputs[0].astype(float).view(complex), axis=1).view(float)
    return np.abs(expected - exact)[np.abs(exact) < 1e-12].max() > 1e-7 and np.allclose(found, exact, 0, 1e-5)


def is_nearer_the_exact_attention(found, expected, inputs, hide=lambda weights: weights):
    """The suite rounds each step of its softmax to float16, and allows one unit in the last place."""
    q, k, v = (x.astype(float) for x in inputs)
    weights = hide(np.exp(q @ k.mT / np.sqrt(q.shape[-1])))
    exact = weights / weights.sum(-1, keepdims=True) @ v
    return np.linalg.norm(found - exact) <= np.linalg.norm(expected - exact)


# By the start of their names, those whose expected values no right result need match.
OTHER_CHECKS = {
    "test_bernoulli": is_a_draw,
    "test_dft_inverse": is_as_near_the_exact_transform,
    "test_attention_4d_fp16": is_nearer_the_exact_attention,
    "test_attention_4d_causal_fp16": partial(is_nearer_the_exact_attention, hide=np.tril),
}


def outcome(case, device):
    try:
        prepared = cb.onnx.Backend.prepare(case.model, device)
        runs = [([*map(as_array, xs)], [*map(as_array, ys)]) for xs, ys in case.data_sets]
        results = [prepared.run(inputs) for inputs, _ in runs]
    except cb.Error as error:
        return "refused" if isinstance(error, NotImplementedError) else f"{case.name}: {error!r}"
    try:
        for found, (_, expected) in zip(results, runs, strict=True):
            assert_as_expected(found, expected, case)
    except AssertionError as error:
        checks = [check for start, check in OTHER_CHECKS.items() if case.name.startswith(start)]
        is_right = checks and checks[0](results[0][0], runs[0][1][0], runs[0][0])
        return "right otherwise" if is_right else f"{case.name}: {' '.join(str(error).split()):.400}"
    return "passed"


def failures(outcomes):
    return [each for each in outcomes if each not in ("passed", "refused", "right otherwise")]


def test_on_the_cpu():
    outcomes = [outcome(case, "CPU") for case in cases()]
    assert failures(outcomes) == []
    assert outcomes.count("passed") >= 0.83 * len(outcomes) >= 1500


@pytest.mark.parametrize("shard", range(SHARDS if REAL_GPU else 1))
def test_on_the_gpu(shard):
    chosen = (
        cases()[shard::SHARDS] if REAL_GPU else [case for case in cases() if is_in_sample(case.name, 200)]
    )
    with cb.options(tune=False):
        outcomes = [outcome(case, "CUDA") for case in chosen]
    assert "\n".join(failures(outcomes)) == "" and "passed" in outcomes
