"""Problems written out by hand, and an op whose candidates a test makes up."""

from dataclasses import dataclass

import numpy as np

import cobia as cb
from cobia.core import dispatch
from cobia.core.backend import Problem, backend_for
from cobia.core.device import as_device
from cobia.core.layout import channels_last, dense
from cobia.core.op import Op
from cobia.core.options import Options, current_options
from cobia.core.plan import Call, Command, Plan, Pointer
from cobia.cuda.plan.commands import Memcpy
from cobia.cuda.tuning.candidates import Candidate, Refused, providers
from cobia.cuda.tuning.scratch import Scratch
from cobia.ops.conv import Conv, Geometry
from cobia.ops.fused import Fused
from cobia.ops.program import Builder

CUDA = as_device("cuda")


def rows(*shape, dtype=cb.bfloat16):
    return dense(shape, dtype, CUDA)


def image(*shape, dtype=cb.bfloat16):
    return dense(shape, dtype, CUDA, channels_last(len(shape)))


def conv(rank=2, stride=1, padding=1, groups=1):
    return Conv(Geometry((stride,) * rank, (padding,) * rank, (padding,) * rank, (1,) * rank, groups))


def problem_of(op, *inputs, epilogue=None, **options):
    """`epilogue` takes the op's result and the inputs after the second, widened."""
    if epilogue:
        builder = Builder()
        values = [builder.input(i, spec.dtype).widened() for i, spec in enumerate(inputs[1:])]
        op = Fused(op, 2, builder.finish([epilogue(*values).to(inputs[0].dtype)]))
    return Problem(op, inputs, op.infer(*inputs), Options(**options))


def random(*shape, dtype=cb.float32):
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return cb.asarray(values, dtype=dtype, device="cuda")


@dataclass(frozen=True)
class Copy(Op):
    def infer(self, x):
        return (x.fresh(),)


@dataclass
class Copier:
    """A candidate for `Copy`, which the stopwatch of `enter` says takes `seconds`."""

    name: str
    seconds: float = 1e-5
    workspace: int = 0
    deterministic: bool = True
    last_resort: bool = False
    flaw: object = None  # Runs after the copy, with the output's address and the stream.
    estimate: float = 0
    launches: int = 0
    family: str = ""
    skipped: int = 0  # Bytes at the end that it leaves unwritten.
    sizes: range = range(1 << 62)  # Those that it takes.
    is_slow_to_build: bool = False
    is_library: bool = True
    discount: float = 1

    def __call__(self, task):
        if task.problem.outputs[0].numel not in self.sizes:
            raise Refused("not at this size")
        nbytes = task.problem.outputs[0].nbytes - self.skipped
        commands = [Command(Memcpy(nbytes), (Pointer(1), Pointer(0)))]
        commands += [Command(_Flaw(self.flaw), (Pointer(1),))] * bool(self.flaw)
        plan = Plan(self.name, tuple(commands), self.workspace, self.deterministic)
        hints = {"seconds": self.estimate, "launches": self.launches, "family": self.family}
        hints |= {
            "discount": self.discount,
            "is_slow_to_build": self.is_slow_to_build,
            "save_engine": self.name.__str__ if self.is_library else None,
        }
        yield Candidate(self.name, lambda: plan, last_resort=self.last_resort, **hints)

    def __post_init__(self):
        self.__name__ = self.name  # It is its own provider.

    __hash__ = object.__hash__


@dataclass(frozen=True)
class _Flaw(Call):
    function: object

    def load(self, device):
        return lambda addresses, stream: self.function(*addresses, stream)


_field = []
providers.register(Copy, lambda op, problem: _field)


def enter(monkeypatch, *field):
    """Make `field` the providers of `Copy`. They really run, but the times are their own claims."""
    _field[:] = field
    run, time = Scratch.run, Scratch.time

    def claim(plan, measured):
        return next((each.seconds for each in field if getattr(each, "name", "") == plan.name), measured)

    def claimed_run(self, plan, *args):
        found = run(self, plan, *args)
        return found._replace(seconds=claim(plan, found.seconds), on_device=claim(plan, found.on_device))

    monkeypatch.setattr(Scratch, "run", claimed_run)
    monkeypatch.setattr(Scratch, "time", lambda self, plan, *args: claim(plan, time(self, plan, *args)))


def copy(x):
    return dispatch.apply(Copy(), x)


def chosen(x, **options):
    """The name of the plan that `copy(x)` gets."""
    with cb.options(**options):
        return (
            backend_for(CUDA)
            .plan(Problem(Copy(), (x.spec,), Copy().infer(x.spec), current_options.value))
            .name
        )


def verdicts(function, *args, **kwargs):
    ((_, found),) = cb.explain(function, *args, **kwargs).ops
    return {verdict.name: verdict for verdict in found}


def varying():
    """A compiled copy that has had other sizes."""
    compiled = cb.compile(copy)
    compiled(random(4))
    return compiled


def kernel_at(compiled, size):
    x = random(size)
    np.testing.assert_array_equal(compiled(x).numpy(), x.numpy())
    (step,) = compiled.explain(x).steps
    return step.kernel
