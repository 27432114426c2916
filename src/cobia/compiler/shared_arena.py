"""The memory on one device that all the traces of a function run in, by turns."""

from __future__ import annotations

from contextlib import suppress

from cobia.core import dispatch, forks
from cobia.core.backend import Backend, Stream
from cobia.core.buffer import Buffer
from cobia.core.errors import OutOfMemoryError

TEMPORARIES, STAGING = range(2)
_GROWTH = 1.25  # At the least, since each move costs every trace its CUDA graphs.


class SharedArena:
    """Two blocks, each as large as the largest need so far. Hold `lock` to use them."""

    def __init__(self, backend: Backend[Stream]) -> None:
        self.lock = forks.new_lock()  # On the GPU, calls take turns by the streams of the buffers.
        self.blocks: dict[int, Buffer] = {}
        self.moves = 0  # It rises whenever an address goes out of date.
        self.backend = backend
        self._pinned: set[Buffer] = set()

    def reserve(self, block: int, nbytes: int, stream: Stream) -> int:
        """Gives the address of so many bytes."""
        if block not in self.blocks or self.blocks[block].nbytes < nbytes:
            self.moves += 1
            outgrown = self.blocks.pop(block).nbytes if block in self.blocks else 0
            self.backend.trim_cache(outgrown)
            with suppress(OutOfMemoryError):
                self.blocks[block] = self.backend.allocate(max(nbytes, int(outgrown * _GROWTH)), stream)
            if block not in self.blocks:
                self.blocks[block] = self.backend.allocate(nbytes, stream)
        return self.blocks[block].address

    def acquire(self, stream: Stream) -> None:
        for buffer in self.blocks.values():
            if buffer.stream is not stream:
                dispatch.acquire(buffer, self.backend, stream, write=True)

    def pin(self) -> None:
        """Keep the present blocks when they are outgrown, for a CUDA graph that is not ours."""
        self._pinned.update(self.blocks.values())
