import gc
import itertools

import pytest

from cobia import cuda
from cobia.core.errors import ArgumentError, OutOfMemoryError
from cobia.driver import api, memory
from cobia.driver.allocator import SEGMENT, allocator_for
from cobia.driver.streams import Event, Stream
from tests.driver.tools import download, upload

MIB = 1 << 20


@pytest.fixture
def small_device(allocator, monkeypatch):
    """Makes the driver refuse to give the allocator more than 16 MiB."""
    driver = api.load()
    allocate = driver.cuMemAlloc

    def limited(size):
        if allocator.reserved + size > 16 * MIB:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        return allocate(size)

    monkeypatch.setattr(driver, "cuMemAlloc", limited)


def test_blocks_are_aligned_apart_and_snug(allocator, stream):
    buffers = []
    for nbytes in (0, 0, 1, 255, 256, 257, 2049, 4096, 4097, 70_001, MIB // 2, MIB // 2 + 1, 3 * MIB + 5):
        before = allocator.allocated
        buffers.append(allocator.allocate(nbytes, stream))
        assert nbytes <= allocator.allocated - before <= max(nbytes + 256, nbytes * 1.125)
        assert (buffers[-1].nbytes, buffers[-1].stream, buffers[-1].device) == (nbytes, stream, "cuda")
    assert all(buffer.address and buffer.address % 256 == 0 for buffer in buffers)
    for low, high in itertools.pairwise(sorted(buffers, key=lambda buffer: buffer.address)):
        assert low.address + max(low.nbytes, 1) <= high.address
    with pytest.raises(ArgumentError, match="-1000"):
        allocator.allocate(-1000, stream)


def test_a_freed_block_serves_its_own_stream_only(allocator, stream):
    address = allocator.allocate(1000, stream).address
    assert allocator.allocate(1000, Stream()).address != address
    assert allocator.allocate(1001, stream).address == address


def test_a_large_block_is_snug_and_serves_near_sizes(allocator, stream):
    address = allocator.allocate(97 * MIB, stream).address
    assert allocator.reserved == 98 * MIB
    assert allocator.allocate(90 * MIB, stream).address == address
    assert allocator.allocate(80 * MIB, stream).address != address


def test_small_blocks_share_a_segment_until_the_last_is_freed(allocator, stream):
    kept = upload(allocator, [1, 2, 3], stream)
    buffers = [allocator.allocate(100, stream) for _ in range(2000)]
    assert allocator.reserved == SEGMENT
    del buffers
    allocator.empty_cache()
    assert download(kept, stream) == [1, 2, 3]
    assert allocator.stats() == {
        "allocated_bytes": 256,
        "reserved_bytes": SEGMENT,
        "peak_allocated_bytes": 2001 * 256,
    }
    del kept
    allocator.empty_cache()
    allocator.reset_peak()
    assert set(allocator.stats().values()) == {0}


def test_memory_levels_off_over_many_sizes(allocator, stream):
    for length in range(1, 5001):
        allocator.allocate(length * 200, stream)
    assert allocator.reserved <= 16 * MIB  # Of the 2.5 GB that was asked for.


def test_the_cache_is_bounded(allocator, stream, context, monkeypatch):
    monkeypatch.setattr(context, "total_memory", 32 * MIB)
    streams = [stream, *(Stream() for _ in range(20))]
    for each in streams:
        allocator.allocate(2 * MIB, each)
        assert allocator.reserved <= 6 * MIB


def test_blocks_of_dead_streams_are_used_again(allocator, context):
    for _ in range(20):
        allocator.allocate(MIB, Stream())
        context.synchronize()
    assert allocator.reserved <= 2 * MIB


def test_a_stream_and_its_buffers_die_in_one_cycle(allocator, stream):
    cycle = [Stream()]
    cycle += [cycle, allocator.allocate(MIB, cycle[0]), allocator.allocate(MIB, stream)]
    allocator.order(cycle[-1], cycle[0], write=False)
    del cycle
    gc.collect()
    allocator.empty_cache()
    assert (allocator.allocated, allocator.reserved) == (0, 0)


@pytest.mark.parametrize("write", [False, True])
def test_a_shared_block_waits_for_the_other_stream(allocator, stream, context, write, monkeypatch):
    other = Stream()
    buffer = allocator.allocate(MIB, stream)
    address = buffer.address
    allocator.order(buffer, other, write)
    del buffer
    with monkeypatch.context() as patch:
        patch.setattr(Event, "is_done", lambda event: False)
        held = [allocator.allocate(MIB, each) for each in (stream, other)]
    assert address not in [buffer.address for buffer in held]
    context.synchronize()
    assert allocator.allocate(MIB, stream).address == address


def test_out_of_memory_flushes_and_collects_first(allocator, stream, small_device):
    allocator.allocate(6 * MIB, stream)
    cycle = [allocator.allocate(8 * MIB, stream)]
    cycle.append(cycle)
    del cycle
    assert allocator.allocate(15 * MIB, stream).nbytes == allocator.reserved


def test_out_of_memory_gives_counts_and_the_next_call_works(allocator, stream, small_device):
    held = allocator.allocate(8 * MIB, stream)
    for nbytes in (10 * MIB, 1 << 70):
        with pytest.raises(OutOfMemoryError, match=f"{nbytes:,} bytes.*hold {held.nbytes:,}"):
            allocator.allocate(nbytes, stream)
    assert download(upload(allocator, [4, 5], stream), stream) == [4, 5]


def test_copy_and_fill(allocator, stream, context):
    source, target = upload(allocator, [1, 2, 3], stream), upload(allocator, [0, 0, 0], stream)
    memory.fill(context, source.address + 4, 0xFF, 4, stream)
    memory.copy_on_device(context, target.address, source.address, 8, stream)
    memory.copy(context, 0, 0, 0, stream)
    assert download(target, stream) == [1, -1, 0]
    free, total = memory.memory_info(context)
    assert 0 < free < total


def test_the_public_functions(context, stream):
    gc.collect()
    before = cuda.memory_stats()["allocated_bytes"]
    buffer = allocator_for(context).allocate(4 * MIB, stream)
    during = cuda.memory_stats("cuda")
    assert during["allocated_bytes"] == before + buffer.nbytes <= during["peak_allocated_bytes"]
    del buffer
    cuda.empty_cache()
    assert cuda.memory_stats()["reserved_bytes"] <= during["reserved_bytes"] - 4 * MIB
