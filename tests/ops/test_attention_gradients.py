"""What the table cannot say of attention's gradient: hard inputs, memory, and when cuDNN may take it."""

import tracemalloc

import numpy as np
import pytest

import cobia as cb
from cobia.core.backend import backend_for
from cobia.cuda.ops.attention import graphs
from cobia.cuda.plan import commands
from cobia.cuda.tuning.candidates import Refused, Task
from cobia.driver.context import get_context
from cobia.ops.attention import Attention, AttentionBackward
from tests.cuda.tools import CUDA, problem_of, rows
from tests.ops.candidates import on_every_candidate
from tests.ops.records import array, call
from tests.ops.table.attention import ADDED, CACHED, CAUSAL, RECORDS, SMALL, attend
from tests.ops.test_attention import attention, both_kernels, floats, random, tensors, three_keys
from tests.ops.test_gradients import Backward
from tests.ops.trial import Trial


def gradients(q, k, v, dout, *mask, **options):
    pullback = cb.vjp(lambda *operands: attention(*operands, *mask, **options), q, k, v)[1]
    return [floats(gradient) for gradient in pullback(dout)]


def backward_of(q, k, *, deterministic=False, **fields):
    op = Attention(0.1, grouped=True, statistics=True, **fields)
    out, statistics = op.infer(q, k, k)
    return problem_of(AttentionBackward(op), q, k, k, out, statistics, out, deterministic=deterministic)


@pytest.fixture
def cudnn_at_any_size(monkeypatch):
    monkeypatch.setattr(graphs, "_WORTH_A_RACE", 0)


@both_kernels
def test_a_masked_row_has_no_gradient(device, dtype):
    mask = cb.asarray(np.array([[True, True, False], [False, False, False]]), device=device)
    operands = *three_keys(device, dtype), *tensors(device, dtype, np.ones((2, 16)))

    def check():
        dq, dk, dv = gradients(*operands, mask)
        assert not dq.any() and not dk.any()
        np.testing.assert_allclose(dv, np.repeat([[0.5], [0.5], [0]], 16, 1), 1e-6)

    on_every_candidate(device, check)


@both_kernels
def test_the_lowest_number_is_a_score_and_not_a_mask(device, dtype):
    """The weights are then 1/2, which a log-sum-exp in one number would turn into 1."""
    dout, mask = tensors(device, dtype, np.ones((2, 16)), [[-3.3e38, -3.3e38, -np.inf], [-np.inf] * 3])

    def check():
        dv = gradients(*three_keys(device, dtype), dout, mask)[2]
        np.testing.assert_allclose(dv, np.repeat([[0.5], [0.5], [0]], 16, 1), 1e-6)

    on_every_candidate(device, check)


def check_very_negative_scores(device, length, causal):
    ones = np.ones((1, 1, length, 64))
    operands = tensors(device, cb.bfloat16, 4 * ones, -4 * ones, ones, ones)
    seen = np.tri(length) if causal else np.ones((length, length))
    shares = (seen / seen.sum(1, keepdims=True)).sum(0)

    def check():
        dq, dk, dv = gradients(*operands, is_causal=causal)
        assert not dq.any() and not dk.any()
        np.testing.assert_allclose(dv, shares[:, None] * ones, 2**-7)

    on_every_candidate(device, check)


def test_very_negative_scores(device):
    check_very_negative_scores(device, 192, causal=False)


@pytest.mark.gpu
@pytest.mark.usefixtures("cudnn_at_any_size")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [64, 96, 128, 192, 193, 200, 256, 384])
def test_very_negative_scores_with_cudnn_in_the_field(length, causal):
    check_very_negative_scores("cuda", length, causal)
    x = rows(1, 1, length, 64)
    names = [plan.name for plan in backend_for(CUDA).plans(backward_of(x, x, causal=causal))]
    is_safe = length % 128 == 0 or (length % 128 > 64 and get_context(0).capability == (9, 0))
    assert any(name.startswith("cuDNN") for name in names) == is_safe


@both_kernels
def test_what_lies_beyond_the_lengths_plays_no_part(device, dtype):
    q, k, v = random(2, 2, 9, 16), random(2, 1, 90, 16), random(2, 1, 90, 16)[..., ::-1].copy()
    clean = tensors(device, dtype, q, k, v, q)
    k[0, :, 5:] = v[0, :, 5:] = np.nan
    k[1, :, 65:] = v[1, :, 65:] = np.inf
    dirty = tensors(device, dtype, q, k, v, q)
    options = CACHED | {"key_lengths": cb.asarray(np.array([5, 65], np.int32), device=device)}

    def check():
        for actual, expected in zip(gradients(*dirty, **options), gradients(*clean, **options), strict=True):
            assert np.array_equal(actual, expected)

    on_every_candidate(device, check)


