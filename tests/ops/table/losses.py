"""Losses."""

import torch

import cobia as cb
from tests.ops.records import Record, among, array, call, nhwc, positive, transposed


def classes(*shape, of, dtype=cb.int64):
    return array(*shape, fill=among(*of), dtype=dtype)


def log_probs(*shape, **fields):
    def fill(rng, shape, dtype):
        return torch.tensor(rng.standard_normal(shape)).log_softmax(-1).numpy()

    return array(*shape, fill=fill, **fields)


def cross_entropy(input, target, *rest, **kwargs):
    return torch.nn.functional.cross_entropy(
        input, target if target.is_floating_point() else target.long(), *rest, **kwargs
    )


def nll_loss(input, target, *rest, **kwargs):
    return torch.nn.functional.nll_loss(input, target.long(), *rest, **kwargs)


def probabilities(*shape):
    return array(*shape, fill=lambda rng, shape, _: rng.random(shape))


def distance(name):
    x = array(4, 24)
    samples = [
        call(x, x, reduction="none"),
        call(x, transposed(4, 24)),
        call(x, x, reduction="sum", weight=array(4, 24, fill=positive)),
        call(array(600, fill=among(300, 0, 0, 0)), array(600, fill=among(0))).only_in(
            cb.float16
        ),  # Its terms overflow.
        call(array(0), array(0)),
    ]
    bad = [
        (call(x, array(3)), ValueError, "do not broadcast"),
        (call(x, x, weight=array(24)), ValueError, "weight must have the shape of input"),
        (call(x, x, False), ValueError, "use reduction"),
    ]
    return Record(name, samples, bad)


def ctc_loss(log_probs, targets, *lengths, **kwargs):
    return torch.nn.functional.ctc_loss(log_probs, targets, *map(torch.as_tensor, lengths), **kwargs)


def one(*_, **__):
    """A probability close to 1 has a logarithm close to 0."""
    return torch.ones(())


FIVE = range(5)
LABELS = classes(3, 4, of=range(1, 8))

RECORDS = [
    Record(
        "cross_entropy",
        [
            call(array(6, 5), classes(6, of=(-100, *FIVE)), reduction="none"),
            call(array(6, 5), classes(6, of=FIVE), ignore_index=2),
            call(array(6, 5), classes(6, of=(-100, *FIVE)), label_smoothing=0.2, reduction="sum"),
            call(array(6, 5), classes(6, of=FIVE, dtype=cb.uint8)),
            call(nhwc(2, 5, 3, 4), classes(2, 3, 4, of=FIVE, dtype=cb.int32), reduction="none"),
            call(array(5), classes(of=FIVE)),
            call(array(0, 5), classes(0, of=FIVE)),
            call(array(6, 5), probabilities(6, 5), label_smoothing=0.2),
            call(nhwc(2, 5, 3, 4), probabilities(2, 5, 3, 4), reduction="none"),
            call(array(5), probabilities(5), reduction="sum"),
        ],
        [
            (call(array(6, 5), classes(5, of=FIVE)), ValueError, "target must have shape (6,)"),
            (call(array(6, 5), array(6)), TypeError, "indices of classes"),
            (call(array(6, 5), array(6, 5), ignore_index=1), ValueError, "ignore_index needs"),
            (call(array(), classes(of=FIVE)), ValueError, "got a scalar"),
            (call(array(6, 5), classes(6, of=FIVE), array(6)), ValueError, "weight must have shape (5,)"),
            (call(array(6, 5), classes(6, of=FIVE), reduction="all"), ValueError, "got 'all'"),
            (call(array(6, 5), classes(6, of=FIVE), reduce=False), ValueError, "use reduction"),
            (call(array(6, 5), classes(6, of=FIVE), label_smoothing=2), ValueError, "between 0 and 1"),
        ],
        reference=cross_entropy,
        terms=one,
    ),
    Record(
        "ctc_loss",
        [
            call(log_probs(11, 3, 8), LABELS, [11, 9, 4], [4, 2, 0], reduction="none").in_every_layout(),
            call(log_probs(11, 3, 8), LABELS, classes(3, of=(8, 11)), classes(3, of=FIVE)),
            call(log_probs(9, 3, 3, order=(1, 0, 2)), classes(7, of=(0, 1)), [9, 8, 0], [4, 3, 0], blank=2),
            call(log_probs(4, 3, 8), LABELS, [4, 3, 0], [2, 4, 1], reduction="sum", zero_infinity=True),
            call(log_probs(6, 8), classes(3, of=(1, 2), dtype=cb.int32), 6, 3, reduction="none"),
            call(log_probs(5, 2, 8), classes(0, of=FIVE), [5, 1], [0, 0]),
        ],
        [
            (call(array(8), LABELS, 1, 1), ValueError, "(T, N, C) or (T, C)"),
            (call(array(5, 2, 8), LABELS, [5, 5], [1, 1]), ValueError, "targets must have shape (2, S)"),
            (call(array(5, 3, 8), array(3, 4), [5] * 3, [1] * 3), TypeError, "targets must be int32 or"),
            (call(array(5, 3, 8), LABELS, [5, 5], [1] * 3), ValueError, "one length for each of 3"),
            (call(array(5, 3, 8), LABELS, [5, 6, 5], [1] * 3), ValueError, "between 0 and 5, got 6"),
            (call(array(5, 3, 8), LABELS, [5] * 3, [1, -1, 1]), ValueError, "between 0 and 4, got -1"),
            (call(array(5, 3, 8), LABELS, [5.0] * 3, [1] * 3), TypeError, "must be an integer"),
            (call(array(5, 3, 8), classes(4, of=FIVE), [5] * 3, [1] * 3), ValueError, "add up to 3"),
            (call(array(5, 3, 8), LABELS, [5] * 3, [1] * 3, blank=8), ValueError, "one of the 8 classes"),
        ],
        reference=ctc_loss,
        terms=one,
    ),
    Record(
        "nll_loss",
        [
            call(log_probs(6, 5), classes(6, of=(-100, *FIVE)), reduction="none"),
            call(log_probs(2, 5, 3), classes(2, 3, of=FIVE, dtype=cb.int16), ignore_index=2),
            call(log_probs(5), classes(of=FIVE), reduction="sum"),
        ],
        [(call(array(6, 5), array(6, 5)), TypeError, "indices of classes")],
        reference=nll_loss,
    ),
    distance("mse_loss"),
    distance("l1_loss"),
    Record(
        "binary_cross_entropy_with_logits",
        [
            call(array(4, 24), probabilities(4, 24), reduction="none"),
            call(array(4, 24), probabilities(4, 24)),
            call(array(64, fill=among(-200, -20, 0, 20, 200)), array(64, fill=among(0, 1)), reduction="none"),
        ],
        [
            (call(array(4, 1), array(4)), ValueError, "target must have the shape of input"),
            (
                call(array(4), array(4), pos_weight=array(2, 4)),
                ValueError,
                "pos_weight of shape (2, 4) does not",
            ),
        ],
        terms=one,
    ),
]
