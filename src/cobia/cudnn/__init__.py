"""cuDNN from Python: a typed API on arrays, and the whole C API in `raw`. The library loads on first use."""

# ruff: noqa: F405

import importlib
from typing import TYPE_CHECKING

from cobia.cudnn import enums, raw
from cobia.cudnn.raw import CudnnError

if TYPE_CHECKING:
    from cobia.cudnn.typed.exports import *  # noqa: F403

__all__ = [
    "LRN", "RNN", "Activation", "CTCLoss", "Convolution", "CudnnError", "Dropout", "FilterDescriptor",
    "Graph", "Handle", "OpTensor", "Pooling", "Reduction", "SpatialTransformer", "TensorDescriptor",
    "add_tensor", "batch_norm_backward", "batch_norm_inference", "batch_norm_training", "enums", "raw",
    "scale_tensor", "set_tensor", "softmax_backward", "softmax_forward", "transform_tensor",
]  # fmt: skip


def __getattr__(name: str) -> object:
    # The CUDA backend imports this package too, and needs none of the typed API.
    if name not in __all__:
        raise AttributeError(f"module 'cobia.cudnn' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module("cobia.cudnn.typed.exports"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
