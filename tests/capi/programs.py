"""A user of the C runtime, through ctypes, in the process of `caller.py`."""

import ctypes
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path

import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
import numpy as np

from tests.capi import caller
from tests.capi.caller import Memory, check, counter, cuda, in_threads, new_stream


class TensorInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("sizes", POINTER(c_int64)),
        ("bytes", c_size_t),
        ("is_written", c_int32),
    )

    def rubbish(self):
        dtype = np.dtype(function("dtype_name", c_char_p)(self.dtype).decode())
        assert dtype.itemsize == function("dtype_size", c_size_t)(self.dtype)
        return np.full(self.bytes, 77, np.uint8).view(dtype).reshape(self.sizes[: self.rank])


class EntryInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("inputs", POINTER(TensorInfo)),
        ("outputs", POINTER(TensorInfo)),
    )


def function(name, result=c_int32):
    found = caller.library[f"cobia_{name}"]
    found.restype = result
    return found


def failure(name, *arguments):
    return function(name)(*arguments), caller.library.cobia_last_error().decode()


def pointers(addresses):
    return (c_void_p * len(addresses))(*addresses)


@contextmanager
def loaded(path):
    program = c_void_p()
    check(function("program_load")(bytes(path), byref(program)))
    yield program
    function("program_destroy", None)(program)


def entries_of(program):
    entry = function("program_entry", POINTER(EntryInfo))
    return [entry(program, at).contents for at in range(function("program_entry_count")(program))]


class Instance(ExitStack):
    """memory: where its arrays are. On the "host", on the "device" but misaligned, or there and "bound"."""

    def __init__(self, program, memory="host"):
        super().__init__()
        self.handle, self.memory, self.entries = c_void_p(), memory, entries_of(program)
        check(function("instance_create")(program, byref(self.handle)))
        self.callback(function("instance_destroy", None), self.handle)
        self.stream = self.enter_context(new_stream())

    def __getattr__(self, name):
        return lambda *arguments: check(function(f"instance_{name}")(self.handle, *arguments))

    def call(self, name, *inputs):
        """Gives the inputs that it wrote into, and then the outputs."""
        if name == "reset":
            return self.reset(self.stream)
        if name == "seed":
            return self.seed(c_uint64(*inputs), self.stream)
        entry, info = next(
            (at, each)
            for at, each in enumerate(self.entries)
            if each.name.decode() == name
            and [x.rubbish().shape for x in each.inputs[: each.input_count]] == [x.shape for x in inputs]
        )
        ports = [*info.inputs[: info.input_count], *info.outputs[: info.output_count]]
        arrays = [*(np.array(x, order="C") for x in inputs), *(x.rubbish() for x in ports[len(inputs) :])]
        with ExitStack() as stack:
            addresses = [x.ctypes.data for x in arrays]
            if self.memory != "host":
                memories = [stack.enter_context(Memory(x, self.memory == "device")) for x in arrays]
                addresses = [each.pointer.value for each in memories]
            arguments = entry, pointers(addresses[: len(inputs)]), pointers(addresses[len(inputs) :])
            if self.memory == "bound":
                self.bind(*arguments)
                stack.callback(self.unbind, entry)
            self.run(*arguments, self.stream)
            self.synchronize(self.stream)
            if self.memory != "host":
                arrays = [each.read().astype(each.like.dtype) for each in memories]
        return [x for x, port in zip(arrays, ports, strict=True) if port.is_written]


def play(path, script, memory="host"):
    """The results of a list of calls, each a name and its arguments."""
    with loaded(path) as program, Instance(program, memory) as instance:
        return [instance.call(*step) for step in script]


def play_in_threads(path, script):
    results = {}
    with loaded(path) as program:

        def work(number):
            with Instance(program, ("host", "bound")[number % 2]) as instance:
                results[number] = [instance.call(*step) for step in script]

        in_threads(4, work)
    return list(results.values())


