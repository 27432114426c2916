"""What dispatch needs from a device. Backends load by name, on first use."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from cobia.core.buffer import Buffer
from cobia.core.device import Device
from cobia.core.layout import Spec
from cobia.core.op import Op
from cobia.core.options import Options


class Problem(NamedTuple):
    """All that the choice of a plan may depend on."""

    op: Op
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    options: Options

    @property
    def operands(self) -> tuple[Spec, ...]:
        return self.inputs + self.outputs

    def __str__(self) -> str:
        return f"{self.op.name}({', '.join(map(str, self.inputs))}) -> {', '.join(map(str, self.outputs))}"


class Plan:
    """A built way to solve one problem."""

    name = "nothing to do"
    workspace = 0  # Bytes of scratch memory that `run` needs.
    deterministic = True

    def run(self, pointers: Sequence[int], workspace: int, stream: Any) -> None:
        """Enqueue the work, given the addresses of the inputs and then the outputs.

        On a GPU it never allocates, compiles or synchronises, so eager calls, tuning and capture share it.
        """

    def in_graph(self, settled: Collection[int]) -> Plan:
        """The plan for a CUDA graph in which nothing writes the inputs at these positions."""
        return self


class Verdict(NamedTuple):
    """How one candidate fared."""

    name: str
    seconds: float | None = None
    workspace: int | None = None
    deterministic: bool | None = None
    refused: str | None = None
    chosen: bool = False


class Backend(Protocol):
    device: Device

    def current_stream(self) -> Any:
        """The calling thread's stream on this device, made ready for use."""

    def allocate(self, nbytes: int, stream: Any) -> Buffer: ...

    def order(self, buffer: Buffer, stream: Any, write: bool) -> None:
        """Make `stream` wait for what other streams have yet to do with `buffer`."""

    def copy(self, destination: int, source: int, nbytes: int, stream: Any) -> None:
        """Copy between this device and any other memory. Host memory is done with on return."""

    def copy_within(self, destination: int, source: int, nbytes: int, stream: Any) -> None:
        """Copy on this device, without waiting."""

    def follow(self, stream: Any, other: Any) -> None:
        """Make `stream` wait for what is now queued on `other`."""

    def outside_capture(self) -> AbstractContextManager[None]:
        """If the current stream is being recorded, the block's work goes to another and is done at once."""

    def beside(self, stream: Any) -> AbstractContextManager[Any]:
        """Gives a second stream, which starts from where `stream` is now and joins it after the block."""

    def plan(self, problem: Problem) -> Plan: ...

    def plan_each(self, plan: Callable[[Problem], Plan], problems: Sequence[Problem]) -> list[Plan]:
        """`plan` of each problem, side by side if that saves time."""

    def explain(self, problem: Problem) -> list[Verdict]: ...

    def time(self, plan: Plan, problem: Problem) -> float:
        """The seconds that one run takes, on scratch operands."""

    def capture(self, work: Callable[[Any], None]) -> Callable[[Any], None]:
        """Something that does what `work(stream)` does, with as little host time as the device allows."""

    def is_capturing(self, stream: Any) -> bool:
        """Whether someone else is recording this stream's work."""


_backends: dict[Device, Backend] = {}
_loading = threading.RLock()


def backend_for(device: Device) -> Backend:
    if device not in _backends:
        with _loading:
            if device not in _backends:
                _backends[device] = importlib.import_module(f"cobia.{device.type}.backend").create(device)
    return _backends[device]
