"""Writing weights to a safetensors file."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import cobia as cb
from cobia.core.errors import ArgumentError, ArgumentTypeError, FileWriteError
from cobia.models.io.extras import require


def save_weights(weights: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write any library's arrays, from any device and with any strides, to a safetensors file, by name.

    The file is written beside `path` and then renamed, so `path` holds either what it did or all of them.
    """
    if not isinstance(weights, Mapping):
        raise ArgumentTypeError(f"weights must map names to arrays, got {type(weights).__name__}")
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path must be a path, got {type(path).__name__}")
    safetensors = require("safetensors")
    arrays = {name: _dense(name, array) for name, array in weights.items()}
    target = Path(path).expanduser().absolute()
    temporary = target.parent / f".{os.urandom(8).hex()}.tmp"
    try:
        temporary.touch(exist_ok=False)
        try:
            mode = (target if target.is_file() else temporary).stat().st_mode
            metadata = {"format": "pt"}  # As transformers asks.
            require("safetensors.numpy").save_file(arrays, temporary, metadata)
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
            temporary.chmod(mode)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise FileWriteError(f"cannot write {target}: {getattr(error, 'strerror', error)}") from error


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
