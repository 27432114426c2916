"""Whole recurrent layers through cuDNN."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from math import prod
from typing import TYPE_CHECKING

from cobia.core import dtypes
from cobia.core.backend import Problem
from cobia.core.errors import CudaError
from cobia.core.layout import Spec
from cobia.core.options import Options
from cobia.core.plan import NULL, WORKSPACE, Command, Executor, Plan, Pointer
from cobia.cuda import libraries
from cobia.cuda.libraries.rnn import CudnnRnnBackward, CudnnRnnForward, RnnLayer
from cobia.cuda.ops.recurrent import persistent
from cobia.cuda.ops.recurrent.kernels import beats_two_launches_a_step
from cobia.cuda.plan.commands import Memcpy, Memset
from cobia.cuda.plan.params import workspace_layout
from cobia.cuda.tuning.candidates import Candidate, Refused, Task, refuse_if_excluded
from cobia.driver import memory
from cobia.driver.allocator import allocator_for
from cobia.driver.context import Context, get_context
from cobia.driver.streams import current_stream, outside_capture
from cobia.ops.recurrence import GATES, Join, Layer
from cobia.ops.recurrent_library import Terms, WholeLayer, WholeLayerBackward

if TYPE_CHECKING:
    from cobia.cudnn.rnn import Network

STANDARD, PERSISTENT, SMALL = "standard", "persist_static", "persist_static_small_h"
_NARROW = 64  # Units, up to which a step is so short that the launches around it decide.


def _bases(problem: Problem, rnn: RnnLayer, names: str) -> defaultdict[str, Pointer]:
    """By name, and null if absent: only an LSTM has the c's, and the last name is optional."""
    present = [name for name in names.split() if rnn.cell == "lstm" or not name.endswith(("c0", "cn"))]
    return defaultdict(
        lambda: Pointer(NULL), zip(present, map(Pointer, range(len(problem.operands))), strict=False)
    )


def _forward(problem: Problem, rnn: RnnLayer, network: Network) -> Plan:
    names = "x weights h0 c0 y hn cn reserve"
    at = _bases(problem, rnn, names)
    command = Command(CudnnRnnForward(rnn), (*(at[name] for name in names.split()), Pointer(WORKSPACE)))
    return Plan(f"cuDNN {rnn.algorithm}", (command,), network.workspace)


def _backward(problem: Problem, rnn: RnnLayer, network: Network) -> Plan:
    names = "x weights h0 c0 y reserve d_y d_hn d_cn d_x d_h0 d_c0 d_weights"
    at = _bases(problem, rnn, names)
    # cuDNN overwrites the reserve, and a pullback may be called again.
    (_, offset), _ = workspace_layout([network.workspace, network.reserve])
    copy = Pointer(WORKSPACE, offset)
    commands = [Command(Memcpy(network.reserve), (copy, at["reserve"]))]
    if "d_weights" in at:
        commands.append(Command(Memset(0, network.weight_space), (at["d_weights"],)))
    operands = (*(at[name] for name in names.split() if name != "reserve"), copy, Pointer(WORKSPACE))
    commands.append(Command(CudnnRnnBackward(rnn), operands))
    return Plan(f"cuDNN {rnn.algorithm}", tuple(commands), offset + network.reserve)


def cudnn(task: Task) -> Iterator[Candidate]:
    libraries.require(libraries.CUDNN, task.context)
    problem, context = task.problem, task.context
    op, x = problem.op, problem.inputs[0]
    assert isinstance(op, WholeLayer | WholeLayerBackward)

    def pinned() -> Plan:  # `find_terms` has tried it.
        rnn = _describe(op.layer, x, op.terms.algorithm, op.terms.tf32, training=True)
        return (_forward if isinstance(op, WholeLayer) else _backward)(problem, rnn, rnn.network(x.device))

    def build(algorithm: str) -> Plan:
        rnn = _describe(op.layer, x, algorithm, problem.options.tf32, training=False)
        network = rnn.network(x.device)
        if weight_layout(op.layer, network) != op.terms.weights:
            raise Refused("it lays the weights out in another way")
        return _tried(_forward(problem, rnn, network), problem, context)

    launches = 2 * x.shape[0] * op.layer.directions  # The standard algorithm's: a product and a cell a step.
    if isinstance(op, WholeLayerBackward) or op.keeps:
        yield Candidate(f"cuDNN {op.terms.algorithm}", pinned, launches=launches)
        return
    algorithms = _likely_algorithms(op.layer, x, problem.options, context)
    if task.thorough and _may_persist(op.layer, x, problem.options) and PERSISTENT not in algorithms:
        algorithms.append(PERSISTENT)
    for algorithm in algorithms:
        yield Candidate(f"cuDNN {algorithm}", partial(build, algorithm), launches=launches)


