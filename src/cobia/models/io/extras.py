"""The packages that only models need."""

from __future__ import annotations

import importlib
from typing import Any

from cobia.core.errors import LibraryError

INSTALL_HINT = 'Install cobia\'s `models` extra: `pip install ".[models]"` in a clone.'


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LibraryError(f"cannot import {module} ({error}). {INSTALL_HINT}") from error
