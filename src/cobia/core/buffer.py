"""Blocks of memory, which tensors are views of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cobia.core.device import CPU, Device


class Buffer:
    """A block of memory on one device, alive for as long as this object is."""

    # The defaults live on the class, since a buffer is made on every call.
    version = 0  # Counts writes, so that `vjp` can tell that a saved value is gone.
    writable = True
    constant = False  # No one can write into it, so the compiler may fold it.
    is_weight = False  # An importer knows this constant for a model's weight, and so may have it quantised.
    parent: Buffer | None = None  # The buffer that this one is another name for.
    detached = False  # It is such a name, through which no gradient reaches the parent.
    readers: tuple[Any, ...] = ()  # Other streams that have read it since the last write.
    # For another library's memory:
    owner_stream: Any = None  # The stream on which the library will use it next.
    keep_alive: Any = None  # Keeps `owner` alive after this, until our work is done.
    guard: Callable[[], None] | None = None  # Raises if reading it now would lose a gradient.

    def __init__(self, address: int, nbytes: int, device: Device, owner: Any, stream: Any = None) -> None:
        self.address = address
        self.nbytes = nbytes
        self.device = device
        self.owner = owner
        self.stream = stream  # The last one that wrote it. None on the CPU.

    @property
    def root(self) -> Buffer:
        """The buffer that keeps the version and the streams of this memory."""
        return self if self.parent is None else self.parent.root

    def overlaps(self, other: Buffer) -> bool:
        return self.address < other.address + other.nbytes and other.address < self.address + self.nbytes

    def alias(self, *, writable: bool = True) -> Buffer:
        """The same memory under a new identity."""
        # No stream equals the marker, which sends dispatch to look at the root.
        alias = Buffer(self.address, self.nbytes, self.device, None, stream=NO_STREAM)
        alias.parent = self
        alias.writable = writable and self.writable
        return alias


NO_STREAM = object()
NO_MEMORY = Buffer(0, 0, CPU, None)  # For an operand whose address is itself its value.
