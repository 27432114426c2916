"""From the arguments of `export` to the calls that it traces."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from cobia.compiler.calls import as_calls, positional_names
from cobia.compiler.function import reads_live
from cobia.core.device import Device
from cobia.core.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from cobia.exporting.signature import require_text

DEFAULT_NAME = "main"


class Example(NamedTuple):
    """A call. `function` takes one dict like `arguments`."""

    function: Callable[[dict[str, Any]], Any]
    arguments: dict[str, Any]
    parameters: tuple[str, ...]  # Those of them that can be given by position.
    device: Device | None = None  # A model's own, to which it would move arrays from the host.
    freeze: bool = True


Adapt = Callable[[Any, tuple[Any, ...], dict[str, Any]], Example]


def examples_of(function: Any, example_args: Any, adapt: Adapt) -> Iterator[tuple[str, Example]]:
    """Each with the name of its entry point."""
    if not isinstance(function, Mapping):
        function, example_args = {DEFAULT_NAME: function}, {DEFAULT_NAME: example_args}
    if not function or not isinstance(example_args, Mapping) or example_args.keys() != function.keys():
        raise ArgumentError(f"example_args must be a dict with the names of the entry points, {[*function]}")
    for name, each in function.items():
        calls = example_args[name] if type(example_args[name]) is list else [example_args[name]]
        if not calls:
            raise ArgumentError(f"the list of calls for {name!r} is empty. A call with no arguments is ()")
        for args, kwargs in as_calls(calls):
            yield require_text("an entry point's name", name), adapt(each, args, kwargs)


def example_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Example:
    if hasattr(function, "_as_example"):  # A model of a package above this one, which is no plain callable.
        return function._as_example(args, kwargs)  # type: ignore[no-any-return]
    if not callable(function):
        raise ArgumentTypeError(f"expected a function or a model, got {type(function).__name__}")
    if any(base.__module__.startswith("torch.nn.") for base in type(function).__mro__):
        raise ArgumentTypeError("a module of PyTorch's is exported by `cobia.torch.export`")
    arguments, parameters = by_name(function, args, kwargs)

    def call(given: dict[str, Any]) -> Any:
        positional = [given[name] for name in parameters[: len(args)]]
        return function(*positional, **{name: given[name] for name in kwargs})

    device = getattr(getattr(function, "__self__", function), "device", None)
    return Example(call, arguments, parameters, device, not reads_live(function))


def by_name(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """All the arguments, and the names of those that can be given by position."""
    with suppress(ValueError):  # Some callables have no signature.
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(
                f"the function cannot take the example: {error}. A call is a tuple of arguments or a dict "
                "of keyword arguments, and a list is several calls"
            ) from None
    arguments = dict(zip(positional_names(function), args, strict=False)) | kwargs
    return arguments, tuple(takewhile(arguments.__contains__, positional_names(function)))


def cpu_error(subject: str) -> UnsupportedError:
    return UnsupportedError(
        f"{subject} on the CPU, and the CPU backend cannot be exported. A program holds kernels that were "
        "tuned on a GPU: move the model and its example there"
    )


def data_error(where: object) -> UnsupportedError:
    return UnsupportedError(f"a size or a branch depends on data, and a program's are fixed: {where}")
