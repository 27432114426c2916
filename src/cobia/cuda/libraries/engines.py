"""cuDNN's engines for a graph, as calls and as candidates."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING

from cobia.core import dtypes
from cobia.core.device import Device
from cobia.core.errors import CudaError, LibraryError
from cobia.core.plan import WORKSPACE, Call, Command, Launcher, Plan, Pointer
from cobia.cuda import libraries
from cobia.cuda.tuning import errata
from cobia.cuda.tuning.candidates import EXCLUDED, Candidate, Refused, Task
from cobia.driver.context import Context, get_context
from cobia.driver.streams import Stream

if TYPE_CHECKING:
    from cobia.cudnn.description import GraphDescription
    from cobia.cudnn.engines import Engine, OperationGraph
    from cobia.cudnn.graph import GraphBuilder
    from cobia.cudnn.plan import ExecutionPlan

# How far down the heuristics' list a race looks. An engine that compiles at run time takes about a second.
_MOST_PRECOMPILED = 16
_MOST_COMPILED = 4  # Of those that are `worth_compiling`. Other races take half as many.


@dataclass(frozen=True)
class CudnnExecute(Call[Stream]):
    """Its operands are the graph's, and then the workspace."""

    graph: GraphDescription
    engine: int
    knobs: tuple[tuple[int, int], ...]  # A `cudnnBackendKnobType_t`, and its value.
    workspace: int
    facts: tuple[str, ...]  # See `errata.facts_of`.

    def load(self, device: Device) -> Launcher[Stream]:
        context = get_context(device.ordinal)
        return _launcher(self.build(context), context)

    def finalized(self, context: Context) -> OperationGraph:
        from cobia.cudnn.backend import rebuild
        from cobia.cudnn.engines import OperationGraph
        from cobia.cudnn.handle import handle_for

        with context:
            operations = rebuild(self.graph.descriptors, self.graph.operations)
            return OperationGraph(operations, self.graph.signature, handle_for(context.ordinal))

    def build(self, context: Context, compiled: str = "") -> ExecutionPlan:
        """`compiled` has the kernels that this version of cuDNN made for it, as `serialize` gives them."""
        from cobia.cudnn.backend import rebuild
        from cobia.cudnn.engines import load_plan
        from cobia.cudnn.handle import handle_for

        saved = {"index": self.engine, "knobs": dict(self.knobs), "plan": compiled}
        with context:
            operations = rebuild(self.graph.descriptors, self.graph.operations)
            built = load_plan(
                json.dumps(saved), operations, self.graph.signature, handle_for(context.ordinal)
            )
        if built.workspace > self.workspace:
            raise LibraryError(
                f"cuDNN's engine {self.engine} needs a workspace of {built.workspace:,} bytes here, "
                f"but was planned with {self.workspace:,}"
            )
        return built

    @staticmethod
    def of(
        built: ExecutionPlan, graph: GraphDescription, facts: tuple[str, ...], context: Context
    ) -> CudnnExecute:
        from cobia.cudnn.engines import knob_type

        knobs = tuple((int(knob_type(name)), value) for name, value in built.knobs.items())
        call = CudnnExecute(graph, built.index, knobs, built.workspace, facts)
        call.preload(context.device, _launcher(built, context))
        return call


def _launcher(built: ExecutionPlan, context: Context) -> Launcher[Stream]:
    launch = context.guard(built.launch)
    if built.is_compiled:  # Its end unloads a module, which a graph may be running or a capture may forbid.
        weakref.finalize(launch, context.retired.append, (None, built))
    return launch


def candidates(
    task: Task,
    graph: GraphBuilder,
    *,
    worth_compiling: bool = False,
    float32_result: int | None = None,
    first: Sequence[int] = (),
) -> Iterator[Candidate]:
    """`graph` has one tensor for each of the plan's bases, in their order.

    worth_compiling: offer engines that compile at run time even if there will be no race.
    float32_result: a filter gradient's bytes in float32, if nothing else would make a workspace so large.
    first: engines to offer in this order, before the heuristics' choices.
    """
    from cobia.cudnn.graph import description_of
    from cobia.cudnn.handle import handle_for

    handle, describe = handle_for(task.context.ordinal), cache(partial(description_of, graph))
    finalized = cache(partial(graph.finalize, handle))
    options, versions = task.problem.options, partial(libraries.version_of, task.context)
    facts = errata.facts_of(task.problem)

    def candidate(name: str, build: Callable[[], ExecutionPlan], deterministic: bool) -> Candidate:
        def plan() -> Plan:
            built, description = build(), describe()
            call = CudnnExecute.of(built, description, facts, task.context)
            operands = tuple(map(Pointer, (*range(len(description.signature.operands)), WORKSPACE)))
            return Plan(name, (Command(call, operands),), built.workspace, deterministic)

        return Candidate(name, plan, save_engine=lambda: build().serialize())

    def judged(engine: Engine) -> Candidate:
        name, build = f"cuDNN {engine.name}", cache(engine.build)
        ruling = errata.of_engine(engine, facts, versions, partial(_has_room, build, float32_result))
        return candidate(name, build, ruling.deterministic)._replace(
            refused=EXCLUDED if options.excludes(name) else ruling.refused,
            family=f"cuDNN eng{engine.index}",
            settings=(engine.index, json.dumps(engine.knobs)),
            is_slow_to_build="runtime_compilation" in engine.behaviors,
        )

    def carried_over(index: int, knobs: str) -> Plan:
        found = judged(finalized().engine(index, json.loads(knobs)))
        if found.refused:
            raise Refused(found.refused)
        return found.build()

    if winner := task.winner:
        yield candidate(winner.name, partial(graph.load_plan, handle, winner.engine), winner.deterministic)
        return
    if task.standings:  # The heuristics would take longer than all the rest of planning.
        for each in task.standings:
            yield Candidate(
                each.name, partial(carried_over, *each.identity), save_engine=str, settings=each.identity
            )
        return
    left = {
        False: _MOST_PRECOMPILED,
        True: _MOST_COMPILED if worth_compiling else _MOST_COMPILED // 2 * task.thorough,
    }
    if options.varies:  # A function may take a race for each of a dozen buckets.
        left = {False: _MOST_PRECOMPILED // 2, True: _MOST_COMPILED // 2 * worth_compiling}
    # A race looks at all, to say why it refuses them. A plain call would spend 10 ms on that.
    exact = task.problem.inputs[0].dtype is dtypes.float32 and not options.tf32
    limit, without = (None, []) if task.thorough or options.exclude or first else (8, ["tensor_core"] * exact)
    if not task.thorough:  # The heuristics can name an FFT engine that is ten times slower than the rest.
        without.append("fft")
    refusals = set()
    found = finalized().engines(limit=limit, without=without)
    favourites = [engine for index in first for engine in islice((e for e in found if e.index == index), 1)]
    for engine in dict.fromkeys([*favourites, *found]):
        offer = judged(engine)
        if offer.refused:
            if (offer.family, offer.refused) not in refusals:  # Once will do for all its settings.
                refusals.add((offer.family, offer.refused))
                yield Candidate(offer.family, Plan, refused=offer.refused)
        elif left[offer.is_slow_to_build] > 0 or engine in favourites:
            left[offer.is_slow_to_build] -= 1
            yield offer


def _has_room(build: Callable[[], ExecutionPlan], nbytes: int | None) -> bool:
    try:
        return nbytes is not None and build().workspace >= nbytes
    except CudaError:
        return False
