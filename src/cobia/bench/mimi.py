"""Decoding with Mimi: a checkpoint of random weights, cobia's codec, and transformers'."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

import cobia as cb
from cobia.bench.data import Input, NDArray, Shape, Upload, normal_values
from cobia.bench.resnet import cobia_model
from cobia.models.io.config import Config
from cobia.models.mimi.config import read_architecture
from cobia.models.mimi.layers import load_decoder, load_encoder
from cobia.models.mimi.quantizer import Quantizer

_CODEBOOKS = 8  # As speech models use it. More would cost the peer two kernels each, and cobia none.
_SMALL = {
    "hidden_size": 32,
    "upsample_groups": 32,
    "num_filters": 4,
    "upsampling_ratios": [4, 3],
    "num_hidden_layers": 2,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_quantizers": _CODEBOOKS,
    "codebook_size": 64,
    "codebook_dim": 16,
    "vector_quantization_hidden_dimension": 16,
}


def codes(frames: int, small: bool = False) -> Input:
    values = np.random.default_rng(0).integers(64 if small else 2048, size=_CODEBOOKS * frames)
    return Input((1, _CODEBOOKS, frames), integers=tuple(values.tolist()))


def write_checkpoint(folder: Path, small: bool) -> None:
    """It has whatever the layers ask for. The defaults of a config are the sizes of `kyutai/mimi`."""
    from safetensors.numpy import save_file

    (folder / "config.json").write_text(json.dumps({"model_type": "mimi", **(_SMALL if small else {})}))
    a = read_architecture(Config(folder / "config.json"))
    weights: dict[str, NDArray] = {}

    def parameter(name: str, shape: Shape) -> Any:
        values = normal_values(math.prod(shape), seed=len(weights))
        if name.endswith(("norm.weight", "cluster_usage")):
            values = 1 + 0.05 * values
        else:  # Products keep the size of their input, and branches are weak, as after training.
            values *= 0.1 if len(shape) == 1 else math.prod(shape[1:]) ** -0.5
        weights[name] = np.resize(values.astype(np.float16), shape)
        if name.endswith("cluster_usage"):
            weights[name.replace("cluster_usage", "initialized")] = np.ones(1, np.float16)
        return cb.asarray(np.resize(values, shape))

    load_encoder(a, parameter)
    load_decoder(a, parameter)
    Quantizer(a, parameter, cb.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def cobia_decode(folder: Path, upload: Upload) -> Any:
    return cobia_model(folder, upload).decode


class CobiaStream:
    """Each frame costs the same, however long the stream has run: attention reads its whole ring."""

    def __init__(self, folder: Path, upload: Upload) -> None:
        self._stream = cobia_model(folder, upload).stream()
        self.reset = self._stream.reset

    def __call__(self, codes: cb.Tensor) -> Any:
        return self._stream.decode(codes)


def torch_decode(folder: Path, upload: Upload) -> Any:
    """It keeps no state, so on a streamed frame it has less to do than cobia."""
    model = torch_model(folder, upload)
    return lambda codes: model.decode(codes, return_dict=True).audio_values


def torch_model(folder: Path, upload: Upload) -> Any:
    from transformers import MimiModel
    from transformers.utils import logging

    logging.disable_progress_bar()
    like = upload(np.zeros(1, np.float32))
    model = MimiModel.from_pretrained(folder, dtype=like.dtype).to(like.device).requires_grad_(False)
    for module in model.modules():
        if hasattr(module, "embed_sum"):
            module._embed = module.embed  # Else the first call would do this, perhaps in a graph.
        elif hasattr(module, "padding_total"):
            # The paddings are tensors, and waiting for them rules out a capture and a whole compiled graph.
            # With a stride of 1, as in all of the decoder, there is none at the end.
            padding = int(module.padding_total)
            del module.padding_total
            module.padding_total = padding
            module._get_extra_padding_for_conv1d = lambda x: 0
    return model
