"""Language models that are quantised as they load, and checkpoints that are published so."""

import json
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import cobia as cb
from tests.models.checkpoints import edit_json, real_llama, write_llama, write_resnet
from tests.models.llama import makers
from tests.models.llama.test_llama import IDS, assert_greedy, logits_of

SIZES = {"hidden_size": 64, "intermediate_size": 96}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
INT8, FP8 = ({"num_bits": 8, "type": kind, "strategy": "channel"} for kind in ("int", "float"))


def compressed(weights, **others):
    return partial(makers.write_compressed_tensors, groups={"Linear": weights}, **others)


FORMATS = {
    "fp8": partial(makers.write_fp8, block=(16, 32)),
    "fp8 of some layers": partial(makers.write_fp8, block=(64, 32)),
    "fp8 by tensor": partial(makers.write_fp8, block=None),
    "awq": partial(makers.write_awq, group_size=32),
    "awq by row": partial(makers.write_awq, group_size=-1),
    "gptq": partial(makers.write_gptq, bits=4, group_size=32),
    "gptq symmetric": partial(makers.write_gptq, bits=4, group_size=-1, symmetric=True),
    "gptq reordered": partial(makers.write_gptq, bits=4, group_size=64, orders=1),
    "gptq in several orders": partial(makers.write_gptq, bits=4, group_size=32, orders=7),
    "gptq in 8 bits": partial(makers.write_gptq, bits=8, group_size=32),
    "compressed int4": compressed(INT4),
    "compressed int4 with zero points": compressed(INT4 | {"symmetric": False}),
    "compressed int8": compressed(INT8, ignore=()),
    "compressed int8 with zero points": compressed(INT8 | {"symmetric": False}),
    "compressed fp8": compressed(FP8),
    "compressed fp8 by tensor": compressed(FP8 | {"strategy": "tensor"}),
    "compressed fp8 by block": compressed(FP8 | {"strategy": "block", "block_structure": [16, 32]}),
    "compressed mixed": partial(
        makers.write_compressed_tensors, groups={"re:.*[qo]_proj": FP8, "re:.*(k|up|down)_proj": INT4}
    ),
}


def write(folder, name, **config):
    reference = write_llama(folder, **SIZES | config)
    FORMATS[name](folder, reference)
    return reference


def assert_matches(folder, reference, device="cpu"):
    model = cb.models.load(folder, device)
    np.testing.assert_allclose(model(IDS), logits_of(reference, IDS), rtol=0, atol=1e-4)
    with cb.options(tune=False):
        assert_greedy(reference, IDS[0], list(model.generate(IDS[0], 3)))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    changed = {name: change(name, x.clone()) for name, x in tensors.items()}
    save_file({name: x for name, x in changed.items() if x is not None}, folder / "model.safetensors")


def edit_quantization(folder, **changes):
    path = folder / "config.json"
    edit_json(path, quantization_config=json.loads(path.read_text())["quantization_config"] | changes)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_its_maker(tmp_path, name):
    plain = logits_of(write_llama(tmp_path, **SIZES), IDS)
    reference = write(tmp_path, name)
    assert 1e-3 < np.abs(logits_of(reference, IDS) - plain).max() < 3  # The maker did round, and no worse.
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("name", ["fp8", "awq", "gptq reordered", "compressed int4"])
def test_each_architecture(tmp_path, name, kind):
    assert_matches(tmp_path, write(tmp_path, name, model_type=kind, head_dim=16, tie_word_embeddings=True))


@pytest.mark.parametrize("name", ["awq", "gptq reordered", "fp8"])
def test_formats_on_a_gpu(tmp_path, name):
    assert_matches(tmp_path, write(tmp_path, name), "cuda")


