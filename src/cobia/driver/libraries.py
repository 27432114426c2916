"""Finding NVIDIA's shared libraries."""

from __future__ import annotations

import importlib
from typing import Any

from cobia.core.errors import LibraryError

INSTALL_HINT = (
    'Install cobia\'s `cuda` extra: `pip install ".[cuda]"` in a clone, '
    'or ".[cuda12]" if your CuPy or PyTorch is built for CUDA 12.'
)


def cuda_major() -> int:
    """The CUDA that this installation is for. The extra that brought cuda-bindings decides."""
    try:
        return int(importlib.import_module("cuda.bindings").__version__.partition(".")[0])
    except (ImportError, AttributeError):
        return 13


def find(name: str, title: str) -> Any:
    """Load the library that cuda-pathfinder knows as `name`. The result has `abs_path` and `found_via`."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib
    except ImportError as error:
        raise LibraryError(f"cannot look for {title}: cuda-pathfinder is missing. {INSTALL_HINT}") from error
    try:
        return load_nvidia_dynamic_lib(name)
    except (RuntimeError, OSError) as error:
        detail = str(error).strip().partition("\n")[0]
        raise LibraryError(
            f"{title} was not found in this process, site-packages, conda, the system's library path "
            f"or CUDA_PATH ({detail}). {INSTALL_HINT}"
        ) from error
