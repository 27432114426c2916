"""Applies `errata.def`, the table of refused cuDNN engines that the C library shares."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from cobia.core import dtypes
from cobia.core.backend import Problem
from cobia.ops import fused
from cobia.ops.conv import ConvBackwardData, ConvBackwardFilter

if TYPE_CHECKING:
    from cobia.cudnn.engines import Engine


@cache
def _rows() -> list[tuple[str, list[str], str]]:
    """Each row's macro, the terms of its condition, and its fact or its reason."""
    text = Path(__file__).with_suffix(".def").read_text()
    rows = re.findall(r'^(IMPLIES|REFUSE)\(([^,]+),\s*"?([^"\n]+)"?\)$', text, re.MULTILINE)
    return [(macro, condition.lower().split(" && "), result) for macro, condition, result in rows]


def reason_to_refuse(
    engine: Engine, problem: Problem, float32_partials: Callable[[], bool] = lambda: False
) -> str | None:
    """`float32_partials` builds the engine, and so is asked only where all else speaks against it."""
    dtype, options = problem.inputs[0].dtype, problem.options
    of_problem = {
        "low_precision": dtype.is_low_precision,
        "float32": dtype is dtypes.float32,
        "tf32": dtype is dtypes.float32 and options.tf32,
        "filter_gradient": isinstance(fused.split(problem.op, problem.inputs).op, ConvBackwardFilter),
        "bare_gradient": isinstance(problem.op, ConvBackwardData | ConvBackwardFilter),
        "sum_in_16_bits": options.sum_in_16_bits,
        "deterministic": options.deterministic,
    }
    facts = {
        *(name for name, is_true in of_problem.items() if is_true),
        *(f"note({note})" for note in engine.notes),
        *(f"behavior({note})" for note in engine.behaviors),
        *(f"knob({knob})" for knob, value in engine.knobs.items() if value > 1),
        f"engine({engine.index})",
    }

    def holds(term: str) -> bool:
        if term.startswith("!"):
            return not holds(term[1:])
        return float32_partials() if term == "float32_partials()" else term in facts

    for macro, terms, result in _rows():
        if all(map(holds, terms)):
            if macro == "REFUSE":
                return result
            facts.add(result)
    return None