@lru_cache(maxsize=1024)
def find_terms(layer: Layer, x: Spec, options: Options, training: bool) -> Terms | None:
    """No other candidate can replace a pass that needs the reserve, so both are tried here."""
    context = get_context(x.device.ordinal)
    widest = max(layer.inputs, layer.directions * GATES[layer.cell] * layer.hidden)
    # A layer in parts needs no workspace, and has 64-bit offsets.
    if options.workspace_limit is not None or prod(x.shape[:2]) * widest >= 2**30:
        return None
    if layer.projection >= layer.hidden or libraries.status(libraries.CUDNN, context).fault:
        return None
    if persistent.serves(context, layer, x, options, training):
        return None
    likely = _likely_algorithms(layer, x, options, context)
    if likely == [STANDARD] and layer.hidden > _NARROW and beats_two_launches_a_step(layer, x, options):
        return None
    with context, outside_capture(context):
        for algorithm in likely if training else [STANDARD]:
            with suppress(Refused, CudaError):
                refuse_if_excluded(f"cuDNN {algorithm}", options)
                rnn = _describe(layer, x, algorithm, options.tf32, training=training)
                network = rnn.network(x.device)
                terms = Terms(weight_layout(layer, network), algorithm, options.tf32, network.reserve)
                if training:
                    _try_both_passes(WholeLayer(layer, terms, keeps=True), rnn, network, x, options)
                return terms
    return None


def _may_persist(layer: Layer, x: Spec, options: Options) -> bool:
    """In float32 the persistent algorithms keep only five digits of an LSTM's results."""
    suits = x.dtype is dtypes.float16 or (x.dtype is dtypes.float32 and options.tf32)
    return suits and not layer.projection and x.shape[1] <= 128


def _likely_algorithms(layer: Layer, x: Spec, options: Options, context: Context) -> list[str]:
    """The persistent ones keep the weights in registers, and are quick where those fit and tile evenly."""
    batch, gated = x.shape[1], GATES[layer.cell] > 1
    if not _may_persist(layer, x, options):
        return [STANDARD]
    if layer.hidden <= (128 if gated else 256):
        return [SMALL, STANDARD]
    tiles = layer.hidden % 128 == layer.inputs % 128 == 0 and layer.hidden <= 1024 and layer.directions == 1
    suits = batch % 8 == 0 if x.dtype is dtypes.float16 else batch <= 8
    if tiles and suits and layer.cell != "gru" and context.sm_count >= 98:
        return [PERSISTENT, STANDARD]
    return [STANDARD]


def _describe(layer: Layer, x: Spec, algorithm: str, tf32: bool, *, training: bool) -> RnnLayer:
    sizes = (x.shape[0], x.shape[1], layer.inputs, layer.hidden, layer.width, layer.directions)
    return RnnLayer(layer.cell, sizes, x.dtype.name, algorithm, tf32, training)


def weight_layout(layer: Layer, network: Network) -> Join:
    """cuDNN has PyTorch's order of gates, but gives a place for each. Absent biases stay zero."""
    gates, itemsize = GATES[layer.cell], network.dtype.itemsize
    offsets = []
    for direction in range(layer.directions):
        for name, shape in layer.shapes.items():
            first, count = {"ih": (0, gates), "hh": (gates, gates), "hr": (2 * gates, 1)}[name[-2:]]
            places = [network.offset(direction, first + gate, bias="bias" in name) for gate in range(count)]
            if places != [places[0] + gate * prod(shape) // count * itemsize for gate in range(count)]:
                raise Refused(f"the gates of {name} are not side by side")
            offsets.append(places[0] // itemsize)
    return Join(tuple(offsets), network.weight_space // itemsize)


def _try_both_passes(op: WholeLayer, rnn: RnnLayer, network: Network, x: Spec, options: Options) -> None:
    layer, context = op.layer, get_context(x.device.ordinal)
    sizes = (layer.width, layer.hidden)[: 1 + network.has_cell]
    states = [x.fresh((layer.directions, x.shape[1], size)) for size in sizes]
    inputs = (x, x.fresh((op.terms.weights.size,)), *states)
    y, *_, reserve = outputs = op.infer(*inputs)
    forward = Problem(op, inputs, outputs, options)
    back, inputs = WholeLayerBackward(layer, op.terms, for_weights=True), (*inputs, y, reserve, y, *states)
    for build, problem in (
        (_forward, forward),
        (_backward, Problem(back, inputs, back.infer(*inputs), options)),
    ):
        plan = build(problem, rnn, network)
        if plan.workspace > max(1 << 30, 2 * network.reserve):  # The tuner would refuse it.
            raise Refused("its workspace is too large")
        _tried(plan, problem, context)


def _tried(plan: Plan, problem: Problem, context: Context) -> Plan:
    """cuDNN refuses some algorithms only when they run.

    The tuner's own trial puts all operands in one buffer, which could stall a kernel whose blocks signal to
    each other through them.
    """
    stream, allocate = current_stream(context), allocator_for(context).allocate
    buffers = [allocate(spec.nbytes, stream) for spec in problem.operands]
    for buffer in buffers:
        memory.fill(context, buffer.address, 0, buffer.nbytes, stream)
    workspace = allocate(plan.workspace, stream)
    Executor(plan, context.device).run([buffer.address for buffer in buffers], workspace.address, stream)
    return plan
