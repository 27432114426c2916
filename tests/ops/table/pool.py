"""Pooling."""

import numpy as np
import torch.nn.functional as F

import cobia as cb
from tests.ops.records import Record, among, array, call, nhwc, positive, tied
from tests.ops.table.indexing import distinct

UNORDERED = among(np.nan, -np.inf, -np.inf, -np.inf, np.inf, 1, 1, 1)


def pool(family, rank, *samples):
    x = array(2, 3, *[4] * rank)
    bad = [
        (call(array(4), 2), ValueError, f"input must have {rank + 2} dimensions, or {rank + 1}"),
        (call(array(2, 3, *[0] * rank), 1), ValueError, "must not be empty"),
        (call(x, (2,) * 4), ValueError, "must be one integer or"),
        (call(x, 2.0), TypeError, "must be an integer, got 2.0"),
    ]
    if family.startswith("adaptive"):
        bad.append((call(x, -1), ValueError, "output_size must not be negative"))
    else:
        bad += [
            (call(x, 0), ValueError, "kernel_size must be positive"),
            (call(x, 2, 0), ValueError, "stride must be positive"),
            (call(x, 5, 2), ValueError, "the kernel spans 5, more than the padded input's 4"),
            (call(x, 3, padding=2), ValueError, "padding must be from 0 to half"),
            (call(x, 3, padding=-1), ValueError, "padding must be from 0 to half"),
        ]
    if family == "max":
        bad.append((call(x, 2, dilation=0), ValueError, "dilation must be positive"))
    if family == "avg":
        bad.append((call(x, 2, divisor_override=0), ValueError, "divisor_override must not be zero"))
    if family.endswith("max"):
        bad.append((call(x, 2, return_indices=True, out=x), ValueError, "there are two results"))
    samples = [*samples, call(array(0, 3, *[4] * rank), 2)]
    return Record(f"{family}_pool{rank}d", samples, bad, sums=family.endswith("avg"))


def lp_pool(rank, *samples):
    x = array(2, 3, *[4] * rank)
    bad = [
        (call(x, 0, 2), ValueError, "norm_type must not be zero"),
        (call(x, 2, 5), ValueError, "the kernel spans 5"),
    ]
    return Record(f"lp_pool{rank}d", samples, bad)


def fractional(rank, *samples):
    def reference(x, *args, _random_samples, **kwargs):
        results = getattr(F, f"fractional_max_pool{rank}d")(
            x, *args, _random_samples=_random_samples.detach(), **kwargs
        )
        # The samples get a gradient of zero, where PyTorch gives none.
        y, *indices = results if isinstance(results, tuple) else [results]
        y = y + 0 * _random_samples.sum()
        return (y, *indices) if indices else y

    x = array(2, 3, *[5] * rank)
    bad = [
        (call(x, 2), ValueError, "give output_size or output_ratio"),
        (call(x, 3, 4), ValueError, "the output's size must be from 1 to (3, 3"),
        (call(x, 2, 3, _random_samples=array(2, 3)), ValueError, f"must have shape (2, 3, {rank})"),
    ]
    return Record(f"fractional_max_pool{rank}d", samples, bad, reference=reference)


def uniform(*shape):
    return array(*shape, fill=lambda rng, shape, _: rng.integers(0, 128, shape) / 128)


def places(count, *shape):
    """Distinct within each plane, which is all of `shape` but its first two sizes."""
    flat = distinct(count, *shape[:2], int(np.prod(shape[2:])), dim=2)
    return array(*shape, dtype=cb.int64, fill=lambda rng, *_: flat.fill(rng, flat.shape, None).reshape(shape))


def unpool(rank, *samples):
    x, indices = array(2, 3, *[2] * rank), places(4**rank, 2, 3, *[2] * rank)
    bad = [
        (call(x, places(4, 2, 3, *[1] * rank), 2), ValueError, "indices must have the shape of input"),
        (call(x, indices, 2, output_size=[6] * rank), ValueError, "less than a stride from (4,"),
        (call(x, x, 2), TypeError, "int32 or int64"),
    ]
    return Record(f"max_unpool{rank}d", samples, bad)


