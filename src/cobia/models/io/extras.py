"""The packages that only models and exported programs need."""

from __future__ import annotations

import importlib
from typing import Any

from cobia.core.errors import LibraryError

INSTALL_HINT = 'Install cobia\'s `{0}` extra: `pip install ".[{0}]"` in a clone.'


def require(module: str, extra: str = "models") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LibraryError(f"cannot import {module} ({error}). {INSTALL_HINT.format(extra)}") from error
