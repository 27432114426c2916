"""Llama and its relatives against transformers on the same weights."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import cobia as cb
from tests.models.checkpoints import edit_json, real_llama, write_llama

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,  # Of the four frequencies one stays, one is blended, two slow.
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 100.0}
IDS = np.random.default_rng(0).integers(260, size=(2, 11))


def logits_of(reference, ids):
    with torch.no_grad():
        return reference(torch.as_tensor(ids)).logits.double().numpy()


def assert_greedy(reference, prompt, tokens, tolerance=0.0):
    """Each token is the reference's best after the ones before it, or within `tolerance` of it."""
    logits = logits_of(reference, [[*prompt, *tokens]])[0, len(prompt) - 1 : -1]
    assert (logits.max(-1) - logits[np.arange(len(tokens)), tokens]).max() <= tolerance


VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True, "num_key_value_heads": 4},
    "biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "num_key_value_heads": 1},
    "llama3": {"rope_parameters": LLAMA3 | {"rope_theta": 5000.0}, "rms_norm_eps": 0.01},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}},
    "mistral": {"model_type": "mistral", "sliding_window": 4},
    "no window": {"model_type": "mistral", "sliding_window": None},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "attention_bias": True},
    "yarn": {"model_type": "qwen3", "rope_parameters": YARN},
    "yarn's options": {"rope_parameters": YARN | {"beta_fast": 20, "beta_slow": 2, "truncate": False}},
    "yarn's mscale": {"rope_parameters": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}},
    "yarn's attention factor": {"rope_parameters": YARN | {"attention_factor": 1.5}},
}


@pytest.mark.parametrize(
    ("variant", "where"),
    [*((name, "cpu") for name in VARIANTS), ("mistral", "cuda"), ("qwen2", "cuda"), ("qwen3", "cuda")],
)
def test_matches_transformers(tmp_path, variant, where):
    reference = write_llama(tmp_path, **VARIANTS[variant])
    model = cb.models.load(tmp_path, where)
    np.testing.assert_allclose(model(IDS), logits_of(reference, IDS), rtol=0, atol=1e-4)
    with cb.options(tune=False):
        tokens = list(model.generate(IDS[0], 6))
    assert len(tokens) == 6
    assert_greedy(reference, IDS[0], tokens)


def test_yarn_lengthens_the_context(tmp_path):
    """As Qwen's model cards turn it on."""
    reference = write_llama(tmp_path, max_position_embeddings=512, rope_parameters=YARN)
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=YARN["rope_theta"])
    edit_json(tmp_path / "config.json", rope_scaling={"type": "yarn", "factor": 4.0})
    model, prompt = cb.models.load(tmp_path, "cpu"), np.resize(IDS, 600)
    assert model.context_length == 2048
    assert_greedy(reference, prompt, list(model.generate(prompt, 3)))


def rounding_of(folder, dtype, reference, ids):
    """The largest error of transformers' own logits in `dtype`."""
    rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    return np.abs(logits_of(rounded, ids) - logits_of(reference, ids)).max()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_round_about_as_in_transformers(tiny_llama, dtype):
    folder, reference = tiny_llama
    model, tolerance = cb.models.load(folder, "cpu", dtype), 2 * rounding_of(folder, dtype, reference, IDS)
    np.testing.assert_allclose(model(IDS), logits_of(reference, IDS), rtol=0, atol=tolerance)
    assert model(cb.asarray(IDS, cb.int32)).dtype is getattr(cb, dtype)
    assert_greedy(reference, IDS[0], list(model.generate(IDS[0], 6)), tolerance)


def test_it_can_be_compiled(tiny_llama):
    model = cb.models.load(tiny_llama[0], "cpu")
    np.testing.assert_allclose(cb.compile(model, freeze=True)(cb.asarray(IDS)).numpy(), model(IDS), atol=1e-5)


@pytest.mark.gpu
def test_a_larger_model_in_bfloat16(tmp_path):
    sizes = {"vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}
    reference = write_llama(tmp_path, **sizes)
    model = cb.models.load(tmp_path, "cuda", cb.bfloat16)
    ids = np.random.default_rng(0).integers(8192, size=(1, 500))
    tolerance = 2 * rounding_of(tmp_path, "bfloat16", reference, ids)
    np.testing.assert_allclose(model(ids), logits_of(reference, ids), rtol=0, atol=tolerance)
    assert_greedy(reference, ids[0], list(model.generate(ids, 40)), tolerance)
    drawn = list(model.generate(ids, 40, temperature=1, top_k=20, top_p=0.9))
    logits = logits_of(reference, [[*ids[0], *drawn]])[0, 499:-1]
    ranks = (logits > logits[np.arange(40), drawn, None] + tolerance).sum(-1)
    assert 0 < ranks.max() < 20


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_smollm2(where):
    folder = real_llama()
    model = cb.models.load(folder, where, cb.float32)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "Name three colours, in French: é, 漢, 🙂."}]
    prompt = model.tokenizer.chat(chat)
    assert prompt == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    # Logits reach 41, where float32 leaves transformers itself 1e-4 from the exact ones. Float64 is below.
    logits = logits_of(reference, [prompt])
    assert np.abs(model(np.array([prompt])) - logits).max() < 1e-5 * np.abs(logits).max()
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[
        0, len(prompt) :
    ]
    text = "".join(model.tokenizer.stream(model.generate(prompt, 20)))
    assert text == tokenizer.decode(expected, skip_special_tokens=True)