RECORDS = [
    pool(
        "max",
        1,
        call(array(2, 3, 17), 3, 2, 1),
        call(nhwc(2, 8, 12, fill=tied), 3, 1, dilation=2, return_indices=True),
        call(array(3, 10), 4, ceil_mode=True, return_indices=True),
    ),
    pool(
        "max",
        2,
        call(nhwc(2, 16, 9, 8), 3, 2, 1).in_every_layout(cb.bfloat16),
        call(array(2, 3, 8, 16), 2).also_in(cb.float16),
        call(nhwc(2, 5, 7, 9), (3, 2), (2, 1), (1, 0), (1, 2)),
        call(array(2, 3, 7, 6, fill=tied), 3, 2, 1, return_indices=True).in_every_layout(),
        call(nhwc(2, 8, 7, 6, fill=tied), 3, 2, 1, return_indices=True).also_in(cb.float16),
        call(array(2, 8, 6, 6, fill=UNORDERED), 2, 1, 1, return_indices=True),
        call(nhwc(2, 16, 9, 8, fill=UNORDERED), 2).also_in(cb.bfloat16),
        call(array(1, 2, 6, 5, fill=among(-1, -2)), 2, 2, 1, ceil_mode=True),  # Padding must not win.
        call(array(2, 2, 2, 2), 3, 2, ceil_mode=True),
        call(array(2, 3, 9, 9), np.int64(2), np.int64(4)),
        call(array(2, 3, 13, 13), 13, []),
        call(array(3, 5, 6), 1),
    ),
    pool(
        "max",
        3,
        call(nhwc(2, 8, 4, 5, 6), 2),
        call(array(2, 2, 5, 6, 7, fill=tied), (2, 3, 2), (1, 2, 3), 1, (2, 1, 1), True, True),
        call(array(2, 4, 4, 4), 3, 1),
    ),
    pool(
        "avg",
        1,
        call(array(2, 3, 17), 3, 2, 1),
        call(nhwc(2, 8, 10), 4, 3, 2, ceil_mode=True, count_include_pad=False),
        call(array(3, 9), 9),
    ),
    pool(
        "avg",
        2,
        call(nhwc(2, 16, 8, 6), 2),
        call(nhwc(2, 8, 7, 6), 3, 2, 1, count_include_pad=False).in_every_layout(cb.float16),
        call(array(2, 3, 8, 7), 3, 2, 1, ceil_mode=True),  # The last window reaches beyond the padding.
        call(array(2, 3, 8, 7), (3, 4), (2, 3), (0, 2), True, False),
        call(nhwc(2, 5, 6, 6), 3, 1, 1, divisor_override=-2),
        call(array(2, 3, 4, 4), 4, divisor_override=3),
        call(array(2, 3, 4, 5), (4, 5)),
        call(array(1, 2, 48, 48, fill=among(40)), 47, 1).only_in(cb.float16),  # The sums overflow float16.
        call(array(3, 5, 6), 2),
    ),
    pool(
        "avg",
        3,
        call(nhwc(2, 8, 4, 5, 6), 2),
        call(array(2, 2, 5, 6, 7), (2, 3, 2), (1, 2, 3), 1, True, False),
        call(array(2, 4, 4, 4), 3, 2, 1, True),
    ),
    pool("adaptive_max", 1, call(array(2, 3, 17), 5), call(array(3, 4, fill=tied), 7, return_indices=True)),
    pool(
        "adaptive_max",
        2,
        call(nhwc(2, 8, 7, 9), (3, 4)),
        call(array(2, 3, 7, 6, fill=UNORDERED), (5, 3), return_indices=True),
        call(array(2, 3, 5, 6), (None, 4)),
        call(nhwc(2, 8, 5, 6), 1, return_indices=True),
        call(array(2, 3, 19, 18, fill=UNORDERED), 1),
    ),
    pool(
        "adaptive_max",
        3,
        call(array(2, 3, 5, 4, 7), (2, 3, 4)),
        call(array(2, 3, 4, 5, fill=tied), (2, None, 3), return_indices=True),
    ),
    pool("adaptive_avg", 1, call(array(2, 3, 17), 5), call(array(3, 4), 7), call(nhwc(2, 8, 33), 1)),
    pool(
        "adaptive_avg",
        2,
        call(nhwc(2, 64, 7, 7), 1).in_every_layout(cb.bfloat16),
        call(array(2, 5, 7, 7), (1, 1)).also_in(cb.float16),
        call(nhwc(2, 8, 7, 9), (3, 4)).also_in(cb.float16),
        call(array(2, 3, 3, 8), (7, 4)),
        call(array(3, 5, 6), (None, 4)),
        call(array(2, 3, 5, 6), (0, 2)),
    ),
    pool("adaptive_avg", 3, call(array(2, 3, 5, 4, 7), (2, 3, 4)), call(array(3, 2, 3, 4), 1)),
    lp_pool(1, call(array(2, 3, 17), 2, 3, 2), call(array(3, 10, fill=positive), 1.5, 4, ceil_mode=True)),
    lp_pool(
        2,
        call(nhwc(2, 8, 6, 7), 2, (2, 3)),
        call(array(2, 3, 6, 6, fill=among(0, 0, 0, 300)), 2, 2).only_in(cb.float16),  # The squares overflow.
        call(array(2, 3, 6, 6, fill=positive), -1, 2),
    ),
    lp_pool(3, call(array(2, 2, 4, 5, 6), 4, 2)),
    fractional(
        2,
        call(array(2, 3, 9, 12), 2, (5, 7), _random_samples=uniform(2, 3, 2)),
        call(nhwc(2, 8, 9, 8, fill=tied), (3, 2), None, (0.6, 0.6), True, _random_samples=uniform(2, 8, 2)),
        call(array(3, 6, 6), 3, (1, 4), _random_samples=uniform(1, 3, 2)),
    ),
    fractional(
        3, call(array(2, 2, 6, 7, 9), 2, None, (0.5, 0.6, 0.7), True, _random_samples=uniform(2, 2, 3))
    ),
    unpool(1, call(array(2, 3, 5), places(10, 2, 3, 5), 2)),
    unpool(
        2,
        call(array(2, 3, 4, 3), places(35, 2, 3, 4, 3), 3, 2, 1),
        call(nhwc(2, 8, 2, 3), places(35, 2, 8, 2, 3), 2, output_size=(2, 8, 5, 7)),
    ),
    unpool(3, call(array(2, 2, 2, 3, 2), places(96, 2, 2, 2, 3, 2), 2)),
]
