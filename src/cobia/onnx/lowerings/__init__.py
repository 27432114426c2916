"""The table from ONNX's ops to cobia's functions. Each module enters a family."""

from cobia.onnx.lowerings import (  # noqa: F401
    attention,
    control,
    convolution,
    creation,
    detection,
    elementwise,
    indexing,
    microsoft,
    microsoft_attention,
    movement,
    norms,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    sequences,
    signal,
)
from cobia.onnx.lowerings.table import RULES

__all__ = ["RULES"]
