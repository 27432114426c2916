"""Settings that steer the choice of kernel."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

from cobia.core.arguments import as_int
from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.core.thread_local import ThreadLocal


class Sizes(IntEnum):
    """How far a plan may rest on the race of nearby sizes. The compiler says so, and not the user."""

    EXACT = 0  # Not at all.
    FIRST = 1  # If sizes varied there. These are the first that the function has met.
    VARYING = 2  # On any. A new race is one for the whole bucket.
    URGENT = 3  # Likewise, and a call waits: a plan that is slow to build gives way to a provisional one.


class Options(NamedTuple):
    tune: bool | None = None  # None leaves it to the caller: `compile` tunes, eager calls do not.
    deterministic: bool = False
    workspace_limit: int | None = None
    tf32: bool = False
    sum_in_16_bits: bool = False
    exclude: tuple[str, ...] = ()  # Sorted, since options are a part of keys.
    sizes: Sizes = Sizes.EXACT
    has_deadline: bool = True  # Whether the wall clock may cut a race short. An export says no.
    quantize: str | None = None  # An importer's scheme for constant weights. The compiler takes it out again.

    @property
    def varies(self) -> bool:
        """Whether a race would be for a whole bucket."""
        return self.sizes >= Sizes.VARYING

    def excludes(self, name: str) -> bool:
        """Whether a candidate's name begins with the words of an exclusion."""
        return any(f"{name} ".startswith((f"{words} ", f"{words}(")) for words in self.exclude)


def _exclusions(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({name.strip() for name in names} - {""}))


current_options = ThreadLocal(Options(exclude=_exclusions(os.environ.get("COBIA_EXCLUDE", "").split(","))))
_UNCHANGED: Any = object()


@contextmanager
def options(
    *,
    tune: bool = _UNCHANGED,
    deterministic: bool = _UNCHANGED,
    workspace_limit: int | None = _UNCHANGED,
    tf32: bool = _UNCHANGED,
    sum_in_16_bits: bool = _UNCHANGED,
    exclude: str | Iterable[str] = (),
) -> Iterator[None]:
    """Change settings for the calling thread, inside a `with` block. Those not named stay as they are.

    tune: race the candidates for each new problem, and keep the winner on disk.
    deterministic: use only kernels that give the same bits on every run.
    workspace_limit: the most scratch memory that one op may use, in bytes; None for the default.
    tf32: let float32 convolutions and matrix products round their inputs to TF32 on tensor cores.
    sum_in_16_bits: let 16-bit ones round their sums to 16 bits on the way, where that is faster.
    exclude: more candidates never to use, each by the first words of its name, as in "cuDNN eng58".
    """
    changes: dict[str, Any] = {}
    flags = {"tune": tune, "deterministic": deterministic, "tf32": tf32, "sum_in_16_bits": sum_in_16_bits}
    for name, value in flags.items():
        if value is _UNCHANGED:
            continue
        if not isinstance(value, bool):
            raise ArgumentTypeError(f"options: {name} must be True or False, got {value!r}")
        changes[name] = value
    if workspace_limit is not _UNCHANGED:
        if workspace_limit is not None:
            workspace_limit = as_int(workspace_limit, "options: workspace_limit")
            if workspace_limit < 0:
                raise ArgumentError(f"options: workspace_limit must not be negative, got {workspace_limit}")
        changes["workspace_limit"] = workspace_limit
    names = list(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
    if not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"options: exclude must be a candidate's name or several, got {exclude!r}")
    previous = current_options.value
    changes["exclude"] = _exclusions([*previous.exclude, *names])
    try:
        current_options.value = previous._replace(**changes)
        yield
    finally:
        current_options.value = previous
