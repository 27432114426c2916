"""GPUs, their streams and their memory. Importing this loads no CUDA library."""

from __future__ import annotations

from cobia.core.errors import Error
from cobia.driver.allocator import allocator_for, allocators
from cobia.driver.context import capability_of, context_of
from cobia.driver.streams import Stream

__all__ = ["Stream", "empty_cache", "is_available", "memory_stats", "reset_peak_memory_stats", "synchronize"]


def is_available() -> bool:
    """Whether `device="cuda"` will work. This starts CUDA, which a later fork then cannot use."""
    try:
        capability_of(0)
    except Error:
        return False
    return True


def synchronize(device: str | int | None = None) -> None:
    """Wait for all work on a GPU, by default the first. Raises if it has met an index out of range."""
    context = context_of(device)
    context.synchronize()
    allocator_for(context).deferred_frees.process_events(wait=True)
    context.bad_index.raise_if_set()


def memory_stats(device: str | int | None = None) -> dict[str, int]:
    """`allocated_bytes` in tensors, their `peak_allocated_bytes`, and `reserved_bytes` with the cache."""
    return allocator_for(context_of(device)).stats()


def reset_peak_memory_stats(device: str | int | None = None) -> None:
    """Start `peak_allocated_bytes` again from what is allocated now."""
    allocator_for(context_of(device)).reset_peak()


def empty_cache() -> None:
    """Give cached memory on every GPU back to the driver, so that other libraries can use it."""
    for allocator in allocators():
        allocator.empty_cache()
