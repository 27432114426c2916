"""From the name of a checkpoint to a model, or to its weights."""

from __future__ import annotations

import importlib
import os
from typing import Any

import numpy as np

import cobia as cb
from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.models.io.checkpoint import open_checkpoint
from cobia.models.io.weights import Weights
from cobia.models.llama.config import FAMILY

# By the `model_type` of config.json: a package and its class. Only the one that is asked for is imported.
_ARCHITECTURES = {
    "resnet": ("resnet", "ResNet"),
    "mimi": ("mimi", "Mimi"),
    **dict.fromkeys(FAMILY, ("llama", "Llama")),
}
_FLOATS = {str(dtype): dtype for dtype in (cb.float16, cb.bfloat16, cb.float32, cb.float64)}


def load(
    repo_or_folder: str | os.PathLike[str],
    device: str | None = None,
    dtype: Any = None,
    *,
    quantize: str | None = None,
) -> Any:
    """The model in a Hugging Face repository or a local folder, as a callable.

    device: where it runs; by default the GPU if there is one, else the CPU.
    dtype: what it computes in; by default the dtype of the checkpoint.
    quantize: "int8", "fp8" or "int4", to store a language model's matrices so.
    """
    if quantize is not None:
        _check_scheme(quantize)
    settings = {"quantize": quantize} if quantize else {}
    device, dtype = resolve_device(device), _resolve_dtype(dtype)
    checkpoint = open_checkpoint(repo_or_folder)
    config = checkpoint.config("config.json")
    module, name = _ARCHITECTURES[config.choice("model_type", _ARCHITECTURES)]
    if settings and module != "llama":
        raise ArgumentError(f"only language models can be quantised, and {checkpoint} is a {name}")
    architecture = getattr(importlib.import_module(f"cobia.models.{module}.model"), name)
    return architecture(checkpoint, config, device, dtype, **settings)


def load_weights(
    repo_or_folder: str | os.PathLike[str], device: str | None = None, dtype: Any = None
) -> dict[str, cb.Tensor]:
    """The tensors of a repository, a folder or a single safetensors file, by name.

    device: where they go; by default the GPU if there is one, else the CPU.
    dtype: what the floating-point ones are cast to; by default each stays as it is stored.
    """
    device, dtype = resolve_device(device), _resolve_dtype(dtype)
    weights = Weights(open_checkpoint(repo_or_folder, allow_file=True), device)
    return {name: weights.load(name, dtype) for name in weights.names}


def resolve_device(device: str | None) -> str:
    if device is None:
        return "cuda" if cb.cuda.is_available() else "cpu"
    # A device that cannot be used should fail now, not after a download.
    try:
        return cb.asarray(np.zeros(1, np.float32), device=device).device
    except cb.Error as error:
        error.op = None  # The caller did not call `asarray`.
        raise


def _resolve_dtype(dtype: Any) -> Any:
    if dtype is None:
        return None
    name = str(np.dtype(dtype) if isinstance(dtype, type) else dtype)
    if name not in _FLOATS:
        raise ArgumentTypeError(f"the dtype of a model must be one of {', '.join(_FLOATS)}, got {name}")
    return _FLOATS[name]


def _check_scheme(scheme: Any) -> None:
    """Now, and not after a download."""
    try:
        cb.quantize_weight(np.zeros((1, 8), np.float32), scheme)
    except cb.Error as error:
        error.op = "quantize"
        raise
