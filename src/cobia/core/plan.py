"""Plans are data: lists of commands whose operands are (base, offset) pairs. One executor runs them all."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

from cobia.core.device import Device

S = TypeVar("S")  # A device's type of stream.
Launcher = Callable[[tuple[int, ...], S], None]  # Enqueues a call on these addresses.

# A plan's bases are its problem's operands, numbered from 0, and these two.
WORKSPACE = -1
NULL = -2


class Pointer(NamedTuple):
    """So many bytes past a base, whose address is known only when the plan runs."""

    base: int
    offset: int = 0


pointer_to = lru_cache(4096)(Pointer)  # A function may keep hundreds of plans, with mostly the same ones.


@dataclass(frozen=True)
class Call(Generic[S]):
    """What a command does, apart from where. On a GPU its fields are plain values: no handle, no address."""

    def load(self, device: Device) -> Launcher[S]:
        """Compile and build all that is needed, so that the launcher never allocates, compiles or waits."""
        raise NotImplementedError

    def loaded(self, device: Device) -> Launcher[S]:
        """`load`, once for all the plans that share this call."""
        return self._launchers.get(device) or self._launchers.setdefault(device, self.load(device))

    def preload(self, device: Device, launcher: Launcher[S]) -> None:
        """Spare `load` the work, where planning had to do it."""
        self._launchers[device] = launcher

    @cached_property
    def _launchers(self) -> dict[Device, Launcher[S]]:
        return {}

    def in_graph(self, read_only: tuple[bool, ...]) -> Call[S]:
        """The call for a CUDA graph in which nothing writes the operands that are flagged."""
        return self


class Command(NamedTuple):
    call: Call[Any]
    operands: tuple[Pointer, ...]


@dataclass(frozen=True)
class Plan:
    """A way to solve one problem: commands that run in order, on one stream."""

    name: str = "nothing to do"
    commands: tuple[Command, ...] = ()
    workspace: int = 0  # Bytes.
    deterministic: bool = True
    provisional: bool = False  # There is a faster one, which takes longer to build.

    def rebased(self, operands: Sequence[Pointer], workspace_offset: int = 0) -> Plan:
        """As a part of a larger plan, in which its operands are these, and its workspace starts there."""
        bases = (*operands, Pointer(NULL), Pointer(WORKSPACE, workspace_offset))
        commands = tuple(
            Command(
                call, tuple([pointer_to(bases[base].base, bases[base].offset + at) for base, at in pointers])
            )
            for call, pointers in self.commands
        )
        return Plan(
            self.name, commands, workspace_offset + self.workspace, self.deterministic, self.provisional
        )

    def in_graph(self, read_only: Collection[int]) -> Plan:
        """The plan for a CUDA graph of its own, in which nothing writes these bases."""

        @cache  # Commands that shared a call, and so its launcher, still do.
        def specialize(call: Call[Any], flags: tuple[bool, ...]) -> Call[Any]:
            return call.in_graph(flags)

        def specialized(command: Command) -> Command:
            call = specialize(command.call, tuple([base in read_only for base, _ in command.operands]))
            return command if call is command.call else Command(call, command.operands)

        return replace(self, commands=tuple(map(specialized, self.commands)))


def concatenate(name: str, plans: Iterable[Plan], workspace: int = 0) -> Plan:
    """Plans on the same bases, in turn. Their commands address `workspace` bytes, if they claim fewer."""
    commands: list[Command] = []
    deterministic, provisional = True, False
    for plan in plans:
        commands += plan.commands
        workspace, deterministic = max(workspace, plan.workspace), deterministic and plan.deterministic
        provisional |= plan.provisional
    return Plan(name, tuple(commands), workspace, deterministic, provisional)


class Executor:
    """A plan, loaded on a device. Eager calls, races and graph capture all come through here."""

    __slots__ = ("_steps", "plan", "workspace")

    def __init__(self, plan: Plan, device: Device) -> None:
        self.plan, self.workspace = plan, plan.workspace
        self._steps = [(call.loaded(device), _resolver(operands)) for call, operands in plan.commands]

    def run(self, addresses: Sequence[int], workspace: int, stream: object) -> None:
        """Enqueue the commands, given the address of each base."""
        bases = (*addresses, 0, workspace)
        for launch, resolve in self._steps:
            launch(resolve(bases), stream)


@lru_cache(4096)
def _resolver(operands: tuple[Pointer, ...]) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
    if len(operands) > 1 and not any(offset for _, offset in operands):  # Most eager calls: stay in C.
        return itemgetter(*(base for base, _ in operands))
    return lambda bases: tuple([bases[base] + offset for base, offset in operands])
