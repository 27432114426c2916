"""From a recording to a Python function that repeats it. For `a + b` on tensors that is

    def replay(array0, array1):
        buffer0, address0 = array0.buffer, array0.address
        buffer1, address1 = array1.buffer, array1.address
        stream = backend.current_stream()
        if buffer0.stream is not stream: acquire(buffer0, backend, stream)
        if buffer1.stream is not stream: acquire(buffer1, backend, stream)
        buffer2 = backend.allocate(c0, stream); address2 = buffer2.address
        c1((address0, address1, address2, ), stream)
        return Tensor(buffer2, address2, c2)

A replay is given arrays of the recorded layouts. It checks all else that the recording depends on, which is
how they share memory, and returns `MISS` before it has done anything if that differs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from cobia.core import dispatch, write_watch
from cobia.core.adapter import Adapter, external_allocator
from cobia.core.layout import Spec
from cobia.core.plan import NULL, WORKSPACE, Pointer
from cobia.core.recording import Recording, Step
from cobia.core.tensor import Tensor

Replay = Callable[..., Any]
MISS = object()


def replay_of(recording: Recording, result: Any, adapter: Adapter | None) -> Replay | None:
    """`adapter` is that of the arrays, unless they are tensors. None if the call cannot be repeated."""
    writer = _TensorWriter(recording) if adapter is None else _ForeignWriter(recording, adapter)
    return writer.replay(result)


class _Writer:
    """Writes the source. Sizes, Specs and launchers are free variables, so that calls share their code."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._count = recording, len(recording.arrays)
        self._lines: list[str] = []
        self._values: list[Any] = []
        self._returned: set[int] = set()  # The bases of the results.
        self._ready = {NULL}  # Those that have been allocated, or acquired for reading.
        outputs = {base for step in recording.steps for base, _ in step.outputs}
        self._written = sorted(base for base in outputs if 0 <= base < self._count)  # Of the call's arrays.

    def replay(self, result: Any) -> Replay | None:
        recording = self._recording
        self._start()
        returned = self._expression(result)
        if not recording.is_repeatable:
            return None
        for base, buffer in recording.fixed.items():
            self._add(f"buffer{base} = {self._name(buffer)}; address{base} = buffer{base}.address")
        last_use = {base: step for step in recording.steps for base, _ in (*step.inputs, *step.outputs)}
        for step in recording.steps:
            self._run(step)
            for base in sorted({base for base, _ in (*step.inputs, *step.outputs)} - self._returned):
                if base in recording.new and last_use[base] is step:
                    self._add(f"del buffer{base}")
        names = ", ".join(["backend", *(f"c{n}" for n in range(len(self._values)))])
        body = "".join(f"\n        {line}" for line in [*self._lines, f"return {returned}"])
        source = f"def bind({names}):\n    def replay({self._parameters()}):{body}\n    return replay"
        replay, guard = _compiled(source)(recording.backend, *self._values), recording.guard
        return replay if guard is None else lambda *arrays: guard(partial(replay, *arrays))

    def _run(self, step: Step) -> None:
        executor, operands, backend = step.executor, [*step.inputs, *step.outputs], self._recording.backend
        assert backend is not None
        for base, _ in operands:
            if base not in self._ready:
                self._ready.add(base)
                (self._allocate if base in self._recording.new else self._acquire)(base)
        written = [base for base, _ in step.outputs if base not in self._recording.new]
        for base in written:
            is_due = f"buffer{base}.stream is not stream or buffer{base}.readers or watched"
            self._add(f"if {is_due}: acquire(buffer{base}, backend, stream, write=True)")
        if executor.workspace:
            self._add(f"scratch = {self._memory(executor.workspace, None)}; workspace = scratch.address")
        elif any(base == WORKSPACE for _, pointers in executor.plan.commands for base, _ in pointers):
            self._add("workspace = 0")
        for call, pointers in executor.plan.rebased(operands).commands:
            addresses = "".join(f"{self._address(pointer)}, " for pointer in pointers)
            self._add(f"{self._name(call.loaded(backend.device))}(({addresses}), stream)")
        if executor.workspace:
            self._add("del scratch")
        for base in written:
            self._add(f"(buffer{base} if buffer{base}.parent is None else buffer{base}.root).version += 1")

    def _allocate(self, base: int) -> None:
        memory = self._memory(self._recording.new[base].nbytes, self._recording.new[base])
        self._add(f"buffer{base} = {memory}; address{base} = buffer{base}.address")

    def _acquire(self, base: int) -> None:
        self._add(f"if buffer{base}.stream is not stream: acquire(buffer{base}, backend, stream)")

    def _address(self, pointer: Pointer) -> str:
        base, offset = pointer
        if base == NULL:
            return self._name(offset)
        start = "workspace" if base == WORKSPACE else f"address{base}"
        return f"{start} + {self._name(offset)}" if offset else start

    def _expression(self, result: Any) -> str:
        if result is None:
            return "None"
        if isinstance(result, tuple):
            items = f"({''.join(f'{self._expression(item)}, ' for item in result)})"
            return items if type(result) is tuple else f"{self._name(type(result))}(*{items})"
        base = self._recording.position(result)
        return self._new_array(result) if base is None else f"array{base}"

    def _refuse(self) -> str:
        self._recording.is_repeatable = False
        return ""

    def _miss_if(self, condition: str) -> None:
        self._add(f"if {condition}: return MISS")

    def _add(self, line: str) -> None:
        self._lines.append(line)

    def _name(self, value: Any) -> str:
        self._values.append(value)
        return f"c{len(self._values) - 1}"

    def _parameters(self) -> str:
        raise NotImplementedError

    def _start(self) -> None:
        """Unpack and check the arrays, and find the stream."""
        raise NotImplementedError

    def _memory(self, nbytes: int, spec: Spec | None) -> str:
        raise NotImplementedError

    def _new_array(self, result: Any) -> str:
        raise NotImplementedError


