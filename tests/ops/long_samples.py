"""For each op, calls at the sizes of real models, and at many times each strip, tile and split of a kernel.

Most lengths are odd on purpose, so that the last tile is partly filled.
"""

import numpy as np

import cobia as cb
from tests.ops.records import among, array, call, nhwc, positive, tied, transposed
from tests.ops.table import binary, unary
from tests.ops.table.attention import CACHED, CAUSAL, attend, lengths
from tests.ops.table.grid import grid
from tests.ops.table.indexing import below, distinct
from tests.ops.table.losses import log_probs
from tests.ops.table.norm import parameters
from tests.ops.table.pool import places, uniform
from tests.ops.table.reduce import mostly

LONG = 3_000_017
BF16, F16 = cb.bfloat16, cb.float16


def bf16(*args, **kwargs):
    return call(*args, **kwargs).only_in(BF16)


def halves(sample):
    return sample.only_in(BF16, F16)


def reductions(fill=None, **named):
    fields = {"fill": fill} if fill else {}
    shapes = {(4 * LONG,): 0, (LONG, 3): 0, (2003, 4096): 1, (20011, 256): 0}
    return [call(array(*shape, **fields), dim=dim, **named) for shape, dim in shapes.items()]


def close_to_one(rng, shape, dtype):
    """Powers of two, which cancel. Any other product of millions is only as exact as its chain is long."""
    return np.resize(rng.permutation([2.0, 0.5, -1, *[1] * 2000]), shape)


def rows(*others):
    """In registers, in shared memory, read twice, and across the lanes of a warp."""
    shapes = [array(2003, 4096), array(37, 50257), array(3, LONG), transposed(5, 300_007)]
    return [call(x, *(other(x) for other in others)) for x in shapes]


def by_width(x):
    return array(x.shape[-1])


