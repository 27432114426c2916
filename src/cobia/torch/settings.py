"""The backend's options, and those of PyTorch's settings that steer the choice of kernel."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import fx

from cobia.compiler.traces import Shared
from cobia.core.errors import TraceError
from cobia.core.options import Options, current_options

_precision = torch._C._get_fp32_precision_getter  # What `torch.backends` reads, at a tenth of the cost.


class Settings(NamedTuple):
    options: Options  # cobia's own.
    deterministic: bool
    precisions: tuple[str, ...]  # Of float32, for each of `FAMILIES`.

    @staticmethod
    def current() -> Settings:
        deterministic = torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic()
        precisions = _precision("cuda", "matmul"), _precision("cuda", "conv"), _precision("cuda", "rnn")
        return Settings(current_options.value, deterministic, precisions)

    def options_for(self, family: str | None) -> Options:
        options = self.options
        return options._replace(
            deterministic=options.deterministic or self.deterministic,
            tf32=options.tf32 or (family is not None and self.precisions[FAMILIES.index(family)] == "tf32"),
        )


FAMILIES = ("matmul", "conv", "rnn")


class SharedByPass(defaultdict[str, Shared]):
    """What all the graphs that Dynamo makes of one function share, for each kind of pass."""

    _by_function: ClassVar[WeakValueDictionary[int | None, SharedByPass]] = WeakValueDictionary()

    @classmethod
    def of_this_function(cls) -> SharedByPass:
        """Dynamo numbers functions and their graphs, and starts again when it is reset."""
        numbers = torch._guards.CompileContext.current_compile_id()
        function, earlier = (numbers.frame_id, numbers.frame_compile_id) if numbers else (None, 0)
        if not earlier or (shared := cls._by_function.get(function)) is None:
            shared = cls._by_function[function] = cls(Shared)
        return shared


@dataclass
class Config:
    """What the forward and backward programs of one graph share."""

    fallback: bool
    freeze: bool
    quantize: str | None = None
    sources: Sequence[str] = ()  # Of the inputs of Dynamo's graph, as the user's code names them.
    # The last forward pass's. The backward one runs on a thread of PyTorch's, where `cb.options` is not set.
    settings: Settings = field(default_factory=Settings.current)
    shared: SharedByPass = field(default_factory=SharedByPass.of_this_function)
    _announced: set[str] = field(default_factory=set)

    def name_of(self, number: fx.Node) -> str:
        position = getattr(number.meta.get("desc"), "idx", None) if number.op == "placeholder" else None
        return f"{number.name}, a value from item()" if position is None else self.sources[position]

    def leave_to_pytorch(self, op: str, reason: str) -> None:
        if not self.fallback:
            raise TraceError(f'cobia cannot run {op}, and "fallback" is False: {reason}')
        self.warn_once(op, f"cobia leaves {op} to PyTorch: {reason}")

    def warn_once(self, subject: str, message: str) -> None:
        if subject not in self._announced:
            self._announced.add(subject)
            warnings.warn(message, stacklevel=1)
