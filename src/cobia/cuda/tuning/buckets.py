"""Problems that differ only a little in their sizes share a bucket, and so one race.

A bucket's results only rank the candidates that a problem is offered. So two problems that share one by
chance may lose some speed, but never get a wrong plan.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

from cobia.core.backend import Problem
from cobia.core.cache import BoundedCache
from cobia.core.layout import Spec
from cobia.core.op import Op
from cobia.cuda.plan.kernel import granularity
from cobia.cuda.tuning.winners import Standing, options_key
from cobia.ops import fused
from cobia.ops.program import Program

_FAR_BEHIND = 1.4  # Times the winner's time.
_REACH = 6  # Times the size, either way, over which a provider that was far behind is left out.

# For each layer, by the size of its result. Only races of all its providers count.
_losers: BoundedCache[Hashable, dict[int, frozenset[str]]] = BoundedCache(1024)


def bucket(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on: the steps in which kernels compile a count in."""
    return size + -size % granularity(size)


def bucket_sizes(size: int, count: int) -> list[int]:
    """So many sizes that are spread over the bucket of this one, the largest first."""
    largest = bucket(size)
    return [largest - granularity(largest) * step // count for step in range(count)]


def key_for(problem: Problem) -> str:
    has_images = bool(fused.split(problem.op, problem.inputs).op.channels_last_inputs)
    return " ".join([_op_key(problem.op), *[_spec_key(spec, has_images) for spec in problem.operands]])


def note_losers(problem: Problem, machine: str, standings: Sequence[Standing]) -> None:
    if layer := _layer_of(problem, machine):
        close = {each.provider for each in standings if each.seconds <= _FAR_BEHIND * standings[0].seconds}
        losers = frozenset(each.provider for each in standings) - close
        _losers.put(layer, {**_losers.get(layer, {}), problem.outputs[0].numel: losers})


def losers_near(problem: Problem, machine: str) -> frozenset[str]:
    """The providers that are not worth their compiles, by this process's nearest race for the same layer."""
    numel = problem.outputs[0].numel
    known = _losers.get(_layer_of(problem, machine), {})
    ratios = {max(size / numel, numel / size): losers for size, losers in known.items()}
    return ratios[min(ratios)] if ratios and min(ratios) <= _REACH else frozenset()


def _layer_of(problem: Problem, machine: str) -> Hashable:
    """A product or a convolution is known by its weights."""
    if not fused.split(problem.op, problem.inputs).op.takes_epilogue or len(problem.inputs) < 2:
        return None
    layouts = tuple(_of_spec(spec, False)[1:] for spec in problem.operands)
    return machine, options_key(problem.options), _op_key(problem.op), problem.inputs[1].shape, layouts


@lru_cache(1024)
def _op_key(op: Op) -> str:
    return repr(_of_attribute(op))


@lru_cache(1024)
def _spec_key(spec: Spec, is_image: bool) -> str:
    return repr(_of_spec(spec, is_image))


def _of_attribute(value: Any) -> Hashable:
    if isinstance(value, Spec):
        return _of_spec(value, is_image=False)
    if isinstance(value, Program):
        return value.without_numbers()
    if dataclasses.is_dataclass(value) and isinstance(value, Op):
        return type(value).__name__, *(
            _of_attribute(getattr(value, f.name)) for f in dataclasses.fields(value)
        )
    if isinstance(value, tuple):
        return tuple(map(_of_attribute, value))
    if isinstance(value, float):  # A scale may follow from a size.
        return None
    return bucket(value) if type(value) is int and value > 0 else value


def _of_spec(spec: Spec, is_image: bool) -> tuple[Hashable, ...]:
    """An image counts its pixels, or pictures would take a race for each height with each width."""
    sizes = (*spec.shape[:2], prod(spec.shape[2:])) if is_image else spec.shape
    order = tuple(dim for dim in spec.order if dim in spec.moving_dims)
    is_aligned = not order or spec.has_aligned_rows(order[-1], ends=True)
    return tuple(map(bucket, sizes)), order, spec.is_dense, is_aligned, spec.dtype, spec.align