def test_smollm2_in_float64():
    model = cb.models.load(real_llama(), "cpu", cb.float64)
    reference = AutoModelForCausalLM.from_pretrained(real_llama(), dtype=torch.float64)
    ids = np.array([model.tokenizer.encode("The quick brown fox jumps over the lazy dog")])
    np.testing.assert_allclose(model(ids), logits_of(reference, ids), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "spellings",
    [
        [{"rope_theta": 500}, {"rope_parameters": {"rope_theta": 500.0}, "rope_theta": 7}],
        [
            {"rope_parameters": LLAMA3 | {"rope_theta": 500}},
            {"rope_scaling": LLAMA3, "rope_theta": 500},
            {"rope_scaling": LLAMA3 | {"rope_type": None, "type": "llama3"}, "rope_theta": 500},
        ],
    ],
    ids=["theta", "llama3"],
)
def test_spellings_of_the_rotary_embedding(llama_folder, spellings):
    path = llama_folder / "config.json"
    config = json.loads(path.read_text()) | {"rope_parameters": None}
    results = []
    for spelling in [{}, *spellings]:
        path.write_text(json.dumps(config | spelling), encoding="utf-8-sig")
        results.append(cb.models.load(llama_folder, "cpu")(IDS))
    default, first, *others = results
    assert np.abs(first - default).max() > 0.01
    assert all(np.array_equal(first, other) for other in others)


def test_a_tied_head_may_be_absent_or_present(llama_folder):
    path = llama_folder / "model.safetensors"
    weights = load_file(path)
    untied = cb.models.load(llama_folder, "cpu")(IDS)
    edit_json(llama_folder / "config.json", tie_word_embeddings=True)
    np.testing.assert_array_equal(cb.models.load(llama_folder, "cpu")(IDS), untied)  # The head differs.

    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].copy()}, path)
    present = cb.models.load(llama_folder, "cpu")(IDS)
    del weights["lm_head.weight"]
    save_file(weights, path)
    np.testing.assert_array_equal(cb.models.load(llama_folder, "cpu")(IDS), present)

    edit_json(llama_folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(cb.Error, match=r"no weight lm_head\.weight"):
        cb.models.load(llama_folder, "cpu")


@pytest.mark.parametrize(
    "rename",
    [lambda name: name.replace("model.embed_tokens", "lm_head"), lambda name: name.removeprefix("model.")],
    ids=["only the head", "no prefix"],
)
def test_other_names_of_tied_weights(tmp_path, rename):
    reference, path = write_llama(tmp_path, tie_word_embeddings=True), tmp_path / "model.safetensors"
    save_file({rename(name): array.copy() for name, array in load_file(path).items()}, path)
    np.testing.assert_allclose(cb.models.load(tmp_path, "cpu")(IDS), logits_of(reference, IDS), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2}}, "rope_type must be one of.*longrope"),
        ({"rope_scaling": YARN | {"beta_fast": -1}}, "beta_fast must be a positive number"),
        ({"rope_scaling": YARN | {"attention_factor": 1e200}}, "attention_factor must be at most"),
        ({"model_type": "qwen3", "head_dim": 8}, r"no weight.*q_norm"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "type must be one of.*dynamic"),
        ({"rope_scaling": {"factor": 2}}, "factor is not supported"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"rope_scaling": LLAMA3 | {"factor": None}}, "factor must be a positive number"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "must be below"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta must be"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor must be 1"),
        ({"quantization_config": {"bits": 4}}, "quant_method must be one of.*missing"),
        ({"hidden_act": "gelu"}, "hidden_act must be"),
        ({"sliding_window": 4}, "sliding_window must be null"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window must be false"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types must be"),
        ({"num_key_value_heads": 3}, "cannot share 3"),
        ({"head_dim": 7}, "must be even"),
        ({"num_hidden_layers": 1}, r"does not use.*layers\.1"),
        ({"num_hidden_layers": 1000}, r"no weight model\.layers\.2"),
        ({"attention_bias": True}, r"no weight.*q_proj\.bias"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be"),
    ],
    ids=str,
)
def test_a_config_that_is_not_honoured(llama_folder, change, message):
    edit_json(llama_folder / "config.json", **change)
    with pytest.raises(cb.Error, match=message):
        cb.models.load(llama_folder, "cpu")


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (np.array([[1, 260]]), IndexError, "260 is outside the vocabulary"),
        (np.array([[-1]]), IndexError, "-1 is outside"),
        (np.array([1, 2]), ValueError, r"\(B, T\)"),
        (np.ones((1, 2)), TypeError, "integers"),
        (np.ones((1, 2049), int), ValueError, "context of 2048"),
        ("Hello", TypeError, "got str"),
    ],
    ids=["high", "negative", "flat", "floats", "long", "text"],
)
def test_bad_ids(tiny_llama, ids, error, message):
    with pytest.raises(error, match=message):
        cb.models.load(tiny_llama[0], "cpu")(ids)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_no_ids(tiny_llama, shape):
    assert cb.models.load(tiny_llama[0], "cpu")(np.zeros(shape, int)).shape == (*shape, 260)
