"""Dropout in attention. The CPU reveals the mask, and every candidate must then agree with PyTorch on it."""

import math
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd.graph import save_on_cpu
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cobia as cb
from cobia.core.backend import backend_for
from cobia.cuda.plan import commands, kernel
from cobia.ops.attention import Attention, AttentionBackward
from tests.cuda.tools import CUDA, problem_of, rows
from tests.ops.candidates import on_every_candidate
from tests.ops.records import array
from tests.ops.table.attention import ADDED, CACHED, CAUSAL, RECORDS, SAMPLES, attend, lengths, reference
from tests.ops.test_attention import attention, both_kernels, floats, random, tensors
from tests.ops.test_attention_heads import HEADS, SIZE, module_of
from tests.ops.test_gradients import Backward
from tests.ops.trial import Trial

SEED = 2**63 + 2**40 + 5  # Both of the key's words count.


def seeded(function):
    def run(*args, **kwargs):
        cb.manual_seed(SEED)
        return function(*args, **kwargs)

    return run


def next_factors(shape, p):
    """What the CPU's next draw multiplies probabilities of this shape by."""
    *rows, keys = shape
    return attention(np.zeros((*rows, 1)), np.zeros((keys, 1)), np.eye(keys), dropout_p=p) * keys


def dropped_reference(query, key, value, *args, dropout_p, **options):
    identity = torch.eye(key.shape[-2], dtype=torch.float64).expand(*value.shape[:-1], -1)
    weights = reference(query, key, identity, *args, **options)
    if options.get("enable_gqa"):
        value = value.repeat_interleave(weights.shape[-3] // value.shape[-3], -3)
    kept = torch.from_numpy(seeded(next_factors)(weights.shape, dropout_p) != 0)
    return weights * kept / (1 - round(dropout_p * 2**16) / 2**16) @ value


def magnitude(query, key, value, *args, **options):
    return dropped_reference(query, key, value.abs(), *args, **options)


RECORD = replace(
    RECORDS[0],
    reference=dropped_reference,
    terms=magnitude,
    gradient_terms=partial(RECORDS[0].gradient_terms, attention=dropped_reference),
)


def check(sample, dtype, device, p=0.3):
    """The result and all gradients, on every candidate."""
    trial = Trial(RECORD, replace(sample, kwargs=sample.kwargs | {"dropout_p": p}), dtype, device)
    operands = trial.operands()
    (expected,) = trial.expect(operands)
    cb.manual_seed(SEED)
    backward = Backward(trial, operands)

    def both():
        result, pullback = seeded(cb.vjp)(backward.function, *backward.primals)
        expected.check(result)
        backward.compare(pullback(backward.cotangent.tensor))

    with trial.named():
        on_every_candidate(device, both)


# The forms share their kernels, which the emulator is slow to compile.
FORMS = {
    "plain": attend(2, (2, 2), (70, 75), 16),
    "causal, grouped": attend(1, (6, 2), (45, 45), 16, **CAUSAL),
    "window": attend(1, (2, 1), (100, 141), 16, **CACHED, window=21),
    "split keys": attend(1, (3, 1), (13, 603), 16),
}
MASKED = attend(2, (4, 2), (3, 203), 16, attn_mask=array(4, 3, 203, fill=ADDED), key_lengths=lengths(197, 66))


@both_kernels
@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients(form, dtype, device):
    check(FORMS[form], dtype, device)


@both_kernels
def test_decoding_with_a_mask_and_lengths(dtype, device):
    check(MASKED, dtype, device)


@pytest.mark.gpu
def test_64_bit_indices(monkeypatch):
    monkeypatch.setattr(kernel, "NARROW_LIMIT", 0)
    check(FORMS["window"], cb.bfloat16, "cuda")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_the_samples_of_the_table(sample, device):
    for dtype in RECORD.dtypes_of(sample, all_that_apply=False):
        check(sample, dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sample", "dtype"),
    [
        (attend(2, (8, 8), (600, 600), 64, **CAUSAL), cb.bfloat16),
        (attend(1, (8, 2), (300, 517), 128, **CACHED, window=203), cb.float16),
        (attend(1, (2, 2), (130, 259), 256), cb.bfloat16),
        (attend(1, (32, 8), (1, 4099), 128), cb.bfloat16),
    ],
    ids=str,
)
def test_large_heads_and_many_blocks(sample, dtype):
    check(sample, dtype, "cuda", p=0.1)


def test_the_cpu_takes_the_queries_in_blocks():
    check(attend(1, (1, 1), (1100, 1003), 4, **CAUSAL, window=333), cb.float64, "cpu")


@both_kernels
def test_every_candidate_draws_the_mask_of_the_cpu(dtype, device):
    """Each call reveals 16 of the keys. The count of draws needs both of its words."""
    state = seeded(cb.get_rng_state)().numpy().copy()
    state[[16, 20]] = 3, 1
    cb.set_rng_state(state)
    wanted = next_factors((2, 6, 23, 80), 0.5) != 0
    q, k = tensors(device, dtype, np.zeros((2, 6, 23, 16)), np.zeros((2, 2, 80, 16)))

    def reveal():
        for first in range(0, 80, 16):
            (v,) = tensors(device, dtype, np.zeros(k.shape) + np.eye(80, 16, -first))
            cb.set_rng_state(state, device)
            result = cb.vjp(partial(attention, dropout_p=0.5, enable_gqa=True), q, k, v)[0]
            np.testing.assert_array_equal(floats(result) != 0, wanted[..., first : first + 16])

    on_every_candidate(device, reveal)


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_the_rate_and_the_scale(p):
    factors = seeded(next_factors)((4, 4, 256, 250), p)
    rate = 1 - round(p * 2**16) / 2**16
    assert abs((factors != 0).mean() - rate) < 4 * math.sqrt(rate * (1 - rate) / factors.size)
    np.testing.assert_allclose(factors[factors != 0], 1 / rate, 1e-14)


def test_batch_entries_heads_rows_keys_and_draws_are_independent():
    cb.manual_seed(SEED)
    kept = np.array([next_factors((3, 4, 40, 67), 0.5) != 0 for _ in range(2)])
    assert len(np.unique(kept.reshape(-1, 67), axis=0)) == kept.size // 67
    for axis, size in enumerate(kept.shape):
        along = np.moveaxis(kept, axis, 0)
        for step in range(1, size):
            same = along[step:] == along[:-step]
            assert abs(same.mean() - 0.5) < 2.5 / math.sqrt(same.size), (axis, step)


def operands_on(device, dtype=cb.float32):
    """Query, key, value and a cotangent."""
    return tensors(device, dtype, *random(4, 2, 2, 40, 16))


def with_gradients(q, k, v, dout, **options):
    result, pullback = cb.vjp(partial(attention, **options), q, k, v)
    cb.rand(1, device=q.device)  # It moves the state on before the pullback runs.
    return result, *pullback(dout)


@both_kernels
def test_all_is_dropped_at_one(dtype, device):
    assert not any(floats(each).any() for each in with_gradients(*operands_on(device, dtype), dropout_p=1))


def test_zero_draws_nothing():
    x, before = random(3, 8), cb.get_rng_state().tolist()
    assert np.array_equal(attention(x, x, x, dropout_p=0), attention(x, x, x))
    assert cb.get_rng_state().tolist() == before


@pytest.mark.parametrize("freeze", [False, True])
def test_each_call_draws_anew_and_a_seed_repeats_them(freeze, device):
    operands = operands_on(device)

    def function():
        return [*with_gradients(*operands, dropout_p=0.5), *with_gradients(*operands, dropout_p=0.5)]

    @seeded
    def three_calls(function):
        return np.array([[each.numpy() for each in function()] for _ in range(3)])

    with cb.options(tune=False):
        compiled, eager = cb.compile(function, freeze=freeze), three_calls(function)
        for each in (function, compiled, compiled):
            np.testing.assert_array_equal(three_calls(each), eager)
    assert len(np.unique(eager.reshape(24, -1), axis=0)) == 24


def test_a_plain_call_draws_as_one_with_a_gradient_does(device):
    q, k, v, dout = operands_on(device)
    out = cb.empty_like(q)
    with cb.options(tune=False):
        wanted = seeded(with_gradients)(q, k, v, dout, dropout_p=0.5)[0].numpy()
        for _ in range(3):  # Repeats could take a fast path.
            assert seeded(attention)(q, k, v, None, 0.5, out=out) is out
            np.testing.assert_array_equal(out.numpy(), wanted)
            assert not np.array_equal(attention(q, k, v, None, 0.5, out=out).numpy(), wanted)


def offloaded(function, *arrays):
    with save_on_cpu():
        return function(*arrays)


CHECKPOINTS = {f"reentrant={each}": partial(checkpoint, use_reentrant=each) for each in (False, True)}
WAYS = {"plain": lambda function, *arrays: function(*arrays), "offloaded": offloaded, **CHECKPOINTS}


def leaves_on(device):
    return [torch.tensor(x, dtype=torch.float64, device=device).requires_grad_() for x in random(3, 2, 9, 8)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_pytorch_autograd(way, compiled, device):
    function = partial(attention, dropout_p=0.3, is_causal=True)
    ours, theirs = leaves_on(device), leaves_on("cpu")
    result = WAYS[way](seeded(cb.compile(function) if compiled else function), *ours)
    wanted = dropped_reference(*theirs, **function.keywords)
    for each in (result, wanted):
        each.square().sum().backward()
    assert_close([result, *(x.grad for x in ours)], [wanted, *(x.grad for x in theirs)], check_device=False)


@pytest.mark.parametrize("way", CHECKPOINTS)
def test_a_checkpoint_that_would_draw_another_mask_raises(way):
    result = CHECKPOINTS[way](partial(attention, dropout_p=0.3), *leaves_on("cpu"))
    with pytest.raises(cb.Error, match="cannot repeat"):
        result.sum().backward()


def test_multi_head_attention():
    x, (module, weights) = random(2, 5, SIZE).astype(np.float64), module_of(batch_first=True)
    with torch.no_grad():
        probabilities = module(*[torch.from_numpy(x)] * 3, average_attn_weights=False)[1].numpy()
    values = (x @ weights["in_proj_weight"].T + weights["in_proj_bias"])[..., 2 * SIZE :]
    dropped = probabilities * seeded(next_factors)(probabilities.shape, 0.25)
    mixed = np.einsum("nhls,nshd->nlhd", dropped, values.reshape(2, 5, HEADS, -1)).reshape(x.shape)
    result = seeded(cb.multi_head_attention)(x, x, x, weights, HEADS, batch_first=True, dropout_p=0.25)
    assert_close(result, mixed @ weights["out_proj.weight"].T + weights["out_proj.bias"])


def test_a_bad_call_raises_and_draws_nothing():
    x, before = random(3, SIZE).astype(np.float64), cb.get_rng_state().tolist()
    for p in (-0.1, 1.1, math.nan):
        with pytest.raises(ValueError, match=r"^scaled_dot_product_attention: dropout_p must be between"):
            attention(x, x, x, dropout_p=p)
        with pytest.raises(ValueError, match=r"^multi_head_attention: dropout_p must be between"):
            cb.multi_head_attention(x, x, x, module_of()[1], HEADS, dropout_p=p)
    with pytest.raises(TypeError, match="dropout_p must be a number"):
        attention(x, x, x, dropout_p="0.1")
    with pytest.raises(ValueError, match="the same length"):
        attention(x, x, x[:2], dropout_p=0.1)
    assert cb.get_rng_state().tolist() == before


def test_explain_says_why_cudnn_refuses():
    explanation = cb.explain(partial(with_gradients, dropout_p=0.1), *operands_on("cuda", cb.bfloat16))
    assert str(explanation).count("its dropout would draw other random numbers") == 2, explanation


def test_a_new_rate_compiles_nothing_and_no_mask_is_stored(monkeypatch):
    sources, load = set(), commands.load_kernel
    monkeypatch.setattr(commands, "load_kernel", lambda *args: sources.add(args[1]) or load(*args))
    x, state = rows(1, 64, 1024, 16), rows(2, dtype=cb.int64)  # So many heads that no GPU splits the keys.
    for p in (0.1, 0.2, 1.0):
        forward = problem_of(Attention(0.1, statistics=True, dropout_p=p), x, x, x, state)
        reverse = problem_of(AttentionBackward(forward.op), *forward.operands, x)
        assert [backend_for(CUDA).plan(each).workspace for each in (forward, reverse)] == [0, 64 * 1024 * 4]
    assert len(sources) == 3


def test_the_cpu_never_holds_the_whole_mask():
    x = cb.asarray(random(8192, 4))
    tracemalloc.start()
    with_gradients(x, x, x, x, dropout_p=0.1, **CAUSAL)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8192 * 8192 / 2
