"""Keeping `torch.compile` out of cobia's code, so that it breaks its graph at a call and then makes it.

Dynamo would turn the NumPy backend into PyTorch ops, and move memory whose address cobia holds. It must be
told before it meets the first call, and cobia must not import it, so it is told as it loads.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from cobia.core.plan import Executor
from cobia.core.thread_local import ThreadLocal
from cobia.ops.conversion import asarray

_RULES = "torch._dynamo.trace_rules"


def keep_out() -> None:
    if _RULES in sys.modules:
        _exclude(sys.modules[_RULES])
    else:
        sys.meta_path.insert(0, _RulesFinder())


class _RulesFinder:
    """Finds only the module of Dynamo's rules, and adds ours once it has run."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != _RULES or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def run_and_exclude(module: ModuleType) -> None:
            run(module)
            _exclude(module)

        loader.exec_module = run_and_exclude
        return spec


def _exclude(rules: ModuleType) -> None:
    import pkgutil

    try:
        for module in pkgutil.iter_modules(sys.modules["cobia"].__path__):
            if module.ispkg and module.name != "bench":  # Its PyTorch models are there to be compiled.
                rules.add(f"cobia.{module.name}")
        # That leaves what cobia calls: other libraries, and the user's function under a transform.
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip_with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for function in (asarray, Executor.run, ThreadLocal.call_with):  # All ops share the first one's code.
            frames.set_code_exec_strategy(function.__code__, skip_with_callees)
    except AttributeError as error:  # These are private, and their loss must not fail PyTorch's import.
        warnings.warn(
            f"cobia cannot keep this PyTorch's torch.compile out of its code ({error}). "
            "Wrap calls of cobia's in torch.compiler.disable",
            stacklevel=1,
        )
