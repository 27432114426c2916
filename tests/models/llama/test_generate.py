"""Generating: the cache, the graphs and sampling."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import cobia as cb
from cobia.models.llama import sampling
from cobia.models.llama.sampling import check_sampling, choose
from cobia.models.llama.transformer import Transformer
from tests.compiler.tools import steps_of
from tests.models.checkpoints import edit_json, write_llama


def prompt_of(length):
    return np.random.default_rng(length).integers(260, size=length).tolist()


def assert_as_uncached(model, prompt, tokens):
    assert tokens == model(np.array([prompt + tokens]))[0, len(prompt) - 1 : -1].argmax(-1).tolist()


def test_the_cache_gives_what_whole_sequences_do(model):
    # Round the edges of chunks and of the cache. A short prompt then finds what a long one left behind.
    for length in (1, 2, 33, 34, 506, 507, 512, 513, 514, 700, 1664, 1665, 5):
        tokens = list(model.generate(prompt_of(length), 6))
        assert len(tokens) == 6
        assert_as_uncached(model, prompt_of(length), tokens)


def test_padding_and_earlier_prompts_reach_no_token(overflowing, tiny_llama):
    clean = cb.models.load(tiny_llama[0], overflowing.device, cb.float16)
    for prompt in ([5, 6], [5, 6, 7, 8, 9]):
        assert list(overflowing.generate(prompt, 3)) == list(clean.generate(prompt, 3))
        list(overflowing.generate([0] * 20, 2))  # This leaves NaN in the cache.


def test_padding_on_the_right_reaches_no_logit(overflowing):
    logits = overflowing(np.array([[5, 6, 7, 0, 0], [5, 6, 7, 8, 9], [5, 0, 7, 8, 9]]))
    assert np.isfinite(logits[1]).all() and np.isnan(logits[2, 1:]).all()
    np.testing.assert_allclose(logits[0, :3], logits[1, :3], atol=0.01)


def test_new_lengths_and_settings_trace_nothing(tiny_llama, monkeypatch):
    traced, extend = [], Transformer.extend

    def spy(self, cache, ids, positions):
        traced.append(ids.shape[1])
        return extend(self, cache, ids, positions)

    monkeypatch.setattr(Transformer, "extend", spy)
    model = cb.models.load(tiny_llama[0], "cpu")
    for length in range(3, 30, 5):
        assert len(list(model.generate(prompt_of(length), length, length / 10, 40, length / 50))) == length
    assert traced == [32, 1]


def test_generators_that_are_alive_at_once(tiny_llama, device):
    model = cb.models.load(tiny_llama[0], device)
    prompts = prompt_of(4), prompt_of(9)
    alone = [tuple(model.generate(prompt, 4)) for prompt in prompts]
    abandoned = model.generate(prompt_of(3), 4)
    next(abandoned)
    abandoned.close()
    in_turns = zip(*(model.generate(prompt, 4) for prompt in prompts), strict=True)
    assert list(zip(*in_turns, strict=True)) == alone
    assert_as_uncached(model, prompts[0], list(alone[0]))


def test_threads(model):
    prompts = [prompt_of(length) for length in range(2, 8)]
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda prompt: list(model.generate(prompt, 8)), prompts))
    for prompt, tokens in zip(prompts, texts, strict=True):
        assert_as_uncached(model, prompt, tokens)


def test_end_tokens(llama_folder, model):
    tokens = list(model.generate([1, 2], 5))
    assert len(set(tokens)) == 5
    edit_json(llama_folder / "config.json", eos_token_id=tokens[1])
    edit_json(llama_folder / "generation_config.json", eos_token_id=[tokens[4], tokens[3]])
    ending = cb.models.load(llama_folder, "cpu")
    assert list(ending.generate([1, 2], 5)) == tokens[:3]
    assert list(ending.generate([1, 2], 5, end_tokens=())) == tokens
    (llama_folder / "generation_config.json").unlink()
    assert list(cb.models.load(llama_folder, "cpu").generate([1, 2], 5)) == tokens[:1]
    assert list(model.generate([1, 2], 0)) == []


def expected_shares(logits, temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(float(temperature))(None, torch.tensor([logits], dtype=torch.float32))
    scores = TopKLogitsWarper(top_k or len(logits))(None, scores)
    return TopPLogitsWarper(1.0 if top_p is None else top_p)(None, scores).softmax(-1)[0].numpy()


def drawn_shares(logits, settings, device, draws):
    rule, *settings = check_sampling(*settings, vocabulary=len(logits))
    cb.manual_seed(0)
    rows = cb.asarray(logits, cb.float32, device).expand(draws, len(logits))
    uniforms = cb.rand((draws, 1), dtype=cb.float64, device=device)
    tokens = choose(rows, rule, *cb.asarray(settings, cb.float64, device), uniforms).numpy()
    return np.bincount(tokens[:, 0], minlength=len(logits)) / draws


@pytest.mark.parametrize(
    "settings", [(0.7, None, None), (2, 5, None), (1, None, 0.8), (1.5, 6, 0.7)], ids=str
)
def test_draws_follow_transformers_distribution(device, settings):
    logits, draws = np.random.default_rng(0).standard_normal(12, np.float32).tolist(), 1000
    expected, shares = expected_shares(logits, *settings), drawn_shares(logits, settings, device, draws)
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / draws)).all()


@pytest.mark.parametrize(
    ("logits", "settings", "kept"),
    [
        ([0, 0, 0, 0], (1, None, 0.5), [0, 1]),
        ([0, 0, 0, 0], (1, None, 0.25), [0]),
        ([0, 0, 0, 0], (1, None, 0.51), [0, 1, 2]),
        ([0, 0, 0, 0], (1, 0, 1), [0, 1, 2, 3]),
        ([0, 1, 1, 0], (1, None, 0), [1]),
        ([0, 1, 1, 0], (1, 1, None), [1, 2]),
        ([1, 0, 2, 1], (1, 2, None), [0, 2, 3]),
        ([1, 1, 1, 1], (1, 2, 0.75), [0, 1, 2]),
        ([1, -np.inf, 1, -np.inf], (1, 3, 0.9), [0, 2]),
    ],
    ids=str,
)
def test_ties_at_a_boundary(device, logits, settings, kept):
    assert np.count_nonzero(expected_shares(logits, *settings)) == len(kept)
    assert np.flatnonzero(drawn_shares(logits, settings, device, 64)).tolist() == kept


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 0.9), (0.3, 0.999), (1e3, 0.3), (2, 1e-9)])
def test_top_p_alone_keeps_what_a_sort_would(device, temperature, top_p):
    logits = np.random.default_rng(0).standard_normal((3, 1500), np.float32) * 3
    logits[1], logits[2, ::2] = logits[1].round(), -np.inf
    scores = cb.asarray(logits / np.float32(temperature), device=device)
    most, probabilities = cb.asarray(1 - top_p, cb.float32, device), cb.softmax(scores, -1)
    nucleus = cb.compile(sampling._unsorted_nucleus)
    with cb.options(tune=False):
        kept = nucleus(scores, probabilities, most).numpy() > 0
        assert not [
            op for op in steps_of(nucleus, scores, probabilities, most) if "Top" in op or "Sort" in op
        ]
    counts = TopPLogitsWarper(top_p)(None, torch.tensor(scores.numpy())).isfinite().sum(-1)
    for row, count, found in zip(logits, counts, kept, strict=True):
        assert np.flatnonzero(found).tolist() == sorted(np.argsort(-row, kind="stable")[:count])


@pytest.mark.parametrize("count", [5, 10, 20])
def test_top_p_rounds_as_in_transformers(count):
    for kept in range(1, count):
        logits, settings = [0] * count, (1, None, kept / count)
        expected = np.count_nonzero(expected_shares(logits, *settings))
        assert np.count_nonzero(drawn_shares(logits, settings, "cpu", 400)) == expected


def test_each_step_draws_anew_and_a_seed_repeats_it(tiny_llama, device):
    model = cb.models.load(tiny_llama[0], device)

    def drawn(seed):
        cb.manual_seed(seed)
        return list(model.generate([1], 8, temperature=1e6))  # So hot that only the draw counts.

    first = drawn(1)
    assert len(set(first)) > 5
    assert drawn(1) == first != drawn(2)


@pytest.mark.parametrize("settings", [(1e-30,), (1e-4,), (5, 1), (5, 999, 1e-60), (5, 3, 0)], ids=str)
def test_extreme_settings_take_the_best_token(model, settings):
    assert_as_uncached(model, [3, 4], list(model.generate([3, 4], 5, *settings)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([], 1), ValueError, "at least one token"),
        (([260], 1), IndexError, "260 is outside the vocabulary"),
        (([-(10**30)], 1), IndexError, "outside the vocabulary"),
        (([1.5], 1), TypeError, "must be an integer"),
        (([[1], [2]], 1), TypeError, "must be an integer"),
        (("Hello", 1), TypeError, "tokenizer"),
        (([1], -1), ValueError, "max_new_tokens"),
        (([1, 2], 2047), ValueError, "2 tokens and 2047 new ones do not fit.*2048"),
        (([1], 1, -1), ValueError, "temperature"),
        (([1], 1, float("nan")), ValueError, "temperature"),
        (([1], 1, "hot"), TypeError, "temperature"),
        (([1], 1, 1, -1), ValueError, "top_k"),
        (([1], 1, 1, None, -0.1), ValueError, "top_p"),
        (([1], 1, 1, None, 1.1), ValueError, "top_p"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_raise_at_the_call(model, arguments, error, message):
    with pytest.raises(error, match=message):
        model.generate(*arguments)


@pytest.mark.parametrize(("rows", "scheme"), [(1, None), (1, "int4"), (4, None), (4, "int8"), (32, "fp8")])
def test_a_layer_of_a_step_is_eight_launches(tmp_path, rows, scheme):
    def launches(layers):
        write_llama(tmp_path, num_hidden_layers=layers, hidden_size=64, intermediate_size=96)
        network = cb.models.load(tmp_path, "cuda", cb.bfloat16, quantize=scheme)._network
        ids = cb.zeros((rows, 1), dtype=cb.int64, device="cuda")
        with cb.options(tune=False):
            steps = cb.compile(partial(network.extend, network.new_cache(32, rows))).explain(ids, ids).steps
        assert not [step for step in steps if step[1].startswith(("apart", "unfused"))]
        return len(steps)

    assert launches(2) - launches(1) == 8
