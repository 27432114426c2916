"""An entry point of an exported program, with the interface of an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import cobia as cb
from cobia.core import trees
from cobia.core.errors import ArgumentError

_MOST_CALLS = 32


class Entry:
    def __init__(self, program: Any, name: str | None, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Of the program's entries with that name, it is the first whose inputs have these shapes."""
        name = name or program.entries[0].name
        self._call, self.reset, self.device = program[name], program.reset, program.device
        entries = [entry for entry in program.entries if entry.name == name]
        forms = [{port.name: port.shape for port in entry.inputs} for entry in entries]
        fitting = (
            e
            for e, form in zip(entries, forms, strict=True)
            if all(form[k] == shapes[k] for k in form.keys() & shapes)
        )
        if (entry := next(fitting, None)) is None:
            raise ArgumentError(
                f"{name!r} was exported for {' or '.join(map(str, forms))}; got {dict(shapes)}"
            )
        self.inputs, self.outputs = entry.inputs, entry.outputs
        context = program.metadata.get("context", "")  # From one reset to the next, a cache must not fill up.
        self.most_calls = next((n for n in range(1, _MOST_CALLS) if str(n) == context), _MOST_CALLS)

    def narrowed(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """A .npy file cannot hold bfloat16, so float32 stands for it."""
        names = [port.name for port in self.inputs if port.dtype is cb.bfloat16]
        return {
            k: cb.asarray(x, cb.bfloat16).numpy() if k in names and x.dtype == "float32" else x
            for k, x in feed.items()
        }

    def run(self, _: None, feed: Mapping[str, Any]) -> list[Any]:
        return [leaf for leaf in trees.flatten(self._call(**feed))[0] if leaf is not None]