def describe(path, *keys):
    def ports(first, count):
        return [(x.name.decode(), x.rubbish().dtype.name, x.rubbish().shape) for x in first[:count]]

    with loaded(path) as program:
        entries = [
            (x.name.decode(), ports(x.inputs, x.input_count), ports(x.outputs, x.output_count))
            for x in entries_of(program)
        ]
        find, metadata = function("program_find_entry"), function("program_metadata", c_char_p)
        return {
            "entries": entries,
            "found": [find(program, key.encode()) for key in keys],
            "metadata": [metadata(program, key.encode()) for key in keys],
            "replaced": function("program_replaced_engines")(program),
            "shared": function("program_shared_bytes", c_size_t)(program),
        }


def refusal(source):
    """The status and the reason of loading a path, or bytes."""
    program = c_void_p(1)
    given = (
        ("load", bytes(source))
        if isinstance(source, Path)
        else ("load_memory", source, c_size_t(len(source)))
    )
    status, reason = failure(f"program_{given[0]}", *given[1:], byref(program))
    assert bool(program) == (status == 0)
    function("program_destroy", None)(program)
    return status, reason


def statuses(sources):
    return [refusal(each)[0] for each in sources]


def counting(names, work, *arguments):
    """Its result, and by how much the driver's counters rose."""
    before = [counter(caller.driver, name) for name in names]
    result = work(*arguments)
    return result, [counter(caller.driver, name) - old for name, old in zip(names, before, strict=True)]


def a_run_allocates_nothing(path, x):
    names = ["all_allocations", "graphs", "graph_launches", "copies"]
    with loaded(path) as program, Instance(program) as instance, Memory(x) as a, Memory(x) as b:
        arguments = 0, pointers([a.pointer]), pointers([b.pointer])
        assert counting(names, instance.run, *arguments, None)[1] == [0, 0, 1, 2]
        assert counting(names, instance.run, *arguments[:2], None, None)[1] == [0, 0, 1, 1]
        assert counting(names, lambda: [instance.bind(*arguments) for _ in "12"])[1] == [0, 1, 0, 0]
        assert counting(names, instance.run, *arguments, None)[1] == [0, 0, 1, 0]
        instance.unbind(0)
        assert counting(names, instance.run, *arguments, None)[1] == [0, 0, 1, 2]


def an_instance_outlives_its_program_and_its_bytes(path, x):
    data, program, instance = ctypes.create_string_buffer(b"." + path.read_bytes()), c_void_p(), c_void_p()
    check(function("program_load_memory")(byref(data, 1), c_size_t(len(data) - 2), byref(program)))
    ctypes.memset(data, 0, len(data))
    check(function("instance_create")(program, byref(instance)))
    function("program_destroy", None)(program)
    y = np.empty_like(x)
    check(function("instance_run")(instance, 0, pointers([x.ctypes.data]), pointers([y.ctypes.data]), None))
    cuda("cuStreamSynchronize", None)
    function("instance_destroy", None)(instance)
    return y


def wrong_arguments(path, x):
    """Of a program with one input and one output, like `x`."""
    with loaded(path) as program, Instance(program) as instance, Memory(x) as a, Memory(x, 1) as odd:
        good, host, handle = pointers([a.pointer]), pointers([x.ctypes.data]), instance.handle
        cases = {
            "program is null": ("program_load", b"x", None),
            "path is null": ("program_load", None, byref(c_void_p())),
            "data is null": ("program_load_memory", None, c_size_t(0), byref(c_void_p())),
            "create: program is null": ("instance_create", None, byref(c_void_p())),
            "instance is null": ("instance_run", None, 0, good, None, None),
            "no entry -1": ("instance_run", handle, -1, good, None, None),
            "no entry 1": ("instance_unbind", handle, 1),
            "inputs is null": ("instance_run", handle, 0, None, None, None),
            "the input x is null": ("instance_run", handle, 0, pointers([None]), None, None),
            "x is not aligned": ("instance_bind", handle, 0, pointers([odd.pointer]), None),
            "x is not in memory that this GPU": ("instance_bind", handle, 0, host, None),
            "output overlaps x": ("instance_bind", handle, 0, good, good),
        }
        for words, call in cases.items():
            status, reason = failure(*call)
            assert status == 2 and words in reason, reason
        assert not function("program_entry", c_void_p)(program, 1) and not function("dtype_name", c_void_p)(
            10
        )
