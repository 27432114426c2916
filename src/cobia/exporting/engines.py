"""The libraries' calls on this machine. An engine that does not work here gives way to the heuristics."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from cobia.core.buffer import Buffer
from cobia.core.errors import CudaError, LibraryError
from cobia.core.plan import Call
from cobia.cuda import libraries
from cobia.cuda.libraries import CUBLASLT, CUDNN
from cobia.cuda.libraries.cublaslt import api
from cobia.cuda.libraries.cublaslt.gemm import CublasLtMatmul, Gemm
from cobia.cuda.libraries.engines import CudnnExecute
from cobia.cuda.tuning import errata
from cobia.driver import memory
from cobia.driver.allocator import allocator_for
from cobia.driver.context import Context
from cobia.driver.streams import current_stream
from cobia.exporting.container import Arrays
from cobia.exporting.manifest import Cublaslt, Cudnn, Versions

_MOST_ALGORITHMS = 32
_CUDNN_WORKSPACE, _CUBLASLT_WORKSPACE = 1 << 30, 32 << 20  # That a replacement may take, or else as planned.


class Engines:
    """`replaced` counts the calls that do not have their stored engine."""

    def __init__(self, versions: Versions, context: Context, largest_operand: int) -> None:
        self.replaced = 0
        self._versions, self._context, self._largest_operand = versions, context, largest_operand
        self._version_of = partial(libraries.version_of, context)

    def cudnn(self, stored: Cudnn, arrays: Arrays) -> CudnnExecute:
        call = CudnnExecute(stored.graph, stored.engine, stored.knobs, stored.workspace, stored.facts)
        if self._is_as_tuned(CUDNN, self._versions.cudnn):
            with suppress(CudaError, LibraryError):
                compiled = arrays(stored.plan).tobytes().decode("latin-1") if stored.plan else ""
                return CudnnExecute.of(
                    call.build(self._context, compiled), call.graph, call.facts, self._context
                )
        found = self._first_that_runs(
            CUDNN, self._engines(call), [True] * len(stored.graph.signature.operands)
        )
        self.replaced += (found.engine, found.knobs) != (call.engine, call.knobs)
        return found  # type: ignore[no-any-return]

    def cublaslt(self, stored: Cublaslt) -> CublasLtMatmul:
        call = CublasLtMatmul(*stored)
        if self._is_as_tuned(CUBLASLT, self._versions.cublaslt):  # Its bytes mean nothing to another version.
            return call
        self.replaced += 1
        has_bias = bool(call.product.epilogue & api.CUBLASLT_EPILOGUE_BIAS)  # It refuses a spare one.
        used = [True] * 4 + [has_bias]
        return self._first_that_runs(CUBLASLT, self._algorithms(call), used)  # type: ignore[no-any-return]

    def _is_as_tuned(self, library: str, version: int) -> bool:
        here = libraries.status(library, self._context)
        if here.fault:
            raise LibraryError(
                f"the program needs {library}, or an export with libraries=False: {here.fault}"
            )
        return here.version == version and self._versions.is_like(self._context)

    def _engines(self, call: CudnnExecute) -> Iterator[Callable[[], Call[Any] | None]]:
        """The stored one comes first. In another version its number may be another's, so it is judged too."""
        graph = call.finalized(self._context)

        def judged(engine: Any) -> Call[Any] | None:
            if errata.of_engine(engine, call.facts, self._version_of, bool).refused:
                return None
            built = engine.build()
            fits = built.workspace <= max(call.workspace, _CUDNN_WORKSPACE)
            return CudnnExecute.of(built, call.graph, call.facts, self._context) if fits else None

        yield lambda: judged(graph.engine(call.engine, {str(knob): value for knob, value in call.knobs}))
        ranked = sorted(graph.engines(), key=lambda engine: "runtime_compilation" in engine.behaviors)
        yield from (partial(judged, engine) for engine in ranked)

    def _algorithms(self, call: CublasLtMatmul) -> Iterator[Callable[[], Call[Any] | None]]:
        product, limit = call.product, max(call.workspace, _CUBLASLT_WORKSPACE)
        itemsize = max(api.ITEM_SIZES[product.input_type], api.ITEM_SIZES[product.output_type])
        gemm = Gemm(product, self._context.ordinal)
        for align in (16, 8):  # With less alignment, the heuristics name older algorithms.
            for each in gemm.algorithms(limit, _MOST_ALGORITHMS, align):
                if (
                    each.deterministic
                    and not errata.of_algorithm(each, product, itemsize, self._version_of).refused
                ):
                    yield partial(replace, call, algorithm=bytes(each.algo), workspace=each.workspace)

    def _first_that_runs(
        self, library: str, attempts: Iterable[Callable[[], Any]], used: Sequence[bool]
    ) -> Any:
        """An engine may build and still fail, so each is launched once. `used` operands get scratch."""
        stream, allocate = current_stream(self._context), allocator_for(self._context).allocate
        failure = None
        for attempt in attempts:
            try:
                if call := attempt():
                    workspace = allocate(call.workspace, stream)
                    addresses = (*(self._scratch.address * each for each in used), workspace.address)
                    call.loaded(self._context.device)(addresses, stream)
                    return call
            except CudaError as error:
                failure = error
        raise LibraryError(
            f"this version of {library} has no engine for one of the program's calls"
        ) from failure

    @cached_property
    def _scratch(self) -> Buffer:
        stream = current_stream(self._context)
        buffer = allocator_for(self._context).allocate(self._largest_operand, stream)
        memory.fill(self._context, buffer.address, 0, buffer.nbytes, stream)
        return buffer
