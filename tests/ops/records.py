"""The words that the table of ops is written in. A record says what an op does, and holds no test."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

import cobia as cb
from cobia.core.dtypes import DType
from cobia.core.layout import channels_last

FLOATS = (cb.float32, cb.float16, cb.bfloat16, cb.float64)
INTEGERS = (cb.int32, cb.int64, cb.uint8, cb.int8, cb.int16)
NUMBERS = FLOATS + INTEGERS
EVERY_DTYPE = (*NUMBERS, cb.bool)

# Fills: from a random generator, a shape and a dtype to values, which are then cast to that dtype.


def normal(rng, shape, dtype):
    if dtype.is_floating_point:
        return rng.standard_normal(shape)
    return rng.integers(*{cb.bool: (0, 2), cb.uint8: (0, 256)}.get(dtype, (-50, 50)), shape)


def positive(rng, shape, dtype):
    return rng.uniform(0.25, 4, shape) if dtype.is_floating_point else rng.integers(1, 9, shape)


def tied(rng, shape, dtype):
    """So few values that equal ones meet all the time."""
    return rng.integers(0, 2 if dtype is cb.bool else 4, shape)


def extreme(rng, shape, dtype):
    values = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -2, 1e-6, 20, -20, 100, -100, 6e4, -6e4]
    return np.resize(rng.permutation(values), shape)


def among(*values):
    return lambda rng, shape, dtype: rng.choice(values, shape)


@dataclass(frozen=True)
class Array:
    """Stands for an operand. Unless it names a dtype, it has the one that is being tested."""

    shape: tuple[int, ...]
    fill: Callable = normal
    dtype: DType | None = None
    order: tuple[int, ...] | None = None  # Of its dimensions in memory, outermost first.
    is_exact: bool = False  # No other values will do, such as those that a broadcast layout leaves.
    is_bias: bool = False  # It is added last, to a result that may have been rounded already.

    def __repr__(self):
        order = "@" + "".join(map(str, self.order)) if self.order else ""
        return f"{self.dtype or ''}[{'x'.join(map(str, self.shape))}]{order}"


def array(*shape, **fields):
    return Array(shape, **fields)


def nhwc(*shape, **fields):
    """A channels-last operand, of any rank. Its shape is still (N, C, ...)."""
    return Array(shape, order=channels_last(len(shape)), **fields)


def transposed(*shape, **fields):
    """An operand whose matrices are column-major."""
    *batch, rows, columns = range(len(shape))
    return Array(shape, order=(*batch, columns, rows), **fields)


def bias(*shape):
    return Array(shape, is_bias=True)


@dataclass(frozen=True, eq=False)
class Sample:
    """The arguments of one call.

    The CPU runs each sample in every dtype and layout. A GPU compiles a kernel for each of those, so there a
    sample runs in the record's first dtype and as it is written, unless it asks for more.
    """

    args: tuple
    kwargs: dict
    dtypes: tuple[DType, ...] = ()  # Further ones for a GPU.
    layouts_dtype: DType | None = None
    exclusive: bool = False  # It makes sense in `dtypes` alone.

    def also_in(self, *dtypes):
        return replace(self, dtypes=dtypes)

    def only_in(self, *dtypes):
        return replace(self, dtypes=dtypes, exclusive=True)

    def in_every_layout(self, dtype=cb.float32):
        """On a GPU too, try each awkward layout on each operand and on `out`."""
        return replace(self, layouts_dtype=dtype)

    @property
    def arrays(self):
        values = (*self.args, *self.kwargs.values())
        items = (item for value in values for item in (value if type(value) is tuple else [value]))
        return [item for item in items if isinstance(item, Array)]

    def call(self, function, operands, **more):
        """Call `function`, with `operands` in the places of the arrays, which may be in a tuple."""
        supply = iter(operands)

        def filled(value):
            if type(value) is tuple:
                return tuple(map(filled, value))
            return next(supply) if isinstance(value, Array) else value

        args = filled(self.args)
        return function(*args, **({name: filled(value) for name, value in self.kwargs.items()} | more))

    def __repr__(self):
        named = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return ",".join([*map(repr, self.args), *named]).replace(" ", "")


def call(*args, **kwargs):
    return Sample(args, kwargs)


@dataclass
class Record:
    """All that the generic tests need to know of `cobia.<name>`."""

    name: str
    samples: Sequence[Sample]  # The first runs in all of `dtypes` on every device.
    bad: Sequence[tuple[Sample, type[Exception], str]] = ()  # With the error, and words that it must hold.
    dtypes: Sequence[DType] = FLOATS  # It must refuse the others.
    reference: Callable | None = None  # By default, PyTorch's function of the same name.
    # Where terms can cancel, the error follows their size and not the result's. Say one of:
    sums: bool = False  # The op adds up its operands, or products of them.
    terms: Callable | None = None  # From the reference's arguments to the size of the terms.
    broadcasts: bool = False  # It `sums`, but the gradient of a repeated operand adds up rounded shares.
    in_steps: bool = False  # It `sums`, but as several ops, each of which rounds to the dtype.
    rounds_terms: bool = False  # Its `terms` may be rounded to the dtype before they are added.
    gradient_terms: Callable | None = None  # From a cotangent and the arguments, the same by operand.
    differentiable: bool = True
    function: Callable = field(init=False)

    def __post_init__(self):
        self.function = getattr(cb, self.name)
        self.reference = self.reference or getattr(torch.nn.functional, self.name, None)
        self.reference = self.reference or getattr(torch, self.name)

    def dtypes_of(self, sample, *, all_that_apply):
        if sample.exclusive:
            return sample.dtypes
        if all_that_apply or sample is self.samples[0]:
            return self.dtypes
        return tuple(dict.fromkeys([self.dtypes[0], *sample.dtypes]))
