"""CUDA graphs: work recorded once, and replayed with one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cobia.driver import api
from cobia.driver.api import check
from cobia.driver.context import Context
from cobia.driver.streams import Stream


class CudaGraph:
    _executable: Any = None

    def __init__(self, context: Context, executable: Any, work: object) -> None:
        self.context = context
        self._executable = executable
        self._work = work  # It holds the kernels and the memory that the graph points at.
        self._launch = context.guard(api.load().cuGraphLaunch)

    def __del__(self) -> None:
        if self._executable is not None:
            self.context.retired.append(("cuGraphExecDestroy", self._executable))

    def launch(self, stream: Stream) -> None:
        if api.forked:
            api.refuse_fork()
        result = self._launch(self._executable, stream.raw)
        if result[0]:
            if result[0].name == "CUDA_ERROR_INVALID_CONTEXT":  # This thread's first use of the device.
                with self.context:
                    result = self._launch(self._executable, stream.raw)
            check(result)


def capture(context: Context, work: Callable[[Stream], None]) -> CudaGraph:
    """Record what `work` queues on the stream it is given. It must not allocate on it or wait for it."""
    driver = api.load()
    context.tidy()
    stream = Stream(device=context.ordinal)
    stream.private = True
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL  # Other threads carry on.

    def record() -> CudaGraph:
        try:  # Ctrl-C may come at any point, and a capture left open would fail the thread's later calls.
            check(driver.cuStreamBeginCapture(stream.raw, mode))
            work(stream)
        except BaseException:
            status, partial = driver.cuStreamEndCapture(stream.raw)
            if not status:
                driver.cuGraphDestroy(partial)
            raise
        graph = check(driver.cuStreamEndCapture(stream.raw))
        try:
            return CudaGraph(context, check(driver.cuGraphInstantiate(graph, 0)), work)
        finally:
            driver.cuGraphDestroy(graph)

    return context.while_capturing(record)
