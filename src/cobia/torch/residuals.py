"""cobia's gradient rules, for a backward pass that is traced apart from its forward one.

The backward pass runs the forward function again under `vjp`. That is dead code, and is dropped, once the
*residuals* stand in for what its kernels would compute: the outputs that a gradient reads, such as a norm's
statistics or attention's log-sum-exp.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from cobia.autodiff.gradients import vjp
from cobia.core import dispatch, trees
from cobia.core.interceptor import current_interceptor
from cobia.core.op import Op
from cobia.core.tensor import Tensor

Kinds: TypeAlias = tuple[type[Op], ...]
Residuals: TypeAlias = Sequence[Tensor | None]  # The outputs of one op. None stands for one that is not read.


class _Relay:
    """An interceptor that passes all on, but hands ops of some kinds to a function."""

    def __init__(self, kinds: Kinds, handle: Callable[[Op, Sequence[Tensor]], list[Tensor]]) -> None:
        self._outer, self._kinds, self._handle = current_interceptor.value, kinds, handle

    def apply(self, op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
        run = self._handle if isinstance(op, self._kinds) else dispatch.apply_all
        return current_interceptor.call_with(self._outer, run, op, inputs)

    def write(self, op: Op, inputs: Sequence[Tensor], out: Tensor) -> None:
        current_interceptor.call_with(self._outer, dispatch.write, op, inputs, out)

    def read(self, tensor: Tensor, how: str) -> None:
        if self._outer is not None:
            self._outer.read(tensor, how)


def with_residuals(kinds: Kinds, function: Callable[[], Any]) -> tuple[Any, Residuals]:
    """The result of `function`, and the residuals of its one op of these kinds."""
    residuals: list[Tensor | None] = []

    def keep(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
        wanted = [True] * len(inputs)
        recorded = op.for_gradient(wanted)
        outputs = dispatch.apply_all(recorded, inputs)
        read = range(len(inputs) + len(outputs)) if op.stops_gradient else set(recorded.saves(wanted))
        residuals[:] = [each if at in read else None for at, each in enumerate(outputs, len(inputs))]
        return outputs[: len(op.infer(*(tensor.spec for tensor in inputs)))]

    return current_interceptor.call_with(_Relay(kinds, keep), function), residuals


def gradients(
    function: Callable[..., Any],
    operands: Sequence[Any],
    cotangent: Any,
    wanted: Sequence[bool] = (True,),
    kinds: Kinds = (),
    residuals: Residuals = (),
) -> list[Tensor | None]:
    """Of `function(*operands)`, by those of its first operands that are `wanted`. The others get None."""
    chosen = [at for at, wants in enumerate(wanted) if wants and operands[at] is not None]

    def of_primals(*primals: Tensor) -> Any:
        given = dict(zip(chosen, primals, strict=True))
        return function(*(given.get(at, operand) for at, operand in enumerate(operands)))

    def restore(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = dispatch.apply_all(op, inputs)
        for at, (output, known) in enumerate(zip(outputs, residuals, strict=False)):
            if known is not None and known.numel():
                outputs[at] = known.reshape(output.shape).to(output.dtype).detach()
        return outputs

    primals = [operands[at] for at in chosen]
    result, pullback = current_interceptor.call_with(_Relay(kinds, restore), vjp, of_primals, *primals)
    (results, structure), given = trees.flatten(result), trees.flatten(cotangent)[0]
    seeds = [None if seed is None else seed.to(y.dtype) for y, seed in zip(results, given, strict=True)]
    found = dict(zip(chosen, pullback(trees.unflatten(structure, seeds)), strict=True))
    return [found.get(at) for at in range(len(wanted))]


def backward_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient by its first operand, as a function of a cotangent and then the same arguments."""
    return lambda grad, *operands, **options: gradients(partial(function, **options), operands, grad)[0]