@pytest.mark.parametrize("dtype", [cb.float16, cb.float64], ids=str)
def test_a_float32_mask_on_other_operands(device, dtype):
    """Its gradient starts from the rounded result, and so is only as exact as the coarser dtype."""
    trial = Trial(RECORDS[0], call(*SMALL, array(5, fill=ADDED, dtype=cb.float32)), dtype, device)
    trial.check(trial.operands())
    backward = Backward(trial)
    *ordinary, by_mask = backward.pullback(backward.cotangent.tensor)
    assert by_mask.dtype is cb.float32
    backward.expected[3].dtype = coarser = min(dtype, cb.float32, key=lambda each: each.itemsize)
    backward.compare([*ordinary, by_mask.to(coarser)])


def test_the_cpu_never_holds_all_the_scores():
    x = random(4096, 8)
    tracemalloc.start()
    cb.vjp(lambda q, k, v: attention(q, k, v, **CAUSAL), x, x, x)[1](x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 4096 * 4 / 2


def test_a_new_length_compiles_nothing_and_the_workspace_is_linear(monkeypatch):
    sources, load = set(), commands.load_kernel
    monkeypatch.setattr(commands, "load_kernel", lambda *args: sources.add(args[1]) or load(*args))
    for length in range(1, 300, 7):
        x = rows(1, 2, length, 64)
        assert backend_for(CUDA).plan(backward_of(x, x)).workspace <= 2 * length * 4
    assert len(sources) == 3  # By rows, by keys, and both.


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@both_kernels
def test_more_matrices_than_a_grid_is_high(device, dtype):
    q, k = tensors(device, dtype, random(65537, 2, 16), random(65537, 3, 16))
    for whole, tail in zip(gradients(q, k, k, q), gradients(q[-9:], k[-9:], k[-9:], q[-9:]), strict=True):
        assert np.array_equal(whole[-9:], tail)


FORMS = {
    "plain": attend(2, (4, 4), (256, 384), 64),
    "causal": attend(1, (4, 4), (512, 512), 128, **CAUSAL),
    "grouped": attend(1, (8, 2), (256, 256), 64, **CAUSAL),
    "one key head": attend(2, (4, 1), (128, 256), 40, 96),
    "bottom right": attend(2, (4, 4), (256, 384), 64, **CACHED),
    "odd lengths": attend(2, (4, 4), (197, 333), 72),
    "half a tile of queries": attend(2, (4, 4), (192, 256), 64),
    "odd, causal and grouped": attend(1, (4, 2), (333, 333), 128, **CAUSAL),
    "window": attend(1, (4, 4), (384, 384), 64, **CAUSAL, window=100),
}


@pytest.mark.gpu
@pytest.mark.usefixtures("cudnn_at_any_size")
@pytest.mark.parametrize("form", FORMS)
def test_cudnn_is_a_working_candidate(form):
    """Forward and backward take turns together, so each side also reads the other's log-sum-exp."""
    if form.startswith(("odd", "half")) and get_context(0).capability != (9, 0):
        pytest.skip("cuDNN takes these lengths only on Hopper")
    dtype = cb.float16 if form == "plain" else cb.bfloat16
    backward = Backward(Trial(RECORDS[0], FORMS[form], dtype, "cuda"))

    def both():
        return cb.vjp(backward.function, *backward.primals)[1](backward.cotangent.tensor)

    backward.check()
    on_every_candidate("cuda", lambda: backward.compare(both()))
    explanation = cb.explain(both)
    assert any(v.name.startswith("cuDNN") and v.seconds for v in explanation.ops[-1][1]), explanation


@pytest.mark.gpu
def test_a_large_call_gets_cudnn_unless_it_must_be_deterministic():
    x, backend = rows(1, 16, 4096, 128), backend_for(CUDA)
    plan = backend.plan(backward_of(x, x, causal=True))
    assert plan.name.startswith("cuDNN") and not plan.deterministic
    assert backend.plan(backward_of(x, x, causal=True, deterministic=True)).name.startswith("attention")


@pytest.mark.parametrize(
    ("heads", "keys", "fields"),
    [(8, 384, {}), (2, 256, {"causal": True, "window": 9}), (8, 384, {"causal": True, "bottom_right": True})],
    ids=str,
)
def test_cudnn_accepts_the_graph(heads, keys, fields):
    problem = backward_of(rows(2, 256, 8, 64).permute((0, 2, 1, 3)), rows(2, heads, keys, 64), **fields)
    assert graphs.graph_of(problem).finalize(None).signature.operands == tuple(range(1, 12))


@pytest.mark.parametrize(
    ("queries", "keys", "fields", "reason"),
    [
        (4096, 4096 + 64, {}, "very negative scores"),
        (4096, 4096 + 1, {}, "very negative scores"),
        (2048, 4096, {"causal": True}, "seen by no query"),
        (2048, 4096, {"causal": True, "bottom_right": True, "window": 9}, "seen by no query"),
        (4096, 4096, {"deterministic": True}, "no fixed order"),
    ],
)
def test_cudnn_is_kept_from_what_it_may_get_wrong(queries, keys, fields, reason):
    problem = backward_of(rows(1, 32, queries, 128), rows(1, 32, keys, 128), **fields)
    with pytest.raises(Refused, match=reason):
        next(graphs.cudnn(Task(problem, get_context(0), None, thorough=True)))
