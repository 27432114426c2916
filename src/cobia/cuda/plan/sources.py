"""Where the kernels are: each `.cu` file lies beside its host code, and is known by its name alone."""

from __future__ import annotations

import functools
from pathlib import Path

ROOT = Path(__file__).parents[1]
INCLUDE = ROOT / "include"


@functools.cache
def kernel_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(ROOT.rglob("*.cu"))}


def include_path(kernel: str) -> tuple[Path, ...]:
    """A kernel sees its own family's headers and the shared ones."""
    return kernel_files()[kernel].parent, INCLUDE
