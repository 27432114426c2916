"""Applies `errata.def`, the table of refused engines and algorithms that the C library shares."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cobia.core import dtypes
from cobia.core.backend import Problem
from cobia.ops import fused
from cobia.ops.attention import AttentionBackward
from cobia.ops.conv import Conv, ConvBackwardData, ConvBackwardFilter, Convolution

if TYPE_CHECKING:
    from cobia.cuda.libraries.cublaslt.gemm import Algorithm, Product
    from cobia.cudnn.engines import Engine

Versions = Callable[[str], int]  # Of "cudnn", "cublas" and "sm". Asking may load a library.

_COMPARISONS = {"==": operator.eq, ">=": operator.ge, "<": operator.lt}
_LONGEST_GEMV = 3_145_680


class Ruling(NamedTuple):
    refused: str | None
    deterministic: bool


def facts_of(problem: Problem) -> tuple[str, ...]:
    """Its terms in the table. An exported program keeps them, to judge another version's engines."""
    dtype, options = problem.inputs[0].dtype, problem.options
    op = fused.split(problem.op, problem.inputs).op
    w = op.by_role(*problem.inputs[:2], *problem.outputs)[1] if isinstance(op, Convolution) else None
    of_problem = {
        "low_precision": dtype.is_low_precision,
        "float32": dtype is dtypes.float32,
        "tf32": dtype is dtypes.float32 and options.tf32,
        "convolution": isinstance(op, Convolution),
        "forward": isinstance(op, Conv),
        "filter_gradient": isinstance(op, ConvBackwardFilter),
        "bare_gradient": isinstance(problem.op, ConvBackwardData | ConvBackwardFilter),
        "conv3d": w is not None and w.ndim == 5 and prod(w.shape[2:]) > 1,
        "attention_gradient": isinstance(op, AttentionBackward),
        "sum_in_16_bits": options.sum_in_16_bits,
        "deterministic": options.deterministic,
    }
    return tuple(name for name, is_true in of_problem.items() if is_true)


def of_engine(
    engine: Engine, of_problem: Iterable[str], versions: Versions, float32_partials: Callable[[], bool]
) -> Ruling:
    """`float32_partials` builds the engine, and so is asked only where all else speaks against it."""
    facts = [
        *of_problem,
        *(f"note({note})" for note in engine.notes),
        *(f"behavior({note})" for note in engine.behaviors),
        f"engine({engine.index})",
    ]
    knobs = {f"knob({knob})": value for knob, value in engine.knobs.items()}
    return _apply(facts, knobs, versions, {"float32_partials()": float32_partials})


def of_algorithm(algorithm: Algorithm, product: Product, itemsize: int, versions: Versions) -> Ruling:
    """`itemsize` is that of the widest operand."""
    shorter, longer = sorted((product.matrices[3].rows, product.matrices[3].columns))
    questions = {
        "long_rows": lambda: max(matrix.leading for matrix in product.matrices) * itemsize >= 2**31,
        "long_gemv": lambda: shorter == 1 and longer > _LONGEST_GEMV,
        "addend": lambda: bool(product.beta),
        "large_clusters": lambda: algorithm.has_large_clusters,
    }
    return _apply([f"algorithm({algorithm.index})"], {}, versions, questions)


@cache
def _rows() -> list[tuple[str, list[str], str]]:
    """Each row's macro, the terms of its condition, and its fact or its reason."""
    text = Path(__file__).with_suffix(".def").read_text("utf-8")
    rows = re.findall(r'^(IMPLIES|REFUSE)\(([^,]+),\s*("[^"]+"|\w+)\)', text, re.MULTILINE)
    return [(macro, condition.lower().split(" && "), result.strip('"')) for macro, condition, result in rows]


def _apply(
    given: Iterable[str],
    knobs: Mapping[str, int],
    versions: Versions,
    questions: Mapping[str, Callable[[], bool]],
) -> Ruling:
    facts = set(given)

    def holds(term: str) -> bool:
        if term.startswith("!"):
            return not holds(term[1:])
        if " " in term:
            name, comparison, bound = term.split()
            number = knobs.get(name, 0) if name.startswith("knob") else versions(name)
            return bool(_COMPARISONS[comparison](number, int(bound)))
        return questions[term]() if term in questions else term in facts

    for macro, terms, result in _rows():
        if all(map(holds, terms)):
            if macro == "REFUSE":
                return Ruling(result, False)
            facts.add(result)
    return Ruling(None, "nondeterministic" not in facts)
