"""Whether an entry point is faster with its branches. The C runtime races nothing, so the export does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from cobia.compiler.branched_replay import BranchedExecutor, OrderRace
from cobia.compiler.graph import OpGraph
from cobia.compiler.schedule import Schedule
from cobia.core import dispatch
from cobia.core.backend import Backend, Stream
from cobia.core.plan import Executor
from cobia.core.tensor import Tensor
from cobia.driver.context import get_context
from cobia.driver.streams import current_stream, drain
from cobia.ops.conversion import convert


def branches_win(
    schedule: Schedule, graph: OpGraph, values: Sequence[Tensor], backend: Backend[Stream]
) -> bool:
    """It runs on the example's values, and writes only into copies."""
    given = dict(zip(graph.arguments, values, strict=True))
    moved = (given[storage].to(backend.device) for storage in schedule.arguments)
    arguments = [convert(x, x.dtype, tuple(range(x.ndim))).buffer for x in moved]
    stream = backend.current_stream()
    outputs = [backend.allocate(storage.whole.nbytes, stream) for storage in schedule.outputs]
    originals = dict(enumerate([*arguments, *outputs, *schedule.fixed]))
    written = [base for base, buffer in originals.items() if base not in schedule.read_only]
    copies = {base: backend.allocate(originals[base].nbytes, stream) for base in written}
    for buffer in schedule.fixed:
        dispatch.acquire(buffer, backend, stream)

    plan = schedule.plan.in_graph(schedule.read_only)
    arena = backend.allocate(plan.workspace, stream)
    addresses = [buffer.address for buffer in (originals | copies).values()]
    orders = Executor(plan, backend.device), BranchedExecutor(plan, schedule.branches, backend)
    race = OrderRace(backend)
    launch = race.capture(*(partial(each.run, addresses, arena.address) for each in orders))
    while race.winner is None:
        for base, copy in copies.items():
            backend.copy(copy.address, originals[base].address, copy.nbytes, stream)
        launch(stream)
        drain(current_stream(get_context(backend.device.ordinal)))
    return bool(race.winner)
