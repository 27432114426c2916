"""`load_exported`: an exported program in Python, with state of its own."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from cobia.compiler.replay import HOT_CALLS, Replayer
from cobia.compiler.shared_arena import SharedArena
from cobia.core import dispatch, forks
from cobia.core.arrays import Marshaller
from cobia.core.backend import Stream
from cobia.core.device import CPU, as_device
from cobia.core.errors import ArgumentError, ArgumentTypeError, Error, TraceError, UnsupportedError
from cobia.core.interceptor import current_interceptor
from cobia.core.layout import Spec, dense
from cobia.core.tensor import Tensor
from cobia.exporting.manifest import Entry, Port
from cobia.exporting.program import Program
from cobia.exporting.signature import filled, named_leaves
from cobia.ops.conversion import convert
from cobia.ops.random import signed_seed


class EntryPoint(NamedTuple):
    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


def load_exported(path: str | os.PathLike[str], device: str = "cuda") -> Instance:
    """The program that `export` wrote, ready to call. The file holds GPU code: load only what you trust."""
    try:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentTypeError(f"path must be a path, got {type(path).__name__}")
        if as_device(device) is CPU:
            raise UnsupportedError("an exported program runs only on a GPU")
        return Instance(Program(Path(path).expanduser(), as_device(device)))
    except Error as error:
        error.op = "load_exported"
        raise


class Instance:
    """Call it as the function was called. With several entry points, call `instance[name]`.

    `entries` has a `name`, `inputs` and `outputs` for each entry point at each of its shapes.
    """

    def __init__(self, program: Program) -> None:
        manifest, backend = program.manifest, program.backend
        self.device, self.metadata = program.device, MappingProxyType(manifest.metadata)
        self.entries = tuple(EntryPoint(*entry[:3]) for entry in manifest.entries)
        self._program, self._arena = program, SharedArena(backend)
        self._state = backend.allocate(program.state_bytes, backend.current_stream())
        self._by_name: dict[str, list[_Runner]] = {}
        for entry in manifest.entries:
            self._by_name.setdefault(entry.name, []).append(_Runner(entry, program))
        self._lock = forks.new_lock()
        self.reset()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(self._by_name) != 1:
            raise ArgumentError(f"the program has the entry points {[*self._by_name]}. Call one by `[name]`")
        return self._call(*self._by_name.values(), *args, **kwargs)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if not isinstance(name, str) or name not in self._by_name:
            raise ArgumentError(f"there is no entry point {name!r}; there are {[*self._by_name]}")
        return partial(self._call, self._by_name[name])

    def instance(self) -> Instance:
        """Another one, on the same weights, whose state is as in the file."""
        return Instance(self._program)

    def reset(self) -> None:
        """Put the state back as it is in the file."""
        with self._lock:
            self._program.reset.run(
                [self._program.constants.address, self._state.address], 0, self._acquire()
            )

    def manual_seed(self, seed: int) -> None:
        """Start its random numbers afresh. They are those that follow `cb.manual_seed(seed)`."""
        program, words = self._program, np.array([signed_seed(seed), 0], np.int64)
        with self._lock:
            for block, (_, offset) in zip(program.manifest.blocks, program.places, strict=True):
                if block.role == "random":  # Zeros for alignment may come before it.
                    end = self._state.address + offset + block.nbytes
                    program.backend.copy(end - words.nbytes, words.ctypes.data, words.nbytes, self._acquire())

    def _acquire(self) -> Stream:
        if current_interceptor.value is not None:
            raise TraceError("an exported program cannot be used inside `compile`, `vjp` or `export`")
        backend = self._program.backend
        stream = backend.current_stream()
        dispatch.acquire(self._program.constants, backend, stream)
        dispatch.acquire(self._state, backend, stream, write=True)
        return stream

    def _call(self, runners: Sequence[_Runner], /, *args: Any, **kwargs: Any) -> Any:
        with Marshaller(lasting=False) as marshaller, self._lock:
            runner, tensors = _match(runners, marshaller, args, kwargs)
            if runner.replayer is None:
                schedule = self._program.schedule(runner.entry, self._state)
                in_place = frozenset(schedule.arguments[at] for at in runner.written)
                runner.replayer = Replayer(schedule, self._arena, in_place, HOT_CALLS)
            outputs = runner.run(tensors, runner.replayer, self._acquire())
            if tensors and tensors[0].device is CPU:
                outputs = [x.to(CPU) for x in outputs]
            return filled(runner.entry.result, list(map(marshaller.unwrap, outputs)))


class _Runner:
    """One entry of one instance."""

    replayer: Replayer | None = None  # Made at the first call, since it takes a place in the arena.

    def __init__(self, entry: Entry, program: Program) -> None:
        self.entry, self._backend = entry, program.backend
        self.written = [base for base in entry.writes if base < len(entry.inputs)]
        self._inputs, self._outputs = (
            [dense(port.shape, port.dtype, program.device) for port in ports]
            for ports in (entry.inputs, entry.outputs)
        )

    def run(self, given: Sequence[Tensor], replayer: Replayer, stream: Stream) -> list[Tensor]:
        backend = self._backend
        inputs = [x if x.spec == spec else _as(x, spec) for x, spec in zip(given, self._inputs, strict=True)]
        for at in self.written:
            name, others = self.entry.inputs[at].name, [*given[:at], *given[at + 1 :]]
            if not given[at].buffer.writable or any(map(given[at].may_overlap, others)):
                raise ArgumentError(
                    f"{name!r} is written into, so it cannot be read-only or overlap an input"
                )
        for at, tensor in enumerate(inputs):
            dispatch.acquire(tensor.buffer, backend, stream, write=at in self.written)
        buffers = [dispatch.allocate(backend, stream, spec.nbytes, spec) for spec in self._outputs]
        if self.entry.commands:
            replayer.run([x.address for x in (*inputs, *buffers)], stream)  # type: ignore[attr-defined]
        for at in self.written:
            inputs[at].buffer.root.version += 1
            if inputs[at] is not given[at]:
                given[at].copy_(inputs[at])
        return [Tensor(x, x.address, spec) for x, spec in zip(buffers, self._outputs, strict=True)]


def _as(tensor: Tensor, spec: Spec) -> Tensor:
    if tensor.device not in (CPU, spec.device):
        raise ArgumentError(f"an input is on {tensor.device}, and the program on {spec.device}")
    moved = tensor.to(spec.device)
    return moved if moved.spec == spec else convert(moved, spec.dtype, tuple(range(spec.ndim)))


def _match(
    runners: Sequence[_Runner], marshaller: Marshaller, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[_Runner, list[Tensor]]:
    """The entry that takes these arguments, and its inputs in order."""
    for runner in runners:
        entry = runner.entry
        positional = dict(zip(entry.parameters, args, strict=False))
        if len(args) > len(positional) or not positional.keys().isdisjoint(kwargs):
            continue
        given = positional | dict(kwargs)
        leaves = dict(given) if given.keys() == {port.name for port in entry.inputs} else named_leaves(given)
        tensors = [_tensor(marshaller, leaves.pop(port.name, None)) for port in entry.inputs]
        fit = [x for x, port in zip(tensors, entry.inputs, strict=True) if x is not None and _fits(x, port)]
        if len(fit) == len(tensors) and _are_as_fixed(entry, given, leaves):
            return runner, fit
    forms = dict.fromkeys(_describe(each.entry) for each in runners)
    got = [_show(marshaller, x) for x in args] + [f"{k}={_show(marshaller, x)}" for k, x in kwargs.items()]
    raise ArgumentError(
        f"{runners[0].entry.name!r} was exported for {' or '.join(forms)}; got ({', '.join(got)})"
    )


def _tensor(marshaller: Marshaller, value: Any) -> Tensor | None:
    return marshaller.wrap(np.asarray(value) if isinstance(value, np.generic) else value)


def _fits(tensor: Tensor, port: Port) -> bool:
    return tensor.shape == port.shape and tensor.dtype is port.dtype


def _are_as_fixed(entry: Entry, given: Collection[str], leaves: Mapping[str, Any]) -> bool:
    """An argument that was compiled in may be left out, but only as a whole."""
    due = {name: x for name, x in entry.fixed.items() if name in leaves or name.partition(".")[0] in given}
    return due == {name: ascii(x) for name, x in leaves.items()}


def _describe(entry: Entry) -> str:
    arrays = [f"{name}={dtype}{list(shape)}" for name, dtype, shape in entry.inputs]
    return f"({', '.join([*arrays, *(f'{name}={value}' for name, value in entry.fixed.items())])})"


def _show(marshaller: Marshaller, value: Any) -> str:
    tensor = marshaller.wrap(value)
    return reprlib.repr(value) if tensor is None else f"{tensor.dtype}{list(tensor.shape)}"
