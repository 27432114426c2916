"""What the table cannot say about reductions and sampling: chances, long rows and where PyTorch differs."""

import numpy as np
import pytest

import cobia as cb
from tests.ops.candidates import on_every_candidate

VOCABULARY = 128_256
WEIGHTS = np.array([0, 1, 0, 2, 5, 0.5, 0], np.float32)


def assert_frequencies(indices, chances):
    """Within five standard deviations, and so exactly if a chance is zero."""
    counts, chances = np.bincount(indices.ravel(), minlength=len(chances)), np.float64(chances)
    spread = np.sqrt(indices.size * chances * (1 - chances))
    assert (abs(counts - indices.size * chances) <= 5 * spread).all(), counts


@pytest.fixture(autouse=True)
def seeded():
    cb.manual_seed(0)


def test_samples_with_replacement_follow_the_weights_of_their_row(device):
    rows = np.stack([WEIGHTS, WEIGHTS[::-1] * 1e-30])
    samples = cb.multinomial(cb.asarray(rows, device=device), 4000, replacement=True).numpy()
    for drawn, weights in zip(samples, rows, strict=True):
        assert_frequencies(drawn, weights / weights.sum())


@pytest.mark.parametrize("count", [1, 4])
def test_samples_without_replacement_come_in_the_order_of_drawing(device, count):
    samples = cb.multinomial(cb.asarray(WEIGHTS, cb.bfloat16, device).expand(4000, 7), count).numpy()
    chances = WEIGHTS / WEIGHTS.sum()
    assert_frequencies(samples[:, 0], chances)
    if count > 1:
        assert (np.sort(samples) == np.flatnonzero(WEIGHTS)).all()
        rest = chances * (np.arange(7) != 4)
        assert_frequencies(samples[samples[:, 0] == 4, 1], rest / rest.sum())


def test_a_compiled_sampler_draws_afresh_from_the_top_of_a_vocabulary(device):
    logits = np.zeros(VOCABULARY, np.float32)
    logits[[0, 70_001, -1]] = 30

    @cb.compile
    def sample(logits):
        return cb.multinomial(cb.softmax(logits, 0), 1)

    tensor = cb.asarray(logits, device=device)
    with cb.options(tune=False):
        assert {sample(tensor).item() for _ in range(16)} == {0, 70_001, VOCABULARY - 1}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("bad", [[1, -1, 1], [1, np.nan, 1], [1, np.inf, 1], [0, 0, 0]], ids=str)
def test_invalid_weights_raise_on_the_cpu_and_stay_in_range_on_a_gpu(device, bad, count):
    weights = cb.asarray([[1, 0, 1], bad], cb.float32, device)
    if device == "cpu":
        with pytest.raises(ValueError, match=r"^multinomial: .*weights"):
            cb.multinomial(weights, count)
    else:
        good, spoilt = map(set, cb.multinomial(weights, count).tolist())
        assert good <= {0, 2}
        assert spoilt <= {0, 1, 2}


def test_the_extreme_uniform_numbers_find_a_positive_weight(device, monkeypatch):
    ends = cb.asarray([0, 1 - 2**-53], cb.float64, device)
    monkeypatch.setattr("cobia.ops.scan.rand", lambda *args, **kwargs: ends)
    assert cb.multinomial(cb.asarray(WEIGHTS, device=device), 2, True).tolist() == [1, 5]


def test_a_whole_vocabulary_is_sorted_stably(device):
    x = np.random.default_rng(0).standard_normal(VOCABULARY).astype(np.float16)
    values, indices = cb.topk(cb.asarray(x, device=device), VOCABULARY)
    order = np.argsort(-x, kind="stable")
    np.testing.assert_array_equal(indices.numpy(), order)
    np.testing.assert_array_equal(values.numpy(), x[order])


@pytest.mark.parametrize("transform", [lambda function: function, cb.compile], ids=["eager", "compiled"])
def test_topk_gives_a_named_tuple_of_the_callers_kind(transform):
    top = transform(cb.topk)(np.array([1.0, 3.0, 2.0]), 2)
    assert type(top.values) is type(top.indices) is np.ndarray
    assert (top.values.tolist(), top.indices.tolist()) == ([3, 2], [1, 2])


def test_argmax_counts_through_several_dimensions_in_their_order(device):
    x = np.random.default_rng(0).integers(0, 9, (4, 5, 6)).astype(np.float32)
    tensor = cb.asarray(x, device=device).permute(2, 1, 0)
    assert cb.argmax(tensor, (0, 2)).tolist() == x.transpose(1, 2, 0).reshape(5, -1).argmax(1).tolist()


def test_a_variance_with_no_degrees_of_freedom(device):
    x = cb.asarray([[1.0, 2.0], [3.0, 3.0]], device=device)
    np.testing.assert_array_equal(cb.var(x, 1, correction=3).numpy(), [np.inf, np.nan])
    assert np.isnan(cb.var(x[:, :1], 1).numpy()).all()
    assert np.isnan(cb.var(x[:, :0], 1).numpy()).all()


def test_a_16_bit_running_sum_does_not_stall(device):
    ones = cb.asarray(np.ones(5000, np.float16), device=device)
    np.testing.assert_array_equal(cb.cumsum(ones, 0).numpy(), np.arange(1, 5001).astype(np.float16))


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dim"), [((4096, 2048), 0), ((64, 131072), 1), ((1, VOCABULARY), 1)])
def test_every_candidate_is_exact_on_a_full_gpu(shape, dim):
    x = np.random.default_rng(0).integers(-99, 100, shape).astype(np.float32)
    tensor = cb.asarray(x, cb.bfloat16, "cuda")
    calls = [
        (lambda: cb.sum(tensor, dim, dtype=cb.float32), x.sum(dim)),
        (lambda: cb.argmax(tensor, dim), x.argmax(dim)),
        (lambda: cb.cumsum(tensor, dim, dtype=cb.float32), x.cumsum(dim)),
        (lambda: cb.topk(tensor, 50, dim).indices, np.argsort(-x, dim, kind="stable").take(range(50), dim)),
    ]
    for function, wanted in calls:
        on_every_candidate("cuda", lambda f=function, w=wanted: np.testing.assert_array_equal(f().numpy(), w))
