"""The memory on one device that all the traces of a function run in, by turns."""

from __future__ import annotations

from contextlib import suppress
from weakref import WeakKeyDictionary

from cobia.core import dispatch, forks
from cobia.core.backend import Backend, Stream
from cobia.core.buffer import Buffer
from cobia.core.errors import OutOfMemoryError

TEMPORARIES, STAGING = range(2)
_GROWTH = 1.25  # At the least, since each move costs every trace its CUDA graphs.


class SharedArena:
    """Two blocks, each as large as the largest need. Hold `lock` to use them."""

    def __init__(self, backend: Backend[Stream]) -> None:
        self.lock = forks.new_lock()  # On the GPU, calls take turns by the streams of the buffers.
        self.blocks: dict[int, Buffer] = {}
        self.moves = 0  # It rises whenever an address goes out of date.
        self.backend = backend
        self.has_lost_a_user = False
        self._needs = [WeakKeyDictionary[object, int]() for _ in (TEMPORARIES, STAGING)]

    def reserve(self, block: int, nbytes: int, user: object, stream: Stream) -> int:
        """Gives the address of so many bytes."""
        self._needs[block][user] = nbytes
        if block not in self.blocks or self.blocks[block].nbytes < nbytes:
            ample = max(int(self._drop(block) * _GROWTH), *self._needs[block].values())
            with suppress(OutOfMemoryError):
                self.blocks[block] = self.backend.allocate(ample, stream)
            if block not in self.blocks:
                self.blocks[block] = self.backend.allocate(nbytes, stream)
        return self.blocks[block].address

    def shrink(self) -> None:
        """Give up a block of which less than half is still needed."""
        self.has_lost_a_user = False
        for block, buffer in [*self.blocks.items()]:
            if 2 * max(self._needs[block].values(), default=0) < buffer.nbytes:
                self._drop(block)

    def acquire(self, stream: Stream) -> None:
        for buffer in self.blocks.values():
            if buffer.stream is not stream:
                dispatch.acquire(buffer, self.backend, stream, write=True)

    def _drop(self, block: int) -> int:
        """Gives its bytes."""
        self.moves += 1
        nbytes = self.blocks.pop(block).nbytes if block in self.blocks else 0
        self.backend.trim_cache(nbytes)
        return nbytes