class _TensorWriter(_Writer):
    def _parameters(self) -> str:
        return ", ".join(f"array{base}" for base in range(self._count))

    def _start(self) -> None:
        recording, distinct = self._recording, {}
        for at, tensor in enumerate(recording.arrays):
            if type(tensor) is not Tensor:
                self._take_number(at)
                continue
            pointer, first = recording.pointer(tensor), recording.position(tensor)
            if first != at:
                self._miss_if(f"array{at} is not array{first}")
            elif pointer.base != at:  # Its views were taken for the earlier array's.
                self._miss_if(f"array{at}.buffer is not buffer{pointer.base}")
                self._miss_if(f"array{at}.address != {self._address(pointer)}")
            else:
                self._add(f"buffer{at}, address{at} = array{at}.buffer, array{at}.address")
                distinct[at] = tensor.buffer
        for base in self._written:
            self._miss_if(f"not buffer{base}.writable")
            for other in distinct.keys() - {base}:
                if distinct[base].overlaps(distinct[other]):
                    self._refuse()
                a, b = f"buffer{base}", f"buffer{other}"  # This is `overlaps`, without the call.
                self._miss_if(f"-{b}.nbytes < {b}.address - {a}.address < {a}.nbytes")
        if recording.steps:
            self._add("stream = backend.current_stream()")

    def _take_number(self, at: int) -> None:
        recording = self._recording
        if any(at == base for step in recording.steps for base, _ in step.inputs):
            self._ready.add(at)
            self._add(f"address{at} = {self._name(recording.numbers[at][1])}(array{at})")
        else:  # Its value went some other way.
            self._refuse()

    def _memory(self, nbytes: int, spec: Spec | None) -> str:
        if external_allocator.value is not None:  # Whether there is one is a part of the key.
            return f"allocate(backend, stream, {self._name(nbytes)}, {self._name(spec)})"
        return f"backend.allocate({self._name(nbytes)}, stream)"

    def _new_array(self, result: Any) -> str:
        if type(result) is not Tensor or not self._recording.knows(result.buffer):
            return self._refuse()
        pointer = self._recording.pointer(result)
        self._returned.add(pointer.base)
        return f"Tensor(buffer{pointer.base}, {self._address(pointer)}, {self._name(result.spec)})"


class _ForeignWriter(_Writer):
    """Each array comes with its address. They are only read, and on the stream that their library is on."""

    def __init__(self, recording: Recording, adapter: Adapter) -> None:
        super().__init__(recording)
        self._adapter = adapter
        self._specs: dict[int, Spec] = {}  # Of the results.
        self._ready.update(range(self._count))

    def _parameters(self) -> str:
        return ", ".join(f"seen{base}" for base in range(self._count))

    def _start(self) -> None:
        recording, backend = self._recording, self._recording.backend
        # An array that was not wrapped has been read as a plain value.
        if backend is None or self._written or len(recording.wrapped) != self._count:
            self._refuse()
            return
        if any(tensor.device is not backend.device or not tensor.numel() for tensor in recording.wrapped):
            self._refuse()
        for at, array in enumerate(recording.arrays):
            self._add(f"array{at}, address{at} = seen{at}")
            if (first := recording.position(array)) != at:
                self._miss_if(f"array{at} is not array{first}")
        self._add("backend.current_stream()")  # It readies the thread, and raises for an earlier bad index.
        self._add(f"pool = {self._name(self._adapter)}.allocator(backend.device); stream = pool.stream")
        self._miss_if("backend.is_capturing(stream)")  # Dispatch keeps the plans that their graphs use.

    def _allocate(self, base: int) -> None:
        if base in self._specs:
            self._add(f"array{base}, address{base} = pool.new_array({self._name(self._specs[base])})")
        else:
            super()._allocate(base)

    def _memory(self, nbytes: int, spec: Spec | None) -> str:
        return f"pool.allocate({self._name(nbytes)}, None)"

    def _new_array(self, result: Any) -> str:
        if (tensor := self._recording.unwrapped.get(id(result))) is None:
            return self._refuse()
        (base, offset), spec = self._recording.pointer(tensor), tensor.spec
        whole = self._recording.new.get(base)
        is_whole = whole and not offset and spec.is_dense and 0 < spec.nbytes == whole.nbytes
        if not is_whole or base in self._returned:
            return self._refuse()
        self._returned.add(base)
        self._specs[base] = spec
        return f"array{base}"


@lru_cache(1024)
def _compiled(source: str) -> Callable[..., Replay]:
    names: dict[str, Any] = {"__name__": __name__, "MISS": MISS, "Tensor": Tensor}
    names |= {"acquire": dispatch.acquire, "allocate": dispatch.allocate, "watched": write_watch.all_spans}
    exec(compile(source, f"{__file__} (generated)", "exec"), names)
    return names["bind"]  # type: ignore[no-any-return]