def test_gptqs_second_format_and_a_zero_point_of_0(tmp_path):
    """GPTQModel converts between the two formats by adding to whole words."""
    reference = write(tmp_path, "gptq")

    def adding(number):
        return lambda name, x: x + number if name.endswith("qzeros") else x

    edit_tensors(tmp_path, adding(0x11111111))
    edit_quantization(tmp_path, checkpoint_format="gptq_v2")
    assert_matches(tmp_path, reference)
    edit_tensors(tmp_path, lambda name, x: x & ~0xF0 if name.endswith("qzeros") else x)
    expected = cb.models.load(tmp_path, "cpu")(IDS)
    edit_tensors(tmp_path, adding(-0x11111111))
    edit_quantization(tmp_path, checkpoint_format="gptq")
    np.testing.assert_array_equal(cb.models.load(tmp_path, "cpu")(IDS), expected)


def test_older_compressed_tensors(tmp_path):
    """They may reorder columns, or store a group of -1 for each, and zero points that are not packed."""
    reference, path = write(tmp_path, "compressed int4"), tmp_path / "model.safetensors"
    tensors, (down, up) = (
        load_file(path),
        (f"model.layers.0.mlp.{name}_proj.weight" for name in ("down", "up")),
    )
    tensors[f"{down}_scale"] = tensors[f"{down}_scale"].flip(1)
    tensors[f"{down}_g_idx"] = 2 - torch.arange(96, dtype=torch.int32) // 32
    tensors[f"{up}_g_idx"] = torch.full((64,), -1, dtype=torch.int32)
    tensors[f"{up}_zero_point"] = torch.zeros((96, 2), dtype=torch.int8)
    save_file(tensors, path)
    assert_matches(tmp_path, reference)


