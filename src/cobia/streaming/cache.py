"""Sliding-window attention over an endless sequence, with a KV cache in a ring buffer."""

from __future__ import annotations

from typing import Any

import cobia as cb
from cobia.core.arrays import Array, Stateful, T, public
from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.streaming.checks import as_count, as_index, require_chunk, rows_of


class RingCache(Stateful):
    """The keys and values that causal attention with a `window` can still see, for each of some layers.

    heads: how many the keys have. The queries may have a multiple of that.
    batch: how many streams there are.
    chunk: the usual length of a chunk. Any length works, and a longer one may be taken in pieces.
    """

    def __init__(
        self,
        window: int,
        heads: int,
        head_size: int,
        *,
        layers: int = 1,
        batch: int = 1,
        chunk: int = 1,
        dtype: Any = cb.float32,
        device: str = "cpu",
    ) -> None:
        self._window, self._heads = as_count(window, "window"), as_count(heads, "heads")
        # A chunk's last key must not land on one that its first query sees. With a power of two, a
        # position's low bits are its slot.
        slots = 1 << (self._window + as_count(chunk, "chunk") - 2).bit_length()
        layers, batch = as_count(layers, "layers"), as_count(batch, "batch")
        shape = (layers, batch, 2 * self._heads, slots, as_count(head_size, "head_size"))
        self._entries = cb.zeros(shape, dtype=dtype, device=device)
        if not self._entries.dtype.is_floating_point:
            raise ArgumentTypeError(f"dtype must be a floating-point one, got {self._entries.dtype}")
        self.position = cb.zeros((batch,), dtype=cb.int64, device=device)  # Of the next chunk.

    @public
    def attend(
        self,
        query: Array[T],
        key: Array[T],
        value: Array[T] | None = None,
        *,
        layer: int = 0,
        scale: float | None = None,
    ) -> T:
        """Store the next chunk's keys and values, `(batch, heads, T, head_size)`, and attend.

        With no `value`, `key` has the key heads and then the value heads, and one kernel stores both.
        Give each chunk to every layer in turn: the last one moves `position` on.
        """
        layer = as_index(layer, "layer", len(self._entries))
        entries = self._entries[layer]
        batch, _, slots, size = entries.shape
        require_chunk("query", query, (batch, "H", "T", size), entries)
        if query.shape[1] % self._heads:
            raise ArgumentError(f"{query.shape[1]} query heads cannot share {self._heads} key heads")
        length = query.shape[2]
        keys, values = entries[:, : self._heads], entries[:, self._heads :]
        writes = {"key": (entries, key)} if value is None else {"key": (keys, key), "value": (values, value)}
        for name, (ring, new) in writes.items():
            require_chunk(name, new, (batch, ring.shape[1], length, size), ring)

        streams, all_slots = (cb.arange(count, device=entries.device) for count in (batch, slots))
        positions = self.position[:, None] + cb.arange(length, device=entries.device)
        longest, outputs = slots - self._window + 1, []
        for start in range(0, length, longest):
            piece = slice(start, start + longest)
            for ring, new in writes.values():
                ring[streams[:, None], :, positions[:, piece] & (slots - 1)] = new[:, :, piece].transpose(
                    1, 2
                )
            now = positions[:, None, piece, None]
            ages = (now - all_slots) & (slots - 1)  # A later key of the chunk seems older than the window.
            visible = (ages < self._window) & (ages <= now)
            outputs.append(
                cb.scaled_dot_product_attention(
                    query[:, :, piece], keys, values, visible, scale=scale, enable_gqa=True
                )
            )
        if layer == len(self._entries) - 1:
            self.position += length
        return outputs[0] if len(outputs) == 1 else cb.cat(outputs or [query], 2)

    def reset(self, stream: int | None = None) -> None:
        """Start one stream of the batch again, or all of them."""
        rows = rows_of(stream, len(self.position))
        self._entries[:, rows] = 0  # A mask does not hide a NaN.
        self.position[rows] = 0
