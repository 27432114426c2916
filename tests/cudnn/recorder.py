"""A mock of the cuDNN functions that take a handle. It computes nothing.

It holds each argument to its declaration in the headers, records the call, and makes up sizes. All that takes
no handle is still the real library.
"""

import ctypes
import functools
from collections import defaultdict
from types import SimpleNamespace

import pytest

from cobia.cuda import libraries
from cobia.cudnn import raw
from cobia.cudnn.raw._binding import symbols
from cobia.cudnn.raw._prototypes import PROTOTYPES
from cobia.cudnn.typed import call
from cobia.driver.context import get_context
from tests import emulator
from tests.conftest import REAL_GPU
from tools import generate_cudnn as generator

HANDLE, SIZE = 0xC0B1A, 512
ON_HOST = ("alpha", "beta", "valuePtr")


@functools.cache
def declarations():
    try:
        return generator.parse(generator.find_headers()).functions
    except SystemExit as missing:
        pytest.skip(str(missing))


class Recorder:
    def __init__(self, monkeypatch):
        self.calls, self.stream, self._kinds, self._dropouts = [], 0, {}, {}
        libraries.status(libraries.CUDNN, get_context(0))  # Or the backend might keep a handle of ours.
        monkeypatch.setattr(call, "_handle_pools", defaultdict(list))
        call._tensor_descriptor.cache_clear()
        call._filter_descriptor.cache_clear()
        for name in PROTOTYPES:
            parameters = declarations()[name].parameters
            if any(each.type.startswith("cudnnHandle_t") for each in parameters):
                monkeypatch.setitem(symbols, name, functools.partial(self._call, name, parameters))
            elif name.startswith("cudnnCreate") and name.endswith("Descriptor"):
                kind = parameters[0].type.removesuffix("*")
                monkeypatch.setitem(symbols, name, functools.partial(self._create, symbols[name], kind))

    def last(self, name):
        return next(each for each in reversed(self.calls) if each.function == name)

    def _create(self, function, kind, reference):
        status = function(reference)
        self._kinds[reference._obj.value] = kind
        return status

    def _call(self, function, parameters, *arguments):
        seen = SimpleNamespace(function=function, stream=self.stream)
        for (name, kind, _), argtype, value in zip(
            parameters, PROTOTYPES[function][1:], arguments, strict=True
        ):
            argtype.from_param(value)
            value = getattr(value, "_obj", value.value if isinstance(value, ctypes.c_void_p) else value)
            self._check(f"{name} of {function}", name, kind, value)
            setattr(seen, name, value)
            if kind == "size_t*":
                value.value = SIZE
        self._answer(seen)
        self.calls.append(seen)
        return 0

    def _check(self, where, name, kind, value):
        if kind == "cudnnHandle_t":
            assert value == HANDLE, where
        elif kind.endswith("Descriptor_t"):
            assert value is None or self._kinds.get(value) == kind, where
        elif kind == "void*" and name.startswith(ON_HOST):
            assert isinstance(value, ctypes.c_float | ctypes.c_double | bytes), where
        elif kind == "void*" and value is not None:
            assert type(value) is int, where
            if not REAL_GPU:
                emulator._heap.check_range(where, value, 1)
        elif kind == "size_t":
            assert type(value) is int and value < 1 << 24, where  # So it is no address.

    def _answer(self, seen):
        function = seen.function
        if function == "cudnnCreate":
            seen.handle.value = HANDLE
        elif function == "cudnnSetStream":
            self.stream = seen.streamId
        elif function.endswith("MaxCount"):
            seen.count.value = 8
        elif hasattr(seen, "perfResults"):
            seen.returnedAlgoCount.value = 2
            refused, best = seen.perfResults[:2]
            refused.status, best.algo, best.time, best.memory = raw.CUDNN_STATUS_NOT_SUPPORTED, 1, 2.0, SIZE
        elif function in ("cudnnSetDropoutDescriptor", "cudnnRestoreDropoutDescriptor"):
            self._dropouts[seen.dropoutDesc] = seen.dropout, seen.seed
        elif function == "cudnnGetDropoutDescriptor":
            seen.dropout.value, seen.seed.value = self._dropouts[seen.dropoutDesc]
        elif function == "cudnnGetRNNWeightSpaceSize":
            seen.weightSpaceSize.value = 1 << 17
        elif function == "cudnnGetRNNWeightParams":
            _place_gate(seen)


def _place_gate(seen):
    """Each gate has its real shape, and a slot of 1 KiB with the matrix before the bias."""
    fields = [ctypes.c_int() for _ in range(12)]
    raw.cudnnGetRNNDescriptor_v8(seen.rnnDesc, *map(ctypes.byref, fields), None, None)
    _, mode, _, both, _, dtype, _, _, inputs, hidden, width, _ = (field.value for field in fields)
    gates = {raw.CUDNN_LSTM: 4, raw.CUDNN_GRU: 3}.get(mode, 1)
    inputs = inputs if seen.pseudoLayer <= both else (1 + both) * width
    matrix = [(hidden, inputs), (hidden, width), (width, hidden)][seen.linLayerID // gates]
    start = seen.weightSpace + 1024 * (9 * seen.pseudoLayer + seen.linLayerID)
    parts = [(seen.mDesc, seen.mAddr, matrix, 0), (seen.bDesc, seen.bAddr, (hidden, 1), 768)]
    for descriptor, address, shape, offset in parts[: 1 + (seen.linLayerID < 2 * gates)]:
        if descriptor:
            sizes = (ctypes.c_int * 3)(1, *shape)
            raw.cudnnSetTensorNdDescriptorEx(descriptor, raw.CUDNN_TENSOR_NCHW, dtype, 3, sizes)
            address.value = start + offset
