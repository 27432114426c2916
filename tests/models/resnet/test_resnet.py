"""ResNet against transformers on the same weights."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import ResNetForImageClassification

import cobia as cb
from tests.models.checkpoints import PHOTO, TINY, edit_json, real_resnet, write_resnet

FAST_DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random_pixels(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def error_against(reference, logits, pixels):
    with torch.no_grad():
        expected = reference(torch.from_numpy(pixels).double()).logits.numpy()
    assert logits.shape == expected.shape
    return np.abs(logits - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"layer_type": "basic", "num_channels": 1},
        {"downsample_in_first_stage": True, "hidden_act": "silu"},
        {"downsample_in_bottleneck": True, "num_labels": 2},
    ],
    ids=str,
)
def test_matches_transformers(tmp_path, device, config):
    reference = write_resnet(tmp_path, **TINY | config)
    model = cb.models.load(tmp_path, device)
    pixels = random_pixels(2, config.get("num_channels", 3), 19, 22)
    assert error_against(reference, model(pixels), pixels) < 1e-4
    assert model.labels == list(reference.config.id2label.values())


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
@pytest.mark.parametrize("name", ["gelu", "gelu_new", "gelu_pytorch_tanh", "swish", "sigmoid", "tanh"])
def test_activations(tmp_path, layer_type, name):
    reference = write_resnet(tmp_path, **TINY, layer_type=layer_type, hidden_act=name)
    pixels = random_pixels(1, 3, 16, 16)
    assert error_against(reference, cb.models.load(tmp_path, "cpu", "float64")(pixels), pixels) < 1e-9


@pytest.mark.parametrize("where", FAST_DEVICES)
def test_resnet_50_with_random_weights(tmp_path, where):
    reference = write_resnet(tmp_path, num_labels=1000)
    pixels = random_pixels(2, 3, 96, 96)
    assert error_against(reference, cb.models.load(tmp_path, where)(pixels), pixels) < 1e-4


@pytest.mark.parametrize("where", FAST_DEVICES)
def test_resnet_50_with_real_weights(where):
    folder = real_resnet()
    model = cb.models.load(folder, where, cb.float32)
    pixels = model.preprocess(PHOTO)
    logits = model(pixels)
    assert model.labels[logits.argmax()] == "espresso"
    assert error_against(ResNetForImageClassification.from_pretrained(folder).double(), logits, pixels) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_real_weights_in_16_bits(dtype):
    model = cb.models.load(real_resnet(), "cuda", dtype)
    assert model.labels[model(model.preprocess(PHOTO)).argmax()] == "espresso"


@pytest.mark.parametrize(("dtype", "tolerance"), [(cb.float16, 4e-3), (cb.bfloat16, 3e-2)])
def test_16_bit_models(tmp_path, device, dtype, tolerance):
    reference = write_resnet(tmp_path, **TINY)
    model = cb.models.load(tmp_path, device, dtype)
    pixels = random_pixels(1, 3, 16, 16)
    logits = model(pixels)
    assert logits.dtype == np.float32
    assert error_against(reference, logits, pixels) < tolerance
    tensor = model(cb.asarray(pixels, device=device))
    assert (type(tensor), tensor.device, tensor.dtype) == (cb.Tensor, device, dtype)
    np.testing.assert_array_equal(tensor.to(cb.float32).numpy(), logits)


def test_defaults_follow_the_machine_and_the_checkpoint(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: array.astype(np.float16) for name, array in weights.items()}, folder / "model.safetensors"
    )
    model = cb.models.load(folder)
    assert (model.device, model.dtype) == ("cuda", cb.float16)


def test_an_empty_batch(folder):
    assert cb.models.load(folder, "cpu")(random_pixels(0, 3, 16, 16)).shape == (0, 5)


def test_bad_pixels(folder):
    model = cb.models.load(folder, "cpu")
    with pytest.raises(ValueError, match=r"\(N, 3, H, W\), got \(1, 16, 16, 3\)"):
        model(random_pixels(1, 16, 16, 3))
    with pytest.raises(TypeError, match="uint8"):
        model(np.zeros((1, 3, 16, 16), np.uint8))
    with pytest.raises(TypeError, match="got str"):
        model("photo.jpg")
    with pytest.raises(ValueError, match="pixels are on cuda"):
        model(cb.asarray(random_pixels(1, 3, 16, 16), device="cuda"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "vit"}, "model_type must be one of resnet"),
        ({"hidden_act": "mish"}, "hidden_act must be one of relu"),
        ({"layer_type": ["basic"]}, "layer_type must be"),
        ({"depths": [2, 0]}, "depths must be"),
        ({"depths": [2]}, "1 depths, but 2 hidden_sizes"),
        ({"depths": [1000, 1]}, r"no weight resnet\.encoder\.stages\.0\.layers\.2"),
        ({"depths": [1, 1]}, r"does not use.*stages\.0\.layers\.1"),
        ({"downsample_in_bottleneck": "no"}, "true or false"),
        ({"embedding_size": 9}, r"convolution\.weight has shape \(8, 3, 7, 7\).*\(9, 3, 7, 7\)"),
        ({"id2label": None, "num_labels": 10**9}, r"classifier\.1\.weight has shape"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit(folder, change, message):
    edit_json(folder / "config.json", **change)
    with pytest.raises(cb.Error, match=message):
        cb.models.load(folder, "cpu")
