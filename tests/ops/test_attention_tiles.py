"""The kernels on tensor cores, forward and backward: masks by the tile, head sizes, and split work."""

import numpy as np
import pytest

import cobia as cb
from cobia.core.backend import backend_for
from cobia.cuda.ops.attention import kernels
from cobia.ops.attention import Attention, AttentionBackward
from tests.cuda.tools import CUDA, problem_of, rows
from tests.ops.layouts import Placed, plain
from tests.ops.records import array
from tests.ops.table.attention import CACHED, CAUSAL, RECORDS, attend, lengths
from tests.ops.test_attention import floats, tensors
from tests.ops.test_gradients import Backward
from tests.ops.trial import Trial

on_a_gpu = pytest.mark.gpu


def check(sample, dtype, wanted=None):
    trial = Trial(RECORDS[0], sample, dtype, "cuda")
    trial.check(trial.operands())
    Backward(trial, wanted=wanted).check()


def padding(*shape, dtype=None):
    """Of keys: some tiles are hidden at each end, some shown and some cut. The last entry sees nothing."""

    def fill(rng, shape, dtype):
        keys = np.arange(shape[-1])
        shown = np.broadcast_to((keys >= 70) & (keys < 200), shape).copy()
        shown[-1] = False
        shown[0, ..., 1:2, 3] = True  # One row, if there are several, keeps a tile from being skipped.
        return shown if dtype is cb.bool else np.where(shown, 0, -np.inf)

    return array(*shape, fill=fill, dtype=dtype)


@pytest.mark.parametrize(
    ("queries", "keys", "dtype"),
    [
        (1, 270, cb.bool),
        *[
            pytest.param(queries, keys, dtype, marks=on_a_gpu)
            for queries in (1, 40)
            for keys in (400, 403)
            for dtype in (cb.bool, cb.float32, None)
        ],
    ],
    ids=str,
)
def test_a_padding_mask(queries, keys, dtype):
    mask = padding(2, 1, queries, keys, dtype=dtype)
    check(attend(2, (1, 1), (max(queries, 17), keys), 16, attn_mask=mask), cb.float16, wanted=[0, 1, 2])


@on_a_gpu
@pytest.mark.parametrize("dtype", [cb.bfloat16, cb.float32], ids=str)
@pytest.mark.parametrize("queries", [1, 3, 150])
def test_the_gradient_of_a_padding_mask(queries, dtype):
    mask = padding(2, 1, min(queries, 3) if queries < 4 else 1, 400)
    check(attend(2, (4, 2), (queries, 400), 32, attn_mask=mask, **CACHED, window=290), dtype)


@on_a_gpu
@pytest.mark.parametrize("dtype", [cb.bfloat16, cb.float32], ids=str)
@pytest.mark.parametrize(
    "sizes", [(8, 8), (40, 40), (72, 24), (80, 80), (96, 96), (160, 160), (192, 128), (232, 256)]
)
def test_head_sizes(sizes, dtype):
    check(attend(2, (2, 2), (197, 150), *sizes, **CAUSAL), dtype)


@on_a_gpu
@pytest.mark.parametrize(
    "sample",
    [
        attend(2, (8, 8), (4096, 77), 40),
        attend(2, (8, 1), (300, 300), 160, **CACHED, key_lengths=lengths(290, 7)),
    ],
    ids=str,
)
def test_blocks_split_the_rows_where_the_keys_are_few(sample):
    check(sample, cb.float16)


@on_a_gpu
@pytest.mark.parametrize(("heads", "length"), [(2, 9), (16, 1024)])
def test_a_cotangent_in_another_layout(heads, length):
    backward = Backward(
        Trial(RECORDS[0], attend(1, (heads, heads), (length, length), 16), cb.float16, "cuda")
    )
    backward.cotangent = Placed(backward.cotangent.values, "cuda", plain)
    backward.check()


@on_a_gpu
@pytest.mark.parametrize("dtype", [cb.float16, cb.float32], ids=str)
@pytest.mark.parametrize(
    ("heads", "queries", "size"), [((8, 2), 1, 128), ((6, 2), 5, 72), ((2, 2), 1, 200), ((16, 2), 3, 64)]
)
def test_decoding_in_parts_of_which_some_are_empty(heads, queries, size, dtype):
    sample = attend(3, heads, (queries, 2100), size, **CACHED, key_lengths=lengths(2100, 0, 131))
    trial = Trial(RECORDS[0], sample, dtype, "cuda")
    trial.check(trial.operands())


@pytest.mark.parametrize("size", [1, 2**7, 2**40])
def test_a_huge_score_has_the_weight_one(size):
    q, k, v, dout = tensors("cuda", cb.bfloat16, *(np.full((1, 1, 16), value) for value in (size, 3, 5, 1)))
    out, pullback = cb.vjp(lambda v: cb.scaled_dot_product_attention(q, k, v, scale=0.3), v)
    assert (floats(out) == 5).all() and (floats(pullback(dout)[0]) == 1).all()


def test_float32_in_three_planes(monkeypatch):
    monkeypatch.setattr(kernels, "is_hopper", lambda m: True)
    check(attend(1, (4, 4), (40, 20), 8), cb.float32)


def test_a_short_gradient_is_one_launch():
    x, op = rows(64, 49, 3, 32).permute((0, 2, 1, 3)), Attention(0.1, statistics=True)
    problem = problem_of(AttentionBackward(op), x, x, x, *op.infer(x, x, x), rows(*x.shape))
    plan = backend_for(CUDA).plan(problem)
    assert (len(plan.commands), plan.workspace) == (1, 0)
