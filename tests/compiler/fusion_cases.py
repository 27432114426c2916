"""Functions that the general passes should fuse, for the tests and for the sanitizer."""

from collections.abc import Callable
from typing import NamedTuple

import cobia as cb
from tests.compiler.tools import random


class Case(NamedTuple):
    function: Callable
    shapes: list  # Of its arguments.
    steps: int = 1
    dtype: object = cb.float32

    def arrays(self, device):
        return [random(device, *shape, seed=at, dtype=self.dtype) for at, shape in enumerate(self.shapes)]


def rms_norm(x, w):
    wide = x.float() if x.dtype.is_low_precision else x
    return (wide * cb.rsqrt(cb.mean(wide * wide, -1, True) + 1e-6)).to(x.dtype) * w


def softmax(x, dim=-1):
    e = cb.exp(x - cb.amax(x, dim, True))
    return e / cb.sum(e, dim, True)


def standardize(x, dims):
    centered = x - cb.mean(x, dims, True)
    return centered * cb.rsqrt(cb.mean(centered * centered, dims, True) + 0.1)


def channels_last(x):
    return x.permute(0, 3, 1, 2)


def block(x, y, w):
    """What surrounds a transformer's norm under autocast."""
    total = x + cb.dropout(y.bfloat16(), 0.25)
    return total, cb.layer_norm(total, x.shape[-1], w, w).bfloat16()


def block_gradients(x, dy, w, bias):
    """A norm's gradient, the residual's, and a bias's further down: sums along both rows and columns."""
    dx, dw, db = cb.vjp(lambda x, w, b: cb.layer_norm(x, x.shape[-1], w, b), x, w, bias)[1](dy)
    total = dx + dy
    return total, dw, db, cb.mean(total.reshape(-1, x.shape[-1]), 0)


def statistics(x):
    y = cb.tanh(x)
    return cb.var(y, 1), cb.logsumexp(y, 1), cb.prod(y, 1), cb.norm(y, 1, 1), cb.amin(y, 1)


def exact_reductions(x):
    return cb.any(x > 1, 1), cb.all(x > -1, 1), cb.sum(x > 0, 1), cb.amax((x * 9).to(cb.int8), 1)


def rotate_halves(x, cos, sin):
    first, second = cb.chunk(x, 2, -1)
    return x * cos + cb.cat([-second, first], -1) * sin


def causal(x):
    places = cb.arange(x.shape[-1], device=x.device)
    return softmax(cb.where(places[:, None] >= places, x, -1e9))


def gradient_norms(*arrays):
    return [cb.norm(x) for x in arrays]


RAGGED = [(3,), (5, 8), (), (40_000,), (7, 9), (2, 3, 4)]

REDUCTIONS = {
    "rms norm": Case(rms_norm, [(3, 5, 96), (96,)]),
    "rms norm in 16 bits": Case(rms_norm, [(70, 1000), (1000,)], dtype=cb.bfloat16),
    "softmax": Case(softmax, [(9, 197)]),
    "softmax in float64": Case(softmax, [(3, 2, 40)], dtype=cb.float64),
    "softmax of long rows": Case(softmax, [(2, 70_000)]),
    "softmax down columns": Case(lambda x: softmax(x, 0), [(37, 24)]),
    "dot products": Case(lambda x, y: cb.sum(x * y, -1) * 2, [(6, 50), (6, 50)]),
    "squared error": Case(cb.mse_loss, [(300, 256), (300, 256)]),
    "siblings": Case(statistics, [(5, 12)]),
    "integers": Case(exact_reductions, [(5, 21)]),
    "channels": Case(lambda x: standardize(x, (0, 2, 3)), [(3, 5, 4, 6)]),
    "channels last": Case(lambda x: standardize(channels_last(x), (0, 2, 3)), [(4, 30, 30, 16)]),
    "groups": Case(lambda x: standardize(x.reshape(2, 3, -1), 2).reshape(x.shape) * x[0, :, :1], [(2, 6, 8)]),
    "column sums": Case(lambda x, y: (z := x * y, cb.sum(z, 0) / 3), [(3000, 24), (24,)]),
    "norm": Case(block, [(4, 9, 192), (4, 9, 192), (192,)], steps=2),  # The other counts the draw.
    "norm's gradient": Case(block_gradients, [(7, 41, 200), (7, 41, 200), (200,), (200,)]),
    "one row": Case(lambda x: cb.sum(x, 0) / cb.sum(x), [(1, 16)], steps=2),
    "named softmax": Case(lambda x, y: cb.log_softmax(x / 8 + y, -1).half(), [(2, 6, 32), (32,)]),
    "mask": Case(causal, [(2, 40, 40)]),
}
MOVEMENT = {
    "cat": Case(lambda a, b: cb.relu(cb.cat([a, cb.tanh(b)], 1)), [(2, 3, 8), (2, 5, 8)]),
    "stack": Case(lambda a, b: cb.stack([a, b], -1) * 2, [(4, 6), (4, 6)]),
    "rotate halves": Case(rotate_halves, [(2, 3, 5, 16), (5, 16), (5, 16)], dtype=cb.float16),
    "roll": Case(lambda x: cb.roll(cb.sin(x), (1, 2), (0, 1)) + x, [(5, 8)]),
    "repeat": Case(lambda x, y: cb.tile(x, (2, 3)) + y, [(3, 4), (6, 12)]),
    "slices": Case(lambda x: (y := cb.sin(x))[:, :4] * y[:, 4:], [(3, 8)]),
    "upsampling": Case(lambda x, y: cb.interpolate(x, scale_factor=2) + y, [(1, 2, 3, 4), (1, 2, 6, 8)]),
    "arange": Case(lambda x: x * cb.arange(50, 2, -2, device=x.device).reshape(4, 6).T, [(6, 4)]),
    "triangle": Case(lambda x: cb.tril(x, 1) + 1, [(2, 40, 40)]),
    **{
        f"{mode} padding": Case(lambda x, mode=mode: cb.exp(cb.pad(-x, (1, 2, 2, 1), mode)), [(1, 2, 4, 8)])
        for mode in ("constant", "reflect", "replicate", "circular")
    },
}
MANY_ARRAYS = {
    "casts": Case(lambda *arrays: [x.bfloat16() for x in arrays], RAGGED * 3),
    "transposes": Case(lambda *arrays: [x.T.contiguous() for x in arrays], [(3, 5), (600, 500), (8, 8)]),
    "norms": Case(gradient_norms, RAGGED),
    "constant terms": Case(
        lambda *arrays: [cb.sum(cb.ones_like(x)) for x in arrays], [(2000,), (3000,)], steps=2
    ),
    "greatest": Case(lambda *arrays: [cb.amax(abs(x)) + 1 for x in arrays], RAGGED, dtype=cb.float16),
}
CASES = REDUCTIONS | MOVEMENT | MANY_ARRAYS
