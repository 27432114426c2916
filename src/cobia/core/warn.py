"""Warnings for the user."""

from __future__ import annotations

import inspect
import warnings

from cobia.core.recording import unrepeatable


def warn(message: str) -> None:
    """Warn at the line that called cobia."""
    unrepeatable()
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("cobia", "functools"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