def pools(rank, windows):
    """A real image in both layouts, and then windows that are most of one."""
    small, large = {1: ((16001,), (100_003,)), 2: ((113, 112), (517, 520)), 3: ((17, 28, 28), (40, 65, 66))}[
        rank
    ]
    usual, wide = windows
    return [
        call(nhwc(8, 64, *small), *usual),
        call(array(8, 48, *small), *usual),
        call(array(2, 3, *large), *(wide or [tuple(size // 2 for size in large)])),
    ]


def ctc(frames, batch, classes, length):
    targets = array(batch, length, fill=among(*range(1, classes)), dtype=cb.int64)
    steps = np.arange(batch)
    sizes = (frames - 7 * steps).tolist(), (length - 5 * steps).tolist()
    return call(log_probs(frames, batch, classes), targets, *sizes, reduction="none")


def elementwise(record):
    shapes = [(1003, 4096), (4096,), (1003, 1)]
    first = record.samples[0]
    operands = zip(first.arrays, shapes, strict=False)
    fill = unary.within_one if record.name in ("asin", "acos", "atanh", "erfinv", "tan") else positive
    fill = first.arrays[0].fill if record.name == "acosh" else fill
    return [call(*(array(*shape, fill=fill, dtype=each.dtype) for each, shape in operands))]


SCORES = array(3, 1531, 2053)
SAMPLES = {
    **{record.name: elementwise(record) for record in (*unary.RECORDS, *binary.RECORDS)},
    "where": [call(array(1003, 4096, dtype=cb.bool), transposed(1003, 4096), array(4096))],
    "masked_fill": [call(SCORES, array(1531, 2053, dtype=cb.bool), 7)],
    **{name: [call(SCORES, 100)] for name in ("tril", "triu")},
    "causal_mask": [call(SCORES, 522, -5.0)],
    "flip": [call(SCORES, [0, 2])],
    "pad": [call(SCORES, (3, 1000, -500, 2))],
    "rope": [halves(call(array(1, 8, 8195, 128), *[array(40_000, 64, dtype=cb.float32)] * 2, 30_000))],
    "matmul": [
        call(array(1031, 4096), array(4096, 2056)).also_in(BF16),
        call(array(67, 100_003), array(100_003, 70)),
        call(array(96, 197, 64), transposed(96, 64, 197)).only_in(F16),
    ],
    "linear": [
        bf16(array(1, 2048), array(8195, 2048), array(8195)),
        call(array(5, 200_008), array(13, 200_008)).also_in(F16),
        bf16(array(8, 1024, 768), array(3072, 768), array(3072)),
    ],
    "conv1d": [
        call(array(1, 1, 240_001), array(64, 1, 7), array(64), padding=3),
        call(nhwc(1, 64, 100_003), nhwc(1, 64, 3)),
        call(nhwc(1, 512, 36), nhwc(128, 512, 32)),
        bf16(array(2, 256, 8195), array(256, 1, 4), padding=3, groups=256),
        call(array(2, 8, 5003), array(8, 1, 1025), padding=512, groups=8),
    ],
    "conv2d": [
        bf16(nhwc(16, 3, 224, 224), nhwc(64, 3, 7, 7), stride=2, padding=3),
        bf16(nhwc(8, 512, 14, 14), nhwc(512, 512, 3, 3), padding=1),
        call(array(2, 8, 515, 517), array(8, 4, 3, 3), padding=2, dilation=2, groups=2),
        bf16(nhwc(16, 96, 57, 56), nhwc(96, 1, 7, 7), padding=3, groups=96),
        call(array(2, 4, 1031, 1033), array(4, 1, 3, 3), stride=2, groups=4),
    ],
    "conv3d": [call(nhwc(2, 16, 17, 56, 57), nhwc(16, 16, 3, 3, 3), padding=1).only_in(F16)],
    "conv_transpose1d": [call(nhwc(1, 128, 6001), nhwc(128, 64, 8), array(64), stride=4)],
    "conv_transpose2d": [bf16(nhwc(4, 64, 65, 64), nhwc(64, 32, 4, 4), stride=2, padding=1)],
    "conv_transpose3d": [call(array(1, 8, 17, 32, 33), array(8, 4, 2, 3, 2), stride=2)],
    "conv_backward_data": [call(array(4, 16, 128, 129), array(16, 8, 3, 3), (4, 8, 256, 257), 2, 1)],
    "conv_backward_filter": [call(array(4, 16, 128, 129), array(4, 8, 256, 257), (16, 8, 3, 3), 2, 1)],
    "conv_backward_bias": [call(nhwc(32, 24, 113, 112))],
    **{f"{kind}_pool{n}d": pools(n, [(3, 2, 1), None]) for kind in ("max", "avg") for n in (1, 2, 3)},
    **{f"adaptive_{kind}_pool{n}d": pools(n, [(7,), (2,)]) for kind in ("max", "avg") for n in (1, 2, 3)},
    "scaled_dot_product_attention": [
        attend(1, (2, 1), (4099, 4099), 64, **CAUSAL).also_in(BF16),
        attend(1, (2, 2), (4096, 4096), 128, **CAUSAL).only_in(F16),
        attend(1, (8, 2), (1, 131_075), 64).only_in(cb.float32, BF16),
        halves(attend(2, (4, 1), (3, 20_011), 256, **CACHED, key_lengths=lengths(20_011, 9001))),
        attend(1, (1, 1), (1031, 30_011), 64, **CACHED, window=4096).only_in(BF16),
        attend(1, (2, 2), (50_021, 77), 40).only_in(F16),
        attend(1, (1, 1), (300, 1031), 520),
    ],
    "layer_norm": [*rows(lambda x: x.shape[1:], by_width, by_width), bf16(array(100_003, 96), 96, array(96))],
    "rms_norm": rows(lambda x: x.shape[1:], by_width, lambda x: 1e-6),
    "softmax": [*rows(lambda x: -1), bf16(array(64, 128_256), -1)],
    "log_softmax": rows(lambda x: -1),
    "batch_norm": [call(nhwc(32, 64, 57, 56), *parameters(64))],
    "group_norm": [
        call(array(2, 64, 257, 256), 8, array(64), array(64)).also_in(BF16),
        call(nhwc(1, 6, 1031, 1033), 1, array(6), array(6)),
        call(array(20_011, 64, 3), 4, array(64), array(64)),
    ],
    "instance_norm": [call(array(1, 2, LONG), None, None, array(2), array(2))],
    "local_response_norm": [call(array(16, 96, 55, 55), 5, 2.0), call(nhwc(2, 2051, 9, 9), 301, 2.0)],
    **{
        name: reductions() for name in ("sum", "mean", "amax", "amin", "argmax", "argmin", "var", "logsumexp")
    },
    "norm": reductions(p=2),
    "prod": [call(array(3, 20_030, fill=close_to_one), 1), call(array(2003 * 500, fill=close_to_one), 0)],
    "any": reductions(mostly(False)),
    "all": reductions(mostly(True)),
    "cumsum": reductions(),
    "topk": [
        call(array(4, 128_256), 50).also_in(BF16),
        call(array(1, LONG), 1000),
        call(array(2, 300_007), 300_007),
        call(array(100_003, 64), 8),
    ],
    "sort": [
        call(array(4 * LONG), 0).also_in(BF16),
        call(array(67, 50_257), 1, True).also_in(cb.float64),
        call(array(2003, 4096)).also_in(F16),
        call(array(100_003, 130)),
        call(array(20_011, 70), 0),
    ],
    "argsort": [call(array(3, LONG, fill=tied)).also_in(cb.int64, cb.uint8)],
    **{name: [call(array(2003, 4096), 1), call(array(LONG, 3), 0)] for name in ("max", "min", "std")},
    "normalize": [call(array(3, LONG))],
    "cumprod": [call(array(3, 20_030, fill=close_to_one), 1), call(array(2003 * 500, fill=close_to_one), 0)],
    "interpolate": [
        *(
            call(layout(3, 48, 129, 136), scale_factor=2, mode=mode).also_in(BF16)
            for layout in (array, nhwc)
            for mode in ("nearest", "bilinear")
        ),
        call(array(2, 3, 2053, 3001), (224, 225), mode="bicubic", antialias=True),
        call(array(1, 2, LONG), 100_003, mode="linear"),
        call(array(1, 2, 3), LONG, mode="nearest-exact"),
        call(nhwc(1, 16, 17, 32, 33), scale_factor=2, mode="trilinear", align_corners=True),
    ],
    "roll": [call(SCORES, (700, -3), (1, 2))],
    "tile": [call(array(1531, 3), (2, 3, 700))],
    "repeat_interleave": [call(SCORES, 3, 1)],
    "pixel_shuffle": [call(nhwc(2, 48, 257, 256), 4)],
    "pixel_unshuffle": [call(array(2, 3, 1032, 1024), 8)],
    "unfold": [call(array(4, 16, 129, 128), 3, padding=1)],
    "fold": [call(array(4, 144, 129 * 128), (129, 128), 3, padding=1)],
    **{f"lp_pool{n}d": pools(n, [(2, 3, 2), (2, 9)]) for n in (1, 2, 3)},
    **{
        f"fractional_max_pool{n}d": [
            call(array(2, 8, *[size] * n), 2, size * 2 // 3, _random_samples=uniform(2, 8, n))
        ]
        for n, size in ((2, 517), (3, 65))
    },
    **{
        f"max_unpool{n}d": [call(array(2, 8, *[size] * n), places((2 * size) ** n, 2, 8, *[size] * n), 2)]
        for n, size in ((1, 100_003), (2, 257), (3, 33))
    },
    "one_hot": [call(array(100_003, fill=tied), 67)],
    "index_add": [
        call(array(20_011, 64), 0, below(20_011, 100_003), array(100_003, 64)).also_in(BF16),
        call(array(3, 8), 0, below(3, 300_007), array(300_007, 8)),
    ],
    "scatter_add": [call(array(67, 5003), 1, below(5003, 67, 30_011), array(67, 30_011)).also_in(F16)],
    "scatter_reduce": [
        call(array(67, 503), 1, below(503, 67, 30_011), array(67, 30_011), kind).also_in(cb.int64)
        for kind in ("amax", "mean")
    ],
    "index_put": [call(array(1031, 1033), (below(1031, LONG), below(1033, LONG)), array(LONG), True)],
    "embedding_bag": [call(below(50_257, 1031, 67), array(50_257, 64))],
    "bmm": [call(array(96, 197, 64), transposed(96, 64, 197))],
    "addmm": [call(array(2056), array(1031, 4096), array(4096, 2056), alpha=0.5).also_in(BF16)],
    "baddbmm": [call(array(197, 197), array(96, 197, 64), transposed(96, 64, 197), alpha=0.125).only_in(F16)],
    "einsum": [call("bqhd,bkhd->bhqk", array(2, 1031, 8, 64), array(2, 517, 8, 64)).also_in(BF16)],
    "nll_loss": [call(log_probs(LONG, 3), below(3, LONG))],
    **{name: [call(SCORES, SCORES)] for name in ("mse_loss", "l1_loss", "binary_cross_entropy_with_logits")},
    "glu": [call(array(1003, 4096))],
    "prelu": [call(nhwc(8, 64, 113, 112), array(64))],
    "nan_to_num": [call(SCORES)],
    "multinomial": [],  # It has no one right answer: see `test_draws_from_a_long_row`.
    "embedding": [
        call(below(50_257, 16, 1031), array(50_257, 128)).also_in(BF16),
        call(below(3, 300_007), array(3, 8)),
    ],
    "index_select": [call(array(64, 70_001), 1, below(70_001, 100_003))],
    "gather": [call(array(67, 50_257), 1, below(50_257, 67, 30_011))],
    "scatter": [call(array(67, 50_257), 1, distinct(50_257, 67, 30_011, dim=1), array(67, 30_011))],
    "index_copy": [call(array(100_003, 64), 0, distinct(100_003, 70_001), array(70_001, 64))],
    "grid_sample": [
        call(array(8, 32, 128, 128), grid(8, 257, 256, 2)),
        call(nhwc(1, 2056, 16, 16), grid(1, 33, 32, 2), "bicubic", "reflection"),
        call(array(1, 4, 32, 64, 64), grid(1, 33, 64, 65, 3)),
    ],
    "affine_grid": [call(array(2, 2, 3), (2, 1, 1031, 1033))],
    "cross_entropy": [
        call(array(257, 50_257), below(50_257, 257), label_smoothing=0.1).also_in(BF16),
        call(array(2, 21, 513, 512), below(21, 2, 513, 512)),
    ],
    "ctc_loss": [
        ctc(1500, 16, 32, 400),
        ctc(2200, 2, 3, 1400).only_in(cb.float32, cb.float64),
        ctc(1031, 3, 5003, 1000),
        ctc(20_011, 1, 8, 30),
    ],
}
