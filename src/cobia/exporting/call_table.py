"""The calls of all entry points, each once, as a file has them."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cobia.core import threads
from cobia.core.errors import UnsupportedError
from cobia.core.host import NDArray
from cobia.core.plan import Call
from cobia.cuda.libraries.cublaslt.gemm import CublasLtMatmul
from cobia.cuda.libraries.engines import CudnnExecute
from cobia.cuda.plan.commands import KernelLaunch, Memcpy, Memset
from cobia.driver.context import Context
from cobia.driver.kernel import image_of
from cobia.driver.nvrtc import Source
from cobia.exporting.kernels import portable_ptx
from cobia.exporting.manifest import Copy, Cublaslt, Cudnn, Fill, Launch, Module, StoredCall


class CallTable:
    """It adds the kernels' code to `arrays`."""

    def __init__(self, calls: list[Call[Any]], context: Context, arrays: dict[str, NDArray]) -> None:
        self.positions = {call: at for at, call in enumerate(dict.fromkeys(calls))}
        self._context, self._arrays = context, arrays
        sources = dict.fromkeys(call.code for call in self.positions if isinstance(call, KernelLaunch))
        self._modules = {source: at for at, source in enumerate(sources)}
        self.modules = _side_by_side([partial(self._module, *each) for each in self._modules.items()])
        self.calls = _side_by_side([partial(self._stored, *each) for each in self.positions.items()])

    def _module(self, source: Source, position: int) -> Module:
        cubin = self._store(f"module.{position}.cubin", image_of(source, self._context))
        ptx = portable_ptx(source, self._context.arch)
        return Module(source.entry, cubin, self._store(f"module.{position}.ptx", ptx) if ptx else None)

    def _stored(self, call: Call[Any], position: int) -> StoredCall:
        match call:
            case KernelLaunch():
                grid, block = ((*sizes, 1, 1)[:3] for sizes in (call.grid, call.block))
                rest = [getattr(call, name) for name in Launch._fields[3:]]
                return Launch._make([self._modules[call.code], grid, block, *rest])
            case Memcpy():
                return Copy(call.nbytes)
            case Memset():
                return Fill(call.byte, call.nbytes)
            case CublasLtMatmul():
                return Cublaslt(call.product, call.algorithm, call.workspace)
            case CudnnExecute():
                compiled = json.loads(call.build(self._context).serialize()).get("plan")
                plan = self._store(f"plan.{position}", compiled.encode("latin-1")) if compiled else None
                return Cudnn(call.graph, call.engine, call.knobs, call.workspace, call.facts, plan)
        raise UnsupportedError(f"a {type(call).__name__} cannot be exported")

    def _store(self, name: str, data: bytes) -> str:
        self._arrays[name] = np.frombuffer(data, np.uint8)
        return name


def _side_by_side(jobs: list[Callable[[], Any]]) -> tuple[Any, ...]:
    """They compile, which releases the GIL."""
    with threads.in_background(jobs, threads.CORES) as results:
        pass
    return tuple(results)
