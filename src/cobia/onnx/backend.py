"""ONNX's standard interface to a runtime, which its test suite and other tools call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import cobia as cb
from cobia.core.errors import ArgumentError, UnsupportedError
from cobia.onnx.importer import import_model
from cobia.onnx.model import Model, load
from cobia.onnx.reader import read


class _Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs = base.namedtupledict("Outputs", [each.name for each in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """inputs: by name, in the model's order, or the only one."""
        if kwargs:
            raise ArgumentError(f"run takes no options, got {', '.join(kwargs)}")
        if not isinstance(inputs, Mapping):
            names = [each.name for each in self._model.inputs]
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) > len(names):
                raise ArgumentError(f"the model has {len(names)} inputs, got {len(given)}")
            inputs = dict(zip(names, given, strict=False))
        return self._outputs(*self._model.run(None, inputs))


class Backend(base.Backend):
    """Devices are "CPU", "CUDA" and "CUDA:1". Keywords are those of `load`."""

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            import_model(read(model))
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU" or (device.startswith("CUDA") and cb.cuda.is_available())

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> _Prepared:
        return _Prepared(load(model, device.lower(), **kwargs))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """inputs: NumPy arrays, one for each that the node names."""
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        typed = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = {node.domain: 1, "": kwargs.pop("opset_version", onnx.defs.onnx_opset_version())}
        model = helper.make_model(
            helper.make_graph([node], "node", typed, outputs),
            opset_imports=[helper.make_opsetid(*each) for each in opsets.items()],
        )
        return cls.prepare(model, device, **kwargs).run(feed)
