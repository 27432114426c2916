"""What dispatch needs from a device. Backends load by name, on first use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias

from cobia.core import forks
from cobia.core.buffer import Buffer
from cobia.core.device import Device
from cobia.core.layout import Spec
from cobia.core.op import Op
from cobia.core.options import Options
from cobia.core.plan import Call, Plan, S


class _DeviceStream(Protocol):
    @property
    def handle(self) -> int: ...


Stream: TypeAlias = _DeviceStream | None  # Of whichever backend. The CPU has none.


class Problem(NamedTuple):
    """All that the choice of a plan may depend on."""

    op: Op
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    options: Options

    @property
    def operands(self) -> tuple[Spec, ...]:
        return self.inputs + self.outputs

    @property
    def allows_tensor_cores(self) -> bool:
        """For a product or a convolution: whether its factors have 16 bits, or may be rounded to TF32."""
        return self.inputs[0].dtype.is_low_precision or self.options.tf32

    @property
    def nbytes(self) -> int:
        """Of its operands, and of the arrays that they stand for between the parts of a compound op."""
        return sum(spec.nbytes for spec in self.operands) + self.op.intermediate_bytes(self.inputs)

    def __str__(self) -> str:
        return f"{self.op.name}({', '.join(map(str, self.inputs))}) -> {', '.join(map(str, self.outputs))}"


class Verdict(NamedTuple):
    """How one candidate fared."""

    name: str
    seconds: float | None = None
    workspace: int | None = None
    deterministic: bool | None = None
    refused: str | None = None
    chosen: bool = False


class Backend(Protocol[S]):
    """A device whose streams are of the type `S`."""

    device: Device

    def current_stream(self) -> S:
        """The calling thread's stream on this device, made ready for use."""

    def allocate(self, nbytes: int, stream: S) -> Buffer: ...

    def trim_cache(self, nbytes: int) -> None:
        """So many bytes have been freed, in blocks whose sizes are unlikely to be asked for again."""

    def order(self, buffer: Buffer, stream: S, write: bool) -> None:
        """Make `stream` wait for what other streams have yet to do with `buffer`."""

    def copy(self, destination: int, source: int, nbytes: int, stream: S) -> None:
        """Copy between this device and any other memory. Host memory is done with on return."""

    def memcpy(self, nbytes: int) -> Call[S]:
        """The call that copies on this device, to its first operand from its second."""

    def follow(self, stream: S, other: S) -> None:
        """Make `stream` wait for what is now queued on `other`."""

    def outside_capture(self) -> AbstractContextManager[None]:
        """If the current stream is being recorded, the block's work goes to another and is done at once."""

    def fork(self, stream: S) -> AbstractContextManager[S]:
        """Gives a second stream, which starts from where `stream` is now and joins it after the block."""

    def plan(self, problem: Problem) -> Plan: ...

    def plan_each(self, plan: Callable[[Problem], Plan], problems: Sequence[Problem]) -> list[Plan]:
        """`plan` of each problem, side by side if that saves time."""

    def apart(self) -> AbstractContextManager[None]:
        """For a thread of our own, whose planning must not disturb the user's streams or captures."""

    def explain(self, problem: Problem) -> list[Verdict]: ...

    def time(self, plan: Plan, problem: Problem) -> float:
        """The seconds that one run takes, on scratch operands."""

    def capture(self, work: Callable[[S], None]) -> Callable[[S], None]:
        """Something that does what `work(stream)` does, with as little host time as the device allows."""

    def timed(self, work: Callable[[S], None], stream: S) -> Callable[[], float | None]:
        """Do `work(stream)`. The result gives the device's seconds for it, or None until it is done."""

    def is_capturing(self, stream: S) -> bool:
        """Whether someone else is recording this stream's work."""


_backends: dict[Device, Backend[Stream]] = {}
_loading = forks.new_lock()


def backend_for(device: Device) -> Backend[Stream]:
    if device not in _backends:
        with _loading:
            if device not in _backends:
                _backends[device] = forks.import_module(f"cobia.{device.type}.backend").create(device)
    return _backends[device]
