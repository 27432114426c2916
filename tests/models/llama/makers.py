"""Quantised checkpoints, written by each format's own package. The reference gets what that reads back.

AutoAWQ and AutoGPTQ pin an old PyTorch, so `make test` unpacks them in build/makers, and only their plain
PyTorch layers are imported.
"""

import copy
import importlib
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.checkpoints import edit_json

MAKERS = Path(__file__).parents[3] / "build" / "makers"


def makers_module(name):
    """Without running its packages' `__init__`."""
    parts = name.split(".")
    if not (MAKERS / parts[0]).is_dir():
        pytest.skip("`make build/makers` gets the package")
    stand_ins = {"accelerate": ModuleType("accelerate")}
    for end in range(1, len(parts)):
        package = stand_ins[".".join(parts[:end])] = ModuleType(parts[end - 1])
        package.__path__ = [str(MAKERS.joinpath(*parts[:end]))]
    with mock.patch.dict(sys.modules, stand_ins):
        return importlib.import_module(name)


def rewrite(folder, reference, config, convert):
    """`convert` gives a layer's new tensors and the matrix that they stand for, or None to leave it."""
    path = folder / "model.safetensors"
    tensors = load_file(path)
    for name, layer in reference.named_modules():
        if name.endswith("_proj") and (converted := convert(name, copy.deepcopy(layer).float())):
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": x.contiguous() for key, x in converted[0].items()}
            layer.weight.copy_(converted[1])
    save_file(tensors, path)
    edit_json(folder / "config.json", quantization_config=config)


def affine(layer, groups, bits, symmetric=False):
    """Scales and zero points `(rows, groups)`. It rounds the layer's weights, as both makers do."""
    largest, weight = 2**bits - 1, layer.weight
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    high = torch.stack([(x.abs() if symmetric else x).amax(1) for x in members], 1).clamp(min=0.05)
    low = -high if symmetric else torch.stack([x.amin(1) for x in members], 1).clamp(max=-0.05)
    scales = ((high - low) / largest).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    scale, zero = scales[:, groups], zeros[:, groups]
    weight.copy_((((weight / scale).round() + zero).clamp(0, largest) - zero) * scale)
    return scales, zeros


def write_awq(folder, reference, group_size):
    gemm = makers_module("awq.modules.linear.gemm")

    def convert(name, layer):
        size = layer.in_features if group_size == -1 else group_size
        scales, zeros = affine(layer, torch.arange(layer.in_features) // size, 4)
        with mock.patch.object(gemm, "get_best_device", lambda: "cpu"):
            packed = gemm.WQLinear_GEMM.from_linear(layer, 4, size, scales=scales.T, zeros=zeros.T)
        tensors = {key: getattr(packed, key) for key in ("qweight", "qzeros", "scales")}
        return tensors, gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, size).T

    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "version": "GEMM",
        "zero_point": True,
    }
    rewrite(folder, reference, config, convert)


def write_gptq(folder, reference, bits, group_size, symmetric=False, orders=0):
    """Layers of the same width take turns among so many activation orders."""
    module = makers_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")

    def convert(name, layer):
        rows, columns = layer.weight.shape
        groups = torch.arange(columns) // (columns if group_size == -1 else group_size)
        if orders:
            generator = torch.Generator().manual_seed(sum(name.encode()) % orders)
            groups = groups[torch.randperm(columns, generator=generator)]
        scales, zeros = affine(layer, groups, bits, symmetric)
        packed = module.QuantLinear(bits, group_size, columns, rows, bias=False)
        bias, layer.bias = layer.bias, None
        packed.pack(layer, scales, zeros, groups.int())
        tensors = {key: getattr(packed, key) for key in ("qweight", "qzeros", "g_idx")}
        tensors |= {"scales": packed.scales.half(), "bias": torch.zeros(rows) if bias is None else bias}
        return tensors, packed(torch.eye(columns)).T

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": bool(orders)}
    rewrite(folder, reference, config | {"sym": symmetric}, convert)


def write_fp8(folder, reference, block):
    """By transformers, which leaves alone a layer that the blocks do not divide."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)

    def convert(name, layer):
        tensors = Fp8Quantize(quantizer).convert({"x.weight": layer.weight})
        if len(tensors) == 1:
            return None
        matrix = Fp8Dequantize(quantizer)._dequantize_one(*tensors.values())
        return {key.removeprefix("x."): x for key, x in tensors.items()}, matrix

    rewrite(folder, reference, json.loads(config.to_json_string()), convert)


def write_compressed_tensors(folder, reference, groups, ignore=("lm_head",)):
    """`groups` has the arguments of the weights, by a target."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = copy.deepcopy(reference).float()
    schemes = {f"group_{at}": {"targets": [key], "weights": groups[key]} for at, key in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=list(ignore)))
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            tall, wide = (1, 1, *layer.weight_scale.shape)[-2:]
            blocks = layer.weight.reshape(tall, layer.out_features // tall, wide, -1)
            scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            layer.weight_scale.copy_(scales.reshape_as(layer.weight_scale))
            if not scheme.weights.symmetric:
                layer.weight_zero_point.copy_(zeros.reshape_as(layer.weight_scale))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    for name, weight in reference.named_parameters():
        weight.copy_(model.get_parameter(name))
