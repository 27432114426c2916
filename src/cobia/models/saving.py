"""Writing weights to a safetensors file."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

import cobia as cb
from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.models.io.files import writable_path, writing_safetensors


def save_weights(weights: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write any library's arrays, from any device and with any strides, to a safetensors file, by name.

    The file is written beside `path` and then renamed, so `path` holds either what it did or all of them.
    """
    if not isinstance(weights, Mapping):
        raise ArgumentTypeError(f"weights must map names to arrays, got {type(weights).__name__}")
    target = writable_path(path)
    arrays = {name: _dense(name, array) for name, array in weights.items()}
    with writing_safetensors(target, arrays, {"format": "pt"}):  # As transformers asks.
        pass


def _dense(name: str, array: Any) -> np.ndarray[Any, Any]:
    """safetensors writes an array's memory as it lies, whatever the strides."""
    if not isinstance(name, str) or name == "__metadata__":
        raise ArgumentError(
            f"a weight's name must be a string other than __metadata__, got {reprlib.repr(name)}"
        )
    try:
        tensor = cb.asarray(array.detach() if getattr(array, "requires_grad", False) else array)
        return tensor.contiguous().numpy()
    except cb.Error as error:
        error.op = f"save_weights: {name}"
        raise
