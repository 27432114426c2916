"""What the table cannot say of the losses: weights, infinities, long targets and bad indices."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import cobia as cb
from tests.ops.candidates import poisoned_memory


def ours(name, device, x, *others, compiled=False, **kwargs):
    """The loss, and the gradient of its sum."""

    def function(x, *others):
        loss, pullback = cb.vjp(lambda x: getattr(cb, name)(x, *others, **kwargs), x)
        return loss, *pullback(cb.ones_like(loss))

    arrays = [cb.asarray(each, device=device) for each in (x, *others)]
    with poisoned_memory(device):
        return [result.numpy() for result in (cb.compile(function) if compiled else function)(*arrays)]


def theirs(name, x, *others, **kwargs):
    x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    loss = getattr(functional, name)(x, *(torch.tensor(np.asarray(each)) for each in others), **kwargs)
    return loss.detach().numpy(), torch.autograd.grad(loss.sum(), x)[0].numpy()


def compare(name, device, *arrays, tolerance=1e-12, compiled=False, **kwargs):
    results = ours(name, device, *arrays, compiled=compiled, **kwargs)
    for actual, wanted in zip(results, theirs(name, *arrays, **kwargs), strict=True):
        np.testing.assert_allclose(actual, wanted, tolerance, tolerance)
    return results


def log_probs(*shape):
    return cb.log_softmax(np.random.default_rng(0).standard_normal(shape), -1)


@pytest.mark.parametrize("smoothing", [0, 0.3])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_weighted_classes(reduction, smoothing, device):
    arrays = log_probs(2, 4, 3), np.array([[0, 3, -100], [1, 2, 2]]), np.array([0.5, 0, 2, 3])
    options = {"reduction": reduction, "label_smoothing": smoothing}
    compare("cross_entropy", device, *arrays, compiled=reduction == "mean", **options)


@pytest.mark.parametrize("weight", [[], [np.array([1.0, 2, 3])]], ids=["plain", "weighted"])
@pytest.mark.parametrize("target", [[1, 2, -100], [-100, 0, -100], [0, 2, -100], [-100] * 3], ids=str)
def test_masked_logits_and_ignored_rows(target, weight, device):
    x = np.array([[-np.inf, 1, 2], [0, -np.inf, 1], [-np.inf] * 3])
    compare("cross_entropy", device, x, np.array(target), *weight)


def test_a_mean_of_many_halves_does_not_overflow():
    loss = cb.cross_entropy(np.zeros((70000, 3), np.float16), np.zeros(70000, np.int64))
    assert loss == np.float16(np.log(3))


@pytest.mark.parametrize("bad", [3, -1])
def test_a_class_out_of_range(bad, device):
    x = cb.zeros(2, 3, dtype=cb.float64, device=device)
    with pytest.raises(IndexError, match=f"index {bad} is out of range"):
        cb.cross_entropy(x, cb.asarray([0, bad], device=device)).item()
    assert cb.cross_entropy(x, cb.asarray([0, 2], device=device)).item() == pytest.approx(np.log(3))


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_impossible_ctc(compiled, zero_infinity, device):
    arrays = np.full((4, 2, 3), -np.log(3)), [1, 2, 2, 1], [3, 3], [3, 1]
    options = {"reduction": "none", "zero_infinity": zero_infinity}
    loss, gradient = compare("ctc_loss", device, *arrays, compiled=compiled, **options)
    np.testing.assert_allclose(loss, [0 if zero_infinity else np.inf, 1.504077], 1e-6)
    assert not gradient[3].any()
    assert gradient[:, 0].any() != zero_infinity


def test_long_targets_keep_their_digits(device):
    """The lengths lie round a block's size. Logarithms in float32 would be a hundred times further off."""
    lengths = [255, 256, 530] if device == "cuda" else [530]
    targets = np.random.default_rng(1).integers(1, 12, sum(lengths))
    arrays = log_probs(650, len(lengths), 12).astype(np.float32), targets, [650] * len(lengths), lengths
    compare("ctc_loss", device, *arrays, tolerance=1e-5, reduction="none")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("frames", "classes", "pairs"), [(600, 3, 300), (600, 5, 300), (1100, 3, 250)])
def test_paths_that_take_a_label_at_each_step(frames, classes, pairs, dtype, device):
    """With equal probabilities, their mantissas are multiplied by the same number each time."""
    x = np.full((frames, 1, classes), -np.log(classes), dtype)
    arrays = x, [[1, 2] * pairs], [frames], [2 * pairs]
    loss, _ = compare("ctc_loss", device, *arrays, tolerance=1e-4, reduction="sum")
    paths = math.comb(frames + 2 * pairs, 4 * pairs)
    assert loss == pytest.approx(frames * math.log(classes) - math.log(paths), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("frames", "batch", "classes", "length"), [(500, 32, 1024, 100), (4000, 2, 3, 2100)])
