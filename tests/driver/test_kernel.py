"""Launches and graphs."""

import struct
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from cobia.core.errors import ArgumentError, CudaError
from cobia.driver import kernel as kernels
from cobia.driver import memory
from cobia.driver.graphs import capture
from cobia.driver.kernel import PROGRAMMATIC_DEPENDENT_LAUNCH, Launch, cluster, load_kernel
from cobia.driver.nvrtc import Source
from cobia.driver.streams import Stream, default_stream
from tests.driver.tools import ADD, adder, download, upload

SHAPE = Source(
    "shape",
    """struct Padded { long long wide; int narrow; };
    extern "C" __global__ void shape(int* y, Padded p) {
        int values[] = {(int)gridDim.x, (int)gridDim.y, (int)gridDim.z, (int)blockDim.x, (int)blockDim.y,
                        (int)blockDim.z, (int)(p.wide >> 32), p.narrow};
        for (int i = 0; i < 8; ++i) y[i] = values[i];
    }""",
    (),
)


def uncached_add(context):
    return kernels.Kernel(context, "add", kernels.nvrtc.cubin(ADD, context.arch))


def test_dimensions_and_a_padded_struct_arrive(context, allocator, stream):
    y = allocator.allocate(32, stream)
    Launch(load_kernel(context, SHAPE), (2, 3, 4), (5, 6), 1, struct.pack("qi0q", 7 << 32, 8))(
        [y.address], stream
    )
    assert download(y, stream) == [2, 3, 4, 5, 6, 1, 7, 8]


@pytest.mark.gpu
def test_clusters_join_programmatic_dependent_launch(context, allocator, stream):
    if context.capability < (9, 0):
        pytest.skip("clusters need compute capability 9.0")
    text = """extern "C" __global__ void ranks(int* y) {
        int rank, size;
        asm volatile("griddepcontrol.wait;" ::: "memory");
        asm("mov.u32 %0, %%cluster_ctarank; mov.u32 %1, %%cluster_nctarank;" : "=r"(rank), "=r"(size));
        y[blockIdx.x] = 10 * size + rank;
    }"""
    y, kernel = allocator.allocate(32, stream), load_kernel(context, Source("ranks", text, ()))
    Launch(kernel, 8, 1, 1, attributes=[cluster(4), PROGRAMMATIC_DEPENDENT_LAUNCH])([y.address], stream)
    assert download(y, stream) == [40, 41, 42, 43] * 2


def test_a_kernel_without_parameters_and_all_the_shared_memory(context, stream):
    kernel = load_kernel(context, Source("idle", 'extern "C" __global__ void idle() {}', ()))
    large, small = (Launch(kernel, 1, 1, 0, shared=nbytes) for nbytes in (context.max_shared, 16))
    small([], stream)
    large([], stream)
    stream.synchronize()
    with pytest.raises(ArgumentError, match="shared memory"):
        Launch(kernel, 1, 1, 0, shared=context.max_shared + 1)


@pytest.mark.parametrize("scalars", [b"", bytes(4), bytes(16), bytes(8) + b"\1"])
def test_parameters_that_do_not_fit(context, scalars):
    with pytest.raises(CudaError, match="add takes 24 bytes"):
        Launch(load_kernel(context, ADD), 1, 1, 2, scalars)


@pytest.mark.parametrize(
    ("grid", "block"), [(0, 1), (2**31, 1), ((1, 65536), 1), ((1, 1, 1, 1), 1), (1, 1025), (1, (64, 32))]
)
def test_limits(context, grid, block):
    with pytest.raises(ArgumentError, match=r"the (grid|block) .* of add"):
        Launch(load_kernel(context, ADD), grid, block, 2, bytes(8))


def test_a_module_outlives_its_launches(context, allocator, stream):
    assert load_kernel(context, ADD) is load_kernel(context, ADD)
    x = upload(allocator, [1], stream)
    add = Launch(uncached_add(context), 1, 1, 2, struct.pack("ii", 1, 1))
    context.synchronize()
    add([x.address, x.address], stream)
    del add
    assert "cuModuleUnload" in dict(context.retired)
    context.synchronize()
    assert "cuModuleUnload" not in dict(context.retired)
    assert download(x, stream) == [2]


def test_a_graph_replays_and_keeps_its_work_alive(context, allocator, stream):
    x, y = upload(allocator, [1, 2], stream), upload(allocator, [0, 0], stream)
    add = adder(context, 2, 10)

    def work(stream, add=add):
        assert stream.is_capturing()
        add([x.address, x.address], stream)
        memory.copy_on_device(context, y.address, x.address, 8, stream)

    graph, watch = capture(context, work), weakref.ref(work)
    del work, add
    kernels._kernels.clear()
    context.synchronize()
    assert download(y, stream) == [0, 0]
    graph.launch(stream)
    graph.launch(stream)
    assert download(y, stream) == [21, 22]
    del graph
    assert watch() is None


def test_a_new_thread_can_start_with_a_launch(context, allocator, stream):
    x, add, default = upload(allocator, [0], stream), adder(context, 1, 1), default_stream(context)

    def work(stream):
        add([x.address, x.address], stream)

    for launch in (work, capture(context, work).launch):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(launch, default).result()
    assert download(x, default) == [2]


@pytest.mark.parametrize("mistake", ["allocate", "synchronize"])
def test_a_failed_capture_ends_cleanly(context, allocator, stream, mistake):
    with pytest.raises(CudaError, match="while capturing"):
        capture(
            context, lambda s: allocator.allocate(4, s) if mistake == "allocate" else context.synchronize()
        )
    x = upload(allocator, [1], stream)
    capture(context, lambda stream: memory.fill(context, x.address, 0, 4, stream)).launch(stream)
    assert download(x, stream) == [0]


def test_a_capture_survives_finalizers_and_other_threads(context, allocator, stream):
    x, add = upload(allocator, [1], stream), adder(context, 1, 1)
    doomed = [
        capture(context, lambda stream: add([x.address, x.address], stream)),
        uncached_add(context),
        allocator.allocate(1 << 20, Stream()),
    ]

    def meanwhile():
        other = Stream()
        allocator.allocate(3 << 20, other)
        allocator.empty_cache()
        return download(upload(allocator, [7], other), other)

    with ThreadPoolExecutor(2) as pool:
        waits = []

        def work(stream):
            doomed.clear()
            waits.append(pool.submit(context.synchronize))
            assert pool.submit(meanwhile).result() == [7]
            add([x.address, x.address], stream)

        graph = capture(context, work)
        waits[0].result()
    graph.launch(stream)
    assert download(x, stream) == [2]


def test_ordering_never_crosses_the_edge_of_a_capture(context, allocator, stream, keep_busy):
    x, y = upload(allocator, [1], stream), upload(allocator, [0], stream)
    keep_busy(stream)
    memory.fill(context, x.address, 0xFF, 4, stream)

    def work(capturing):
        allocator.order(x, capturing, write=False)
        allocator.order(y, capturing, write=True)
        memory.copy_on_device(context, y.address, x.address, 4, capturing)
        with pytest.raises(CudaError, match="now capturing"):
            allocator.order(y, stream, write=False)

    other = Stream()
    capture(context, work).launch(other)
    assert download(y, other) == [-1]