def group_of(**weights):
    return {"config_groups": {"group_0": {"weights": INT4 | weights}}}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("fp8", {"quant_method": "bitsandbytes"}, "quant_method must be one of.*bitsandbytes"),
        ("fp8", {"quant_method": None, "load_in_8bit": True}, "this is bitsandbytes"),
        ("fp8", {"fmt": "e5m2"}, "fmt must be.*e5m2"),
        ("fp8", {"scale_fmt": "ue8m0"}, "scale_fmt must be.*ue8m0"),
        ("fp8", {"weight_block_size": [32, 32]}, r"weight_scale_inv has shape \(4, 2\)"),
        ("fp8", {"weight_block_size": [0, 1]}, "two positive integers"),
        ("awq", {"version": "gemv"}, "version must be gemm.*gemv"),
        ("awq", {"group_size": 64}, "qzeros has shape"),
        ("gptq", {"bits": 3}, "bits must be 4 or 8, but is 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format must be.*marlin"),
        ("gptq", {"dynamic": {"+:.*": {"bits": 8}}}, "dynamic must be empty"),
        ("gptq", {"group_size": 0}, "group_size must be"),
        ("compressed int4", {"format": "nvfp4-pack-quantized"}, "format must be.*nvfp4"),
        ("compressed int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("compressed int4", {"transform_config": {"config_groups": {"u": {}}}}, "no rotations"),
        ("compressed int4", group_of(num_bits=2), "num_bits must be 4 or 8"),
        ("compressed int4", group_of(type="float"), "num_bits must be 8"),
        ("compressed int4", group_of(strategy="tensor_group"), "strategy must be.*tensor_group"),
        ("compressed int4", group_of(group_size=16), "fit none of the config_groups"),
        ("compressed int4", group_of(symmetric=False), "no weight .*weight_zero_point"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_scheme_is_refused_by_name(tmp_path, name, change, message):
    write(tmp_path, name)
    edit_quantization(tmp_path, **change)
    with pytest.raises(cb.Error, match=message):
        cb.models.load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        ("gptq reordered", "g_idx", lambda x: None, "no weight .*g_idx"),
        ("gptq", "g_idx", lambda x: x % 2 * 0, "does not put the columns in groups of 32"),
        ("gptq", "bias", lambda x: x + 1, "does not use its weight"),
        ("awq", "qweight", lambda x: x.long(), "must be stored as I32, but is I64"),
        ("fp8", "proj.weight", lambda x: (x.float() * torch.nan).to(x.dtype), "q_proj, the codes hold NaN"),
        ("fp8", "scale_inv", lambda x: None, "is stored as F8_E4M3"),
        ("fp8", "proj.weight", lambda x: x.float(), "must be stored as F8_E4M3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_tensors(tmp_path, name, suffix, change, message):
    write(tmp_path, name)
    edit_tensors(tmp_path, lambda name, x: change(x) if name.endswith(suffix) else x)
    with pytest.raises(cb.Error, match=message):
        cb.models.load(tmp_path, "cpu")


def test_a_config_that_does_not_say_it_is_quantised(tmp_path):
    write(tmp_path, "gptq")
    edit_json(tmp_path / "config.json", quantization_config=None)
    with pytest.raises(cb.Error, match=r"GPTQ or AWQ, but its config\.json has no quantization_config"):
        cb.models.load(tmp_path, "cpu")


def rounded(folder, scheme, **config):
    """The reference has the values that the scheme leaves, and a head of its own."""
    reference = write_llama(folder, **SIZES | config)
    for name, layer in reference.named_modules():
        if isinstance(layer, torch.nn.Linear):
            own = "int8" if (name, scheme) == ("lm_head", "int4") else scheme
            weight = cb.quantize_weight(layer.weight.float(), own).dequantize(cb.float64)
            layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return reference


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4"])
def test_quantising_at_load(tmp_path, scheme, tied):
    reference = rounded(tmp_path, scheme, model_type="qwen2", tie_word_embeddings=tied)
    model = cb.models.load(tmp_path, "cpu", quantize=scheme)
    np.testing.assert_allclose(model(IDS), logits_of(reference, IDS), rtol=0, atol=1e-4)
    assert_greedy(reference, IDS[0], list(model.generate(IDS[0], 4)))


def test_loading_never_holds_the_whole_model(tmp_path):
    reference = write_llama(tmp_path, hidden_size=128, intermediate_size=256, num_hidden_layers=16)
    before = cb.cuda.memory_stats()["allocated_bytes"]
    cb.cuda.reset_peak_memory_stats()
    cb.models.load(tmp_path, "cuda", cb.bfloat16, quantize="int4")
    assert cb.cuda.memory_stats()["peak_allocated_bytes"] - before < 0.5 * 2 * reference.num_parameters()


def test_what_cannot_be_quantised(tmp_path):
    with pytest.raises(ValueError, match="quantize: the scheme must be one of int8, fp8, int4, got 'nf4'"):
        cb.models.load("no/such-model", "cpu", quantize="nf4")
    write(tmp_path / "llama", "fp8")
    with pytest.raises(ValueError, match="is quantised already"):
        cb.models.load(tmp_path / "llama", "cpu", quantize="int8")
    write_resnet(tmp_path / "resnet")
    with pytest.raises(ValueError, match=r"only language models.*is a ResNet"):
        cb.models.load(tmp_path / "resnet", "cpu", quantize="int8")


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "int8", "fp8", "int4"])
def test_batches_of_a_larger_model_in_bfloat16(tmp_path, scheme):
    sizes = {"vocab_size": 4096, "hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16}
    reference = write_llama(tmp_path, "qwen3", **sizes)
    model = cb.models.load(tmp_path, "cuda", cb.bfloat16, quantize=scheme)
    for name, layer in reference.named_modules():
        if scheme and isinstance(layer, torch.nn.Linear):
            own = "int8" if (name, scheme) == ("lm_head", "int4") else scheme
            layer.weight.copy_(cb.quantize_weight(layer.weight.bfloat16().cuda(), own).dequantize())
    prompts = [np.random.default_rng(n).integers(4096, size=n).tolist() for n in (3, 40, 200, 1700, 9, 1, 33)]
    for rows in (1, 5):
        found = list(model.generate_batch(prompts, range(3, 10), batch_size=rows))
        for number, prompt in enumerate(prompts):
            assert_greedy(reference.float(), prompt, [token for at, token in found if at == number], 0.15)


def test_int8_adds_little_to_smollm2s_loss():
    loss = runpy.run_path(Path(__file__).parents[3] / "tools" / "quantization_loss.py")["loss"]
    plain, int8 = (loss(real_llama(), "cpu", "float32", scheme) for scheme in (None, "int8"))
    assert plain < 3.5 and int8 - plain <= 0.03
