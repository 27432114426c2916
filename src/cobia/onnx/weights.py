"""Putting a graph's large constants on the device, each in the dtype and layout that it is used in."""

from __future__ import annotations

from collections import defaultdict

import cobia as cb
from cobia.core.device import CPU, Device
from cobia.core.dtypes import DType
from cobia.core.errors import ArgumentError
from cobia.core.tensor import Tensor
from cobia.onnx.graph import Graph, Node
from cobia.onnx.lowerings.table import AS_ARRAY, Precision
from cobia.onnx.precision import fits, is_matrix
from cobia.onnx.values import Known, upload
from cobia.ops.conversion import convert

_FEWEST_ELEMENTS = 1 << 12


def place_weights(graph: Graph, device: Device, dtype: DType | None) -> DType | None:
    """Returns the 16-bit dtype that stands in for float32, if one does."""
    readers: defaultdict[Known, list[Node]] = defaultdict(list)
    for node in graph.walk():
        for variable in node.inputs_in(*AS_ARRAY):
            if variable.constant:
                readers[variable.constant].append(node)
    half = _half(dtype, {each.dtype for each in readers} | {port.dtype for port in graph.input_ports})
    for constant, nodes in readers.items():
        # Arrays of indices and masks stay on the host, where sizes may be worked out from them.
        is_weight = constant.dtype.is_floating_point or constant.dtype in (cb.int8, cb.uint8)
        if is_weight and constant.array.size >= _FEWEST_ELEMENTS:
            constant.weight = _as_used(upload(constant.array, device), constant, nodes, half)
            constant.weight.buffer.root.constant = constant.weight.buffer.root.is_weight = True
    return half


def _half(wanted: DType | None, stored: set[DType | None]) -> DType | None:
    """A file that has 16-bit values has chosen which they are."""
    own = [dtype for dtype in stored if dtype and dtype.is_half]
    if wanted and own and own != [wanted]:
        raise ArgumentError(f"dtype={wanted} is for a float32 file, and this one has {own[0]}. Leave it out")
    return wanted if wanted and wanted.is_half and not own else None


def _as_used(weight: Tensor, constant: Known, readers: list[Node], half: DType | None) -> Tensor:
    dtype, order = weight.dtype, None
    is_vector = not is_matrix(constant) and any(n.op in ("MatMul", "Einsum") for n in readers)
    if half and dtype is cb.float32 and not is_vector:
        magnitude = cb.nan_to_num(weight.reshape(-1).abs(), posinf=0).amax().item()
        is_factor = all(n.rule.precision is Precision.PRODUCT or n.op == "Transpose" for n in readers)
        dtype = half if fits(magnitude, half, is_factor=is_factor) else dtype
    is_right_factor = all(
        n.op == "MatMul" and n.inputs[1] and n.inputs[1].constant is constant for n in readers
    )
    if is_right_factor and weight.ndim == 2 and weight.device is not CPU:
        order = 1, 0  # K-major, as `linear` has it, for which there are the most kernels.
    return weight if (dtype, order) == (weight.dtype, None) else convert(weight, dtype, order)
