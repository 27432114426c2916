"""A file on a GPU: the weights, kernels and plans that all its instances share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, assert_never

from cobia.compiler.graph import Kind, Storage
from cobia.compiler.schedule import Replayable
from cobia.core.backend import backend_for
from cobia.core.buffer import Buffer
from cobia.core.device import Device
from cobia.core.layout import dense
from cobia.core.plan import WORKSPACE, Call, Command, Executor, Plan, Pointer
from cobia.core.warn import warn
from cobia.cuda.plan.commands import Memcpy, Memset
from cobia.cuda.plan.params import workspace_layout
from cobia.driver.context import get_context
from cobia.exporting import container
from cobia.exporting.container import Arrays
from cobia.exporting.engines import Engines
from cobia.exporting.kernels import load_launch, load_module
from cobia.exporting.manifest import Copy, Cublaslt, Cudnn, Entry, Fill, Launch, Manifest, StoredCall

CONSTANTS, STATE = range(2)


class Program:
    def __init__(self, path: Path, device: Device) -> None:
        with container.reading(path) as (manifest, arrays):
            self.manifest, self.device = manifest, device
            self.backend, self._context = backend_for(device), get_context(device.ordinal)
            with self._context:
                self._calls = self._load_calls(arrays)
            self._load_blocks(arrays)

    def schedule(self, entry: Entry, state: Buffer) -> Replayable:
        """Its fixed buffers are the constants, and an instance's state."""
        inputs, outputs = (
            [Storage(kind, dense(port.shape, port.dtype, self.device)) for port in ports]
            for kind, ports in ((Kind.ARGUMENT, entry.inputs), (Kind.TEMPORARY, entry.outputs))
        )
        ports = len(inputs) + len(outputs)
        bases = [*map(Pointer, range(ports)), *(Pointer(ports + base, at) for base, at in self.places)]
        plan, has_grown = self._plan(entry)
        read_only = set(range(ports + 2)) - {bases[base].base for base in entry.writes}
        branches = [] if has_grown else list(entry.branches)  # They would share the workspace at the end.
        return Replayable(inputs, outputs, [self.constants, state], plan.rebased(bases), branches, read_only)

    def _plan(self, entry: Entry) -> tuple[Plan, bool]:
        """An engine that needs more workspace than the stored one has it after the arena."""
        _, end = workspace_layout([self.manifest.arena])
        commands, extra = [], 0
        for at, operands in entry.commands:
            call, stored = self._calls[at], self.manifest.calls[at]
            if (needed := getattr(call, "workspace", 0)) > getattr(stored, "workspace", 0):
                operands, extra = (*operands[:-1], Pointer(WORKSPACE, end)), max(extra, needed)
            commands.append(Command(call, operands))
        return Plan(entry.name, tuple(commands), end + extra), bool(extra)

    def _load_calls(self, arrays: Arrays) -> list[Call[Any]]:
        manifest, context = self.manifest, self._context
        engines = Engines(manifest.versions, context, _largest_operand(manifest))
        kernels = [load_module(each, arrays, manifest.versions, context) for each in manifest.modules]

        def load(stored: StoredCall) -> Call[Any]:
            match stored:
                case Launch():
                    return load_launch(stored, kernels[stored.module], manifest.versions)
                case Copy():
                    return Memcpy(*stored)
                case Fill():
                    return Memset(*stored)
                case Cudnn():
                    return engines.cudnn(stored, arrays)
                case Cublaslt():
                    return engines.cublaslt(stored)
            assert_never(stored)

        calls = list(map(load, manifest.calls))
        if engines.replaced:
            warn(
                f"the program was tuned with other libraries or on another GPU. Heuristics replace "
                f"{engines.replaced} of its engines, so it may be slower. Export it here to tune it again"
            )
        return calls

    def _load_blocks(self, arrays: Arrays) -> None:
        """The constants also hold what the state starts from."""
        blocks, stream = self.manifest.blocks, self.backend.current_stream()
        shared, nbytes = workspace_layout([x.nbytes * (x.role == "constant" or bool(x.data)) for x in blocks])
        own, self.state_bytes = workspace_layout([x.nbytes * (x.role != "constant") for x in blocks])
        self.constants = self.backend.allocate(nbytes, stream)
        self.places: list[Pointer] = []
        resets = []
        for block, first, current in zip(blocks, shared, own, strict=True):
            source, is_constant = Pointer(CONSTANTS, first), block.role == "constant"
            self.places.append(place := source if is_constant else Pointer(STATE, current))
            clear = Command(Memset(0, block.nbytes), (place,))
            if block.data:
                data = arrays(block.data)
                self.backend.copy(self.constants.address + first, data.ctypes.data, block.nbytes, stream)
            if not is_constant:
                resets.append(Command(Memcpy(block.nbytes), (place, source)) if block.data else clear)
            elif not block.data:
                self._executor([clear]).run([self.constants.address], 0, stream)
        self.reset = self._executor(resets)

    def _executor(self, commands: Sequence[Command]) -> Executor:
        return Executor(Plan("reset", tuple(commands)), self.device)


def _largest_operand(manifest: Manifest) -> int:
    ports = [port for entry in manifest.entries for port in (*entry.inputs, *entry.outputs)]
    return max([manifest.arena, *(each.nbytes for each in ports), *(each.nbytes for each in manifest.blocks)])
