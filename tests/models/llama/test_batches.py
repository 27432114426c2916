"""Many prompts at once, and seeds."""

import numpy as np
import pytest

import cobia as cb
from cobia.models.llama.decoder import Decoder
from tests.models.llama.test_generate import assert_as_uncached, prompt_of

PROMPTS = [prompt_of(length) for length in (5, 1, 40, 130, 2, 33, 7)]
COUNTS = [3, 9, 0, 1, 6, 4, 5]


def by_prompt(pairs, count):
    pairs = list(pairs)
    return [[token for row, token in pairs if row == number] for number in range(count)]


@pytest.mark.parametrize("batch_size", [1, 3, 32])
def test_each_row_is_as_it_would_be_alone(model, batch_size):
    texts = by_prompt(model.generate_batch(PROMPTS, COUNTS, batch_size=batch_size), len(PROMPTS))
    assert [*map(len, texts)] == COUNTS
    for prompt, tokens in zip(PROMPTS, texts, strict=True):
        assert_as_uncached(model, prompt, tokens)


def test_a_finished_row_goes_to_a_waiting_prompt(model, monkeypatch):
    steps, step = [], Decoder.step
    monkeypatch.setattr(Decoder, "step", lambda *arguments: steps.append(step(*arguments)))
    rows = [row for row, _ in model.generate_batch([[1], [2], [3], [4]], [6, 2, 2, 2], batch_size=2)]
    assert rows == [0, 1, 0, 1, 0, 2, 0, 2, 0, 3, 0, 3]
    assert len(steps) == 5


def test_near_numbers_of_prompts_share_a_decoder(model):
    decoders = set()
    for count in (5, 7, 6):
        assert len(list(model.generate_batch(PROMPTS[:count], np.array(2)))) == 2 * count
        decoders.update(model._idle)
    assert len(decoders) == 1


def test_each_row_has_its_own_end(model):
    whole = by_prompt(model.generate_batch(PROMPTS, 6), len(PROMPTS))
    ends = {whole[0][0], whole[2][3], whole[5][5]}
    cut = [tokens[: next((at for at, x in enumerate(tokens) if x in ends), None)] for tokens in whole]
    assert by_prompt(model.generate_batch(PROMPTS, 6, end_tokens=ends, batch_size=2), len(PROMPTS)) == cut


def test_an_idle_row_stays_within_the_cache(model):
    prompts = [prompt_of(505), [1]]
    texts = by_prompt(model.generate_batch(prompts, [7, 40]), 2)
    for prompt, tokens in zip(prompts, texts, strict=True):
        assert_as_uncached(model, prompt, tokens)


@pytest.mark.parametrize("settings", [{}, {"top_k": 30}, {"top_p": 0.9}], ids=str)
def test_a_seed_repeats_a_text_in_any_row(tiny_llama, model, device, settings):
    seeds, settings = [7, 7, -1, 2**64 - 2], {"temperature": 2, **settings}
    prompts = [[1, 2], [1, 2], [1, 2], [3] * 9]
    alone = [
        list(model.generate(x, 5, seed=seed, **settings)) for x, seed in zip(prompts, seeds, strict=True)
    ]
    assert alone[0] == alone[1] != alone[2]
    with cb.options(tune=False):
        pairs = cb.models.load(tiny_llama[0], device).generate_batch(
            prompts, 5, seeds, batch_size=3, **settings
        )
        assert by_prompt(pairs, 4) == alone


def test_rows_without_seeds_differ_and_follow_manual_seed(model):
    def drawn(seed):
        cb.manual_seed(seed)
        return by_prompt(model.generate_batch([[1]] * 3, 6, [None, 5, None], temperature=1e6), 3)

    first, other = drawn(1), drawn(2)
    assert drawn(1) == first and first[0] != first[2]
    assert [a == b for a, b in zip(first, other, strict=True)] == [False, True, False]


def test_a_row_that_overflows_harms_no_other(overflowing):
    alone = list(overflowing.generate([5, 6, 7], 4))
    texts = by_prompt(overflowing.generate_batch([[0] * 9, [5, 6, 7], [5, 6, 7]], [2, 4, 4], batch_size=2), 3)
    assert texts[1:] == [alone, alone]


def test_arrays_of_prompts_and_none_at_all(model):
    ids = np.array([[1, 2, 3], [4, 5, 6]])
    assert list(model.generate_batch(ids, np.array([2, 2]))) == list(model.generate_batch(ids.tolist(), 2))
    assert list(model.generate_batch([], 2)) == list(model.generate_batch([[1]], 0)) == []


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([[1], []], 1), ValueError, "prompt 1: .*at least one token"),
        (([[1], [260]], 1), IndexError, "prompt 1: .*260 is outside"),
        (([1, 2], 1), TypeError, "prompt 0: .*sequence of token ids"),
        ((["Hello"], 1), TypeError, "tokenizer"),
        (("Hello", 1), TypeError, "prompts must be a sequence"),
        (([[1], [2]], [1]), ValueError, "2 prompts, but 1 max_new_tokens"),
        (([[1], [2]], [1, 2048]), ValueError, "prompt 1: .*do not fit"),
        (([[1]], 1, [1, 2]), ValueError, "1 prompts, but 2 seeds"),
        (([[1]], 1, 5), TypeError, "seeds must be a sequence"),
        (([[1]], 1, [2**64]), ValueError, "fit in 64 bits"),
        (([[1]], 1, [0.5]), TypeError, "seed must be an integer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_raise_at_the_call(model, arguments, error, message):
    with pytest.raises(error, match=message):
        model.generate_batch(*arguments)


def test_a_batch_has_a_row(model):
    with pytest.raises(ValueError, match="batch_size"):
        model.generate_batch([[1]], 1, batch_size=0)


def test_rows_that_an_abandoned_call_left_busy(model):
    abandoned = model.generate_batch([[1], [2], [3], prompt_of(509)], 3)
    next(abandoned)
    abandoned.close()
    for prompt, tokens in zip(PROMPTS[:3], by_prompt(model.generate_batch(PROMPTS[:3], 9), 3), strict=True):
        assert_as_uncached(model, prompt, tokens)
