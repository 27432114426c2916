"""Running ONNX files: `load(path).run(None, feed)`."""

from importlib.util import find_spec

from cobia.core.errors import LibraryError

if find_spec("onnx") is None:
    raise LibraryError('ONNX files need cobia\'s `onnx` extra: `pip install ".[onnx]"` in a clone')

from cobia.onnx.backend import Backend
from cobia.onnx.model import load

__all__ = ["Backend", "load"]
