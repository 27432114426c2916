"""Functions that are written as several ops, and that an eager call on a GPU runs fused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

from cobia.core import dispatch, forks
from cobia.core.backend import Problem
from cobia.core.device import CPU
from cobia.core.interceptor import is_eager
from cobia.core.layout import Spec
from cobia.core.op import Op
from cobia.core.options import Options
from cobia.core.plan import Plan
from cobia.core.tensor import Tensor

Body = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Subgraph(Op):
    """The compiler traces its body, and makes one plan of it. Its gradient runs the body again."""

    body: Body
    arguments: tuple[Any, ...]  # With an ellipsis in place of each tensor.

    @property
    def name(self) -> str:
        return self.body.__name__.strip("_")

    def call(self, *inputs: Tensor) -> Sequence[Tensor]:
        given = iter(inputs)
        return self.body(*(next(given) if type(each) is EllipsisType else each for each in self.arguments))

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return tuple(ref.spec for ref in _compiler().trace(self, inputs).results)

    def plan(self, inputs: Sequence[Spec], options: Options) -> Plan:
        plan: Plan = _compiler().plan(self, inputs, options)
        return plan

    def steps(self, inputs: Sequence[Spec], options: Options) -> list[Problem]:
        steps: list[Problem] = _compiler().steps(self, inputs, options)
        return steps

    def fuses_gradient(self, operands: Sequence[Spec], wanted: Sequence[bool]) -> bool:
        return True


def _compiler() -> Any:
    return forks.import_module("cobia.compiler.subgraph")


def run_fused(body: Body, *arguments: Any, kind: type[Subgraph] = Subgraph) -> Sequence[Tensor]:
    """`body(*arguments)`. It must write into no argument, and those that are not tensors must be hashable."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if tensors[0].device is CPU or not is_eager():
        return body(*arguments)
    op = kind(body, tuple([... if isinstance(each, Tensor) else each for each in arguments]))
    return dispatch.apply_all(op, tensors)
