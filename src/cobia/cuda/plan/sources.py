"""Where the kernels are: each `.cu` file lies beside its host code, and is known by its name alone."""

from __future__ import annotations

import functools
import os
from pathlib import Path

ROOT = Path(__file__).parents[1]
INCLUDE = ROOT / "include"


@functools.cache
def source_files() -> list[Path]:
    """All that the backend is made of."""
    found = []
    for folder, inner, names in os.walk(ROOT):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        found += [
            Path(folder, name) for name in sorted(names) if name.endswith((".py", ".cu", ".cuh", ".def"))
        ]
    return found


@functools.cache
def kernel_files() -> dict[str, Path]:
    return {path.stem: path for path in source_files() if path.suffix == ".cu"}


@functools.cache
def include_path(kernel: str) -> tuple[Path, ...]:
    """A kernel sees its own family's headers and the shared ones."""
    return kernel_files()[kernel].parent, INCLUDE
