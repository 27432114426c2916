"""An entry point of an exported program, with the interface of an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cobia.core import trees
from cobia.core.errors import ArgumentError


class Entry:
    most_calls = 32  # From one reset to the next, since a cache may fill up.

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

    def run(self, _: None, feed: Mapping[str, Any]) -> list[Any]:
        return [leaf for leaf in trees.flatten(self._call(**feed))[0] if leaf is not None]