def test_large_ctc_repeats_its_bits(frames, batch, classes, length):
    targets = np.random.default_rng(1).integers(1, classes, (batch, length))
    x = log_probs(frames, batch, classes).astype(np.float32)
    arrays = x, targets, frames - np.arange(batch), length - np.arange(batch)
    first = compare("ctc_loss", "cuda", *arrays, tolerance=3e-5, reduction="none")
    np.testing.assert_equal(ours("ctc_loss", "cuda", *arrays, reduction="none"), first)


def test_many_sequences_end_to_end(device):
    rng = np.random.default_rng(2)
    lengths = rng.integers(0, 4, 70)
    targets = rng.integers(0, 3, lengths.sum())  # PyTorch lets a label be the blank.
    targets[np.cumsum(lengths) - 1] = 1  # But as the last one, its gradient then misses some paths.
    compare("ctc_loss", device, log_probs(7, 70, 3), targets, rng.integers(0, 8, 70), lengths)


@pytest.mark.parametrize("mask", [-np.inf, -1e30])
def test_masked_classes_and_padding(mask, device):
    x, others = log_probs(12, 2, 3), ([1, 2, 1], [12, 9], [2, 1])
    x[2, :, 1] = x[4, :, 0] = -1e4
    wanted = theirs("ctc_loss", x, *others)
    x[2, :, 1] = x[4, :, 0] = mask
    x[9:, 1] = np.nan
    for actual, expected in zip(ours("ctc_loss", device, x, *others), wanted, strict=True):
        np.testing.assert_allclose(actual, expected, 1e-12, 1e-12)


def test_nan_reaches_only_its_own_loss(device):
    x = log_probs(12, 2, 3)
    x[1, 0, 1] = np.nan
    loss, _ = ours("ctc_loss", device, x, [1, 2, 1], [12, 9], [2, 1], reduction="none", zero_infinity=True)
    assert np.isnan(loss).tolist() == [True, False]


def test_no_frames_or_no_sequences(device):
    loss, _ = ours("ctc_loss", device, np.zeros((0, 2, 3)), [1], [0, 0], [0, 1], reduction="none")
    assert loss.tolist() == [0, np.inf]
    none = np.zeros(0, np.int64)
    loss, gradient = ours("ctc_loss", device, np.zeros((4, 0, 3)), none, none, none, reduction="sum")
    assert (loss, gradient.shape) == (0, (4, 0, 3))


def test_lengths_may_stay_on_the_host(device):
    x, targets = log_probs(5, 2, 3), np.array([[1, 2], [2, -1]])
    wanted, _ = theirs("ctc_loss", x, targets, [5, 4], [2, 1])
    x, targets = (cb.asarray(each, device=device) for each in (x, targets))
    loss, _ = cb.value_and_grad(cb.ctc_loss)(x, targets, np.array([5, 4]), cb.asarray([2, 1]))
    assert loss.item() == pytest.approx(wanted)
    assert cb.compile(lambda x: cb.ctc_loss(x, targets, [5, 4], (2, 1)))(x).item() == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("targets", "frames", "lengths", "index"),
    [
        ([1, 3, 1], [5, 5], [2, 1], 3),
        ([1, 2, -7], [5, 5], [2, 1], -7),
        ([1, 2, 1], [5, 2**40], [2, 1], 2**40),
        ([1, 2, 1], [5, 5], [-1, 1], -1),
        ([1, 2, 1], [5, 5], [2, 2], 4),
    ],
)
def test_ctc_checks_what_the_host_cannot_see(targets, frames, lengths, index, device):
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        ours("ctc_loss", device, log_probs(5, 2, 3), targets, frames, lengths)
    compare("ctc_loss", device, log_probs(5, 2, 3), [1, 2, 1], [5, 5], [2, 1])


def test_the_second_derivative_of_cross_entropy():
    x, direction = np.random.default_rng(0).standard_normal((2, 4, 5))
    target = np.array([1, 4, -100, 0])
    _, pullback = cb.vjp(lambda x: cb.value_and_grad(lambda x: cb.cross_entropy(x, target))(x)[1], x)
    _, expected = torch.autograd.functional.hvp(
        lambda x: functional.cross_entropy(x, torch.tensor(target)), torch.tensor(x), torch.tensor(direction)
    )
    np.testing.assert_allclose(pullback(direction)[0], expected, atol=1e-12)


@pytest.mark.parametrize("classes", [5, 300])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_cross_entropy_needs_no_workspace(classes, reduction):
    logits = np.random.default_rng(0).normal(size=(40, classes)).astype(np.float32)

    def both_ways(device):
        x, target = cb.asarray(logits, device=device), cb.asarray(np.arange(40) % 5, device=device)
        loss, pullback = cb.vjp(lambda x: cb.cross_entropy(x, target, ignore_index=3, reduction=reduction), x)
        return loss, *pullback(cb.ones_like(loss))

    with cb.options(workspace_limit=0):
        found = both_ways("cuda")
    for ours, wanted in zip(found, both_ways("cpu"), strict=True):
        np.testing.assert_allclose(ours.numpy(), wanted.numpy(), 1e-5, 1e-7)
