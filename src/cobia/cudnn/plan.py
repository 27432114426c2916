"""Running a built plan, in as little host time as ctypes allows."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ctypes import addressof, c_int64, create_string_buffer
from functools import cache
from itertools import compress
from typing import Any

from cobia.core.errors import ArgumentError
from cobia.cudnn import loader, raw
from cobia.cudnn.backend import Descriptor
from cobia.cudnn.description import Signature
from cobia.cudnn.handle import Handle
from cobia.cudnn.raw._binding import failure
from cobia.driver.streams import Stream

# Layers of one shape share a plan, and each comes with its own addresses.
_MAX_PACKS = 64


class ExecutionPlan:
    """An engine that is ready to run. It needs `workspace` bytes of device memory, aligned to 16."""

    def __init__(
        self,
        descriptor: Descriptor,
        signature: Signature,
        handle: Handle,
        index: int,
        knobs: Mapping[str, int],
        compiled: bool,
    ) -> None:
        self.workspace = descriptor.number("workspace_size")
        self.index, self.knobs = index, knobs  # The engine's.
        self._descriptor = descriptor
        self._handle = handle
        self.is_compiled = compiled
        self._packs = VariantPacks(signature)
        self._execute = _bare("cudnnBackendExecute")

    def execute(self, pointers: Sequence[int], workspace: int, stream: Stream) -> None:
        """Launch on `stream`. `pointers` are the addresses of the graph's tensors, in their order."""
        self.launch((*pointers, workspace), stream)

    def launch(self, addresses: tuple[int, ...], stream: Stream) -> None:
        """`execute`, with the workspace as the last address."""
        handle = self._handle
        with handle.lock:  # It guards the packs too.
            if stream.handle != handle.stream:
                handle.use(stream.handle)
            pack = self._packs[addresses]
            if status := self._execute(handle.pointer, self._descriptor.pointer, pack.pointer):
                raise failure("cudnnBackendExecute", status)

    def serialize(self) -> str:
        """Text for `load_plan`: the engine and its knobs, and any kernels that were compiled for it."""
        saved: dict[str, object] = {"index": self.index, "knobs": self.knobs}
        if self.is_compiled:
            # cuDNN does not serialise every engine. The rest are built again from their knobs.
            with suppress(raw.CudnnError), self._handle.lock:
                saved["plan"] = self._descriptor.text("json_representation")
        return json.dumps(saved)


class VariantPacks(dict[tuple[int, ...], Descriptor]):
    """The descriptors that bind a plan to memory, by the operands' addresses followed by the workspace's."""

    def __init__(self, signature: Signature) -> None:
        self._used = [uid is not None for uid in signature.operands]
        uids = [*dict(signature.scalars), *(uid for uid in signature.operands if uid is not None)]
        self._uids = (c_int64 * len(uids))(*uids)
        self._count = c_int64(len(uids))
        self._one = c_int64(1)
        self._scalars = [create_string_buffer(value, 16) for _, value in signature.scalars]
        self._scalar_addresses = [addressof(scalar) for scalar in self._scalars]
        self._pack_addresses = struct.Struct(f"{len(uids)}P").pack
        self._set = _bare("cudnnBackendSetAttribute")
        self._finalize = _bare("cudnnBackendFinalize")

    def __missing__(self, key: tuple[int, ...]) -> Descriptor:
        if len(key) - 1 != len(self._used):
            raise ArgumentError(f"the graph has {len(self._used)} tensors, but got {len(key) - 1} addresses")
        if len(self) >= _MAX_PACKS:
            del self[next(iter(self))]
        pack = Descriptor("variant_pack")
        pointer, put = pack.pointer, self._set
        addresses = self._pack_addresses(*self._scalar_addresses, *compress(key, self._used))
        workspace = _pack_address(key[-1])
        pack.referents += addresses, workspace  # cuDNN does not promise to copy them.
        if status := (
            put(pointer, _UNIQUE_IDS, _INT64, self._count, self._uids)
            or put(pointer, _DATA_POINTERS, _VOID_PTR, self._count, addresses)
            or put(pointer, _WORKSPACE, _VOID_PTR, self._one, workspace)
            or self._finalize(pointer)
        ):
            raise failure("Finalising a variant pack", status)
        self[key] = pack
        return pack


_UNIQUE_IDS = int(raw.CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS)
_DATA_POINTERS = int(raw.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)
_WORKSPACE = int(raw.CUDNN_ATTR_VARIANT_PACK_WORKSPACE)
_INT64 = int(raw.CUDNN_TYPE_INT64)
_VOID_PTR = int(raw.CUDNN_TYPE_VOID_PTR)
_pack_address = struct.Struct("P").pack


@cache
def _bare(name: str) -> Any:
    """A function with no prototype, which is quicker to call. A Python int goes to it as a C int."""
    return loader.load().dll[name]
