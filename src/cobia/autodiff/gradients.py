"""`vjp` and `value_and_grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cobia.autodiff.tape import Place, Tape, pull_back
from cobia.core import trees
from cobia.core.adapter import NATIVE, adapter_for, as_tensor
from cobia.core.arguments import as_ints
from cobia.core.arrays import Marshaller, as_number
from cobia.core.device import CPU
from cobia.core.dispatch import require_one_device
from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.core.interceptor import current_interceptor
from cobia.core.layout import Spec
from cobia.core.tensor import Tensor
from cobia.ops.conversion import convert, filled


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Call `function(*primals)`, and return its result and a pullback.

    The pullback takes a cotangent for the result and gives a tuple with the gradient of each primal. Primals,
    result and cotangent may be arrays or nested dicts, lists and tuples of them. With `has_aux` the function
    returns `(result, aux)`, only the first is differentiated, and `aux` is returned third.
    """
    _require_function("vjp", function)
    with Marshaller() as marshaller:
        return _vjp(marshaller, function, primals, has_aux)


def _vjp(
    marshaller: Marshaller, function: Callable[..., Any], primals: Any, has_aux: bool
) -> tuple[Any, ...]:
    tape = Tape()
    leaves, structure = trees.flatten(primals)
    watched = [None if leaf is None else tape.watch(_as_primal(marshaller, leaf)) for leaf in leaves]
    sources = [None if tensor is None else tape.place_of(tensor) for tensor in watched]
    result = current_interceptor.call_with(tape, function, *trees.unflatten(structure, watched))
    aux = None
    if has_aux:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentTypeError("vjp: with has_aux=True the function must return a pair (result, aux)")
        result, aux = result

    results, result_structure = trees.flatten(result)
    outputs = [_as_result(leaf) for leaf in results]
    targets = [None if tensor is None else (tensor.spec, tape.place_of(tensor)) for tensor in outputs]

    # The pullback holds these, and not the tape or the marshaller, so that only what was saved stays alive.
    records, adapter = tape.records, marshaller.adapter or NATIVE
    device = next((tensor.device for tensor in watched if tensor is not None), CPU)

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        with Marshaller() as marshaller:
            marshaller.use_library(adapter, device)
            return pull(cotangent)

    def pull(cotangent: Any) -> tuple[Any, ...]:
        given = trees.leaves_like(result_structure, cotangent, "the cotangent")
        seeds = []
        for leaf, target in zip(given, targets, strict=True):
            if target is not None and leaf is not None:
                spec, place = target
                seed = _as_cotangent(leaf, spec)
                seeds += [(place, seed)] if place else []
        places = list(filter(None, sources))
        tensors = _finished(pull_back(records, seeds, places), places, [seed for _, seed in seeds])
        gradients = iter(tensors) if current_interceptor.value else map(adapter.unwrap, tensors)
        return tuple(trees.unflatten(structure, [source and next(gradients) for source in sources]))

    def leave(tree: Any) -> Any:
        leaves, structure = trees.flatten(tree)
        return trees.unflatten(structure, map(marshaller.unwrap, leaves))

    return (leave(result), pullback, leave(aux)) if has_aux else (leave(result), pullback)


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `function`'s scalar value, and its gradient by the arguments at `argnums`.

    One position gives one gradient, and a sequence of them a tuple. With `has_aux`, `function` returns
    `(value, aux)`, and the result is `((value, aux), gradient)`.
    """
    _require_function("value_and_grad", function)
    positions = as_ints(argnums, "value_and_grad: argnums")

    @functools.wraps(function, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        chosen = [position % len(args) for position in positions if -len(args) <= position < len(args)]
        if len(set(chosen)) != len(positions):
            raise ArgumentError(
                f"value_and_grad: argnums={argnums} must name distinct ones of the {len(args)} arguments"
            )

        def of_primals(*primals: Any) -> Any:
            replaced = dict(zip(chosen, primals, strict=True))
            return function(*(replaced.get(position, arg) for position, arg in enumerate(args)), **kwargs)

        value, pullback, *aux = vjp(of_primals, *(args[position] for position in chosen), has_aux=has_aux)
        tensor = as_tensor(value)
        if tensor is None or tensor.ndim or not tensor.dtype.is_floating_point:
            found = type(value).__name__ if tensor is None else tensor.spec
            raise ArgumentTypeError(f"value_and_grad: the value must be a floating-point scalar, got {found}")
        gradients = pullback(1.0)
        gradient = gradients if isinstance(argnums, Iterable) else gradients[0]
        return ((value, *aux) if has_aux else value), gradient

    return evaluate


def _require_function(name: str, function: Any) -> None:
    if not callable(function):
        raise ArgumentTypeError(f"{name}: expected a function, got {type(function).__name__}")


def _as_primal(marshaller: Marshaller, leaf: Any) -> Tensor:
    tensor = marshaller.wrap(leaf)
    if tensor is None or not tensor.dtype.is_floating_point:
        found = type(leaf).__name__ if tensor is None else tensor.spec
        raise ArgumentTypeError(
            f"vjp: a primal must be a floating-point array, got {found}; close over the rest"
        )
    return tensor


def _as_result(leaf: Any) -> Tensor | None:
    if leaf is not None and adapter_for(leaf) is None:
        raise ArgumentTypeError(
            f"vjp: the result must be made of arrays, got {type(leaf).__name__}; see has_aux"
        )
    return as_tensor(leaf)


def _as_cotangent(leaf: Any, spec: Spec) -> Tensor:
    if not spec.ndim and (number := as_number(leaf)) is not None:
        return filled(spec, number)
    tensor = as_tensor(leaf)
    if tensor is None or (spec.dtype.is_floating_point and tensor.dtype is not spec.dtype):
        found = type(leaf).__name__ if tensor is None else tensor.dtype
        raise ArgumentTypeError(
            f"pullback: the cotangent must be an array of {spec.dtype}, as the result is; got {found}"
        )
    if tensor.shape != spec.shape:
        raise ArgumentError(
            f"pullback: the cotangent has shape {tensor.shape}, but the result has {spec.shape}"
        )
    require_one_device([tensor.spec, spec])
    return tensor


def _finished(gradients: Sequence[Tensor], primals: Sequence[Place], seeds: Sequence[Tensor]) -> list[Tensor]:
    """Gradients that are laid out as their primals, and safe to write into.

    A rule may write in another layout, hand a cotangent on as it is, or broadcast one.
    """
    taken = {seed.buffer.root for seed in seeds}
    finished = []
    for tensor, primal in zip(gradients, primals, strict=True):
        order = primal.view.spec.order
        if tensor.buffer.root in taken or not tensor.spec.is_dense_in(order):
            tensor = convert(tensor, tensor.dtype, order)
        taken.add(tensor.buffer.root)
        finished.append(tensor)
    return finished
