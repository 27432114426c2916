"""Tiny kernels, and reading and writing buffers."""

import struct

import numpy as np

from cobia.driver import memory
from cobia.driver.kernel import Launch, load_kernel
from cobia.driver.nvrtc import Source

ADD = Source(
    "add",
    """extern "C" __global__ void add(const int* x, int* y, int count, int amount) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < count) y[i] = x[i] + amount;
    }""",
    (),
)
SPIN = Source(
    "spin",
    """extern "C" __global__ void spin(volatile unsigned* x, int turns) {
        for (int i = 0; i < turns; ++i) *x = *x * 3 + 1;
    }""",
    (),
)


def adder(context, count, amount):
    return Launch(load_kernel(context, ADD), -(-count // 32), 32, 2, struct.pack("ii", count, amount))


def upload(allocator, values, stream):
    array = np.asarray(values, np.int32)
    buffer = allocator.allocate(array.nbytes, stream)
    memory.copy(allocator.context, buffer.address, array.ctypes.data, array.nbytes, stream)
    return buffer


def download(buffer, stream):
    array = np.full(buffer.nbytes // 4, -12345, np.int32)
    memory.copy(stream.context, array.ctypes.data, buffer.address, buffer.nbytes, stream)
    return array.tolist()
