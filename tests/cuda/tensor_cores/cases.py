"""Products with odd sizes and tails, each for cobia and PyTorch alike, and a way to pick their kernel."""

from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np

import cobia as cb
from cobia.core import dispatch
from cobia.core.backend import backend_for
from cobia.core.device import as_device
from cobia.cuda.ops import tensor_cores
from cobia.cuda.ops.tensor_cores import configs
from cobia.cuda.ops.tensor_cores.back_to_back import back_to_back
from cobia.cuda.tuning.candidates import Task
from cobia.ops.compound import BackToBack, ExtendedEpilogue, column_dim
from cobia.ops.conv import ConvBackwardFilter


class Array(NamedTuple):
    shape: tuple
    order: tuple | None = None  # Of its dimensions in memory.
    scale: float = 1
    dtype: str | None = None


class Case(NamedTuple):
    function: Callable  # Takes the namespace, and then the arrays.
    arrays: list

    def tensors(self, dtype):
        found = []
        for seed, (shape, order, scale, own_dtype) in enumerate(self.arrays):
            order = order or range(len(shape))
            values = (
                np.random.default_rng(seed).standard_normal([shape[dim] for dim in order], np.float32) * scale
            )
            tensor = cb.asarray(
                values > 0 if own_dtype == "bool" else values, dtype=own_dtype or dtype, device="cuda"
            )
            found.append(tensor.permute(*np.argsort(order).tolist()))
        return found

    def compiled(self):
        return cb.compile(lambda *tensors: self.function(cb, *tensors))


def dense(*shape, dtype=None):
    return Array(shape, dtype=dtype)


def weights(*shape, order=None):
    return Array(shape, order, np.prod(shape[1:]) ** -0.5)


def channels_last(array):
    return array._replace(order=(0, *range(2, len(array.shape)), 1))


def linear(function, *others, rows=(139,), depth=104, columns=88):
    """`function` takes the namespace, the product with its bias, and the other arrays."""
    return Case(
        lambda f, x, w, b, *rest: function(f, f.linear(x, w, b), *rest),
        [dense(*rows, depth), weights(columns, depth), dense(columns), *others],
    )


def matmul(a_order, b_order, rows=136, depth=200, columns=72, batch=()):
    a, b = (tuple(range(len(batch))) + tuple(len(batch) + d for d in order) for order in (a_order, b_order))
    arrays = [Array((*batch, rows, depth), a), Array((*batch, depth, columns), b, depth**-0.5)]
    return Case(lambda f, a, b: f.matmul(a, b), arrays)


def conv(image, kernel, transposed=False, after=lambda f, y: f.silu(y), others=(), columns=24, **geometry):
    name, channels = f"conv{'_transpose' * transposed}{len(kernel)}d", image[1]
    filters = weights(*((channels, columns) if transposed else (columns, channels)), *kernel)
    return Case(
        lambda f, x, w, b, *rest: after(f, getattr(f, name)(x, w, b, **geometry), *rest),
        [channels_last(dense(*image)), channels_last(filters), dense(columns), *others],
    )


def filter_gradient(image, result, kernel, layout=channels_last, **geometry):
    shape = (result[1], image[1], *kernel)

    def function(f, x, dy):
        if f is cb:
            return cb.conv_backward_filter(dy, x, shape, **geometry)
        return getattr(f.grad, f"conv{len(kernel)}d_weight")(x, shape, dy, **geometry)

    return Case(function, [layout(dense(*image)), layout(Array(result, scale=0.05))])


def planar(array):
    return array


def mlp(rows, depth, hidden, width, order=None, middle=lambda f, y: f.gelu(y)):
    def function(f, x, w1, b1, w2, b2, scale, skip):
        return f.linear(middle(f, f.linear(x, w1, b1)), w2, b2) * scale * 0.5 + skip

    layers = [
        weights(hidden, depth, order=order),
        dense(hidden),
        weights(width, hidden, order=order),
        dense(width),
    ]
    return Case(function, [dense(*rows, depth), *layers, dense(width), dense(*rows, width)])


def gated(f, y):
    gate, value = y.chunk(2, -1)
    return f.silu(gate) * value


def gelu_backward(f, dy, w, saved):
    """The gradients of GELU's input, and of the bias before it."""
    if f is cb:
        (dx,) = cb.vjp(cb.gelu, saved)[1](f.matmul(dy, w))
    else:
        import torch

        dx = torch.ops.aten.gelu_backward(f.matmul(dy, w), saved)
    return dx, dx.sum((0, 1))


def long_program(f, y):
    z = y
    for _ in range(20):
        z = f.tanh(z) * 0.25 + y
    return z


BY_ROWS, BY_COLUMNS = (0, 1), (1, 0)

# Those of the main loops.
PRODUCTS = {
    "rows by rows": matmul(BY_ROWS, BY_ROWS, rows=141),
    "rows by columns": matmul(BY_ROWS, BY_COLUMNS, rows=141, columns=77),
    "columns by rows": matmul(BY_COLUMNS, BY_ROWS),
    "columns by columns": matmul(BY_COLUMNS, BY_COLUMNS, columns=77),
    "few rows": linear(lambda f, y: f.relu(y), rows=(11,), depth=520, columns=200),
    "batch": matmul(BY_ROWS, BY_COLUMNS, rows=67, depth=96, batch=(3,)),
    "odd rows by odd rows": matmul(BY_ROWS, BY_ROWS, rows=67, depth=131, columns=77, batch=(2,)),
    "odd columns by odd columns": matmul(BY_COLUMNS, BY_COLUMNS, rows=141, depth=203, columns=70),
    "1x1 filter gradient": filter_gradient((5, 70, 8, 9), (5, 21, 8, 9), (1, 1), planar),
    "1x1 filter gradient on odd planes": filter_gradient((5, 70, 7, 11), (5, 21, 7, 11), (1, 1), planar),
    "filter gradient": filter_gradient(
        (3, 72, 11, 19), (3, 40, 6, 17), (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2)
    ),
    "3-d filter gradient": filter_gradient((2, 136, 3, 5, 7), (2, 72, 2, 5, 8), (2, 3, 2), padding=(0, 1, 1)),
    "conv1d": conv((2, 40, 301), (4,), stride=2, padding=5, dilation=3),
    "conv2d": conv((3, 72, 11, 9), (3, 2), stride=(2, 1), padding=(1, 0)),
    "conv3d": conv((2, 32, 3, 5, 7), (2, 3, 2), padding=(0, 2, 1), dilation=(1, 2, 1)),
    "one matrix for all taps": Case(
        lambda f, x, w: f.conv2d(x, w[:, :, None, None].expand(24, 40, 3, 3)),
        [channels_last(dense(3, 40, 11, 9)), weights(24, 40)],
    ),
    "pointwise": conv((3, 104, 9, 7), (1, 1), columns=72),
    "transposed 1-d": conv((2, 40, 151), (7,), True, stride=3, padding=2, output_padding=1, dilation=2),
    "transposed 2-d": conv((2, 40, 9, 7), (3, 4), True, stride=2, padding=1, output_padding=(1, 0)),
    "transposed 3-d": conv((1, 32, 4, 5, 6), (2, 3, 3), True, padding=(0, 1, 3), dilation=(1, 1, 2)),
}

EPILOGUES = {
    "gelu": linear(lambda f, y: f.gelu(y)),
    "scale and residual": linear(lambda f, y, scale, skip: y * scale * 0.3 + skip, dense(88), dense(139, 88)),
    "cast": linear(lambda f, y, skip: y.float() + skip, dense(139, 88, dtype="float32")),
    "any operands": linear(
        lambda f, y, mask, rows, turned, one: f.where(mask, y * rows, turned + one),
        *(dense(139, 83, dtype="bool"), dense(139, 1), Array((139, 83), BY_COLUMNS), dense()),
        columns=83,
    ),
    "before and after": linear(lambda f, y: (y, f.gelu(y)), rows=(3, 47)),
    "several results": linear(
        lambda f, y, skip: (z := y + skip, f.relu(z), z.float() * 2)[1:], dense(139, 88)
    ),
    "gate": linear(gated, rows=(3, 47), columns=144),
    "gate, and its input": linear(lambda f, y: (y, gated(f, y)), columns=144),
    "derivative and bias gradient": Case(
        gelu_backward, [dense(3, 47, 104), weights(104, 88), dense(3, 47, 88)]
    ),
    "statistics": linear(lambda f, y: (y, y.sum(0), (y.float() * y.float()).sum(0)), columns=83),
    "sums alone": linear(lambda f, y: f.relu(y).sum(0)),
    "long program": linear(long_program),
    "bias for each image": conv(
        (3, 40, 9, 7), (3, 3), after=lambda f, y, t: y + t, others=[dense(3, 24, 1, 1)], padding=1
    ),
    "statistics of a convolution": conv(
        (3, 40, 9, 7), (3, 3), after=lambda f, y: (y, y.sum((0, 2, 3))), padding=1
    ),
}

BACK_TO_BACK = {
    "96 wide": mlp((3, 67), 96, 384, 96),
    "192 wide": mlp((601,), 192, 768, 192),
    "tails": mlp((301,), 40, 136, 72),
    "transposed weights": mlp((301,), 72, 200, 40, BY_COLUMNS),
    "NaN past the end": mlp(
        (301,), 64, 104, 64, middle=lambda f, y: f.tanh(y) * f.sqrt(y.abs()) / f.sqrt(y.abs())
    ),
}


def variants(tile, turn):
    """Each cluster and split-K come round within six turns."""
    cluster_m, cluster_n = [(1, 1), (2, 1), (1, 2)][turn % 3] if tile.wgmma else (1, 1)
    return tile._replace(cluster_m=cluster_m, cluster_n=cluster_n, splits=1 + turn % 2)


class Unfit(Exception):
    """The configuration does not take the problem's layout or epilogue."""


@contextmanager
def running_on(config=None, sm_count=None):
    """Every product gets this configuration, on so many SMs. Yields the names of those plans."""
    backend, names = backend_for(as_device("cuda")), []
    context, usual = backend.context, backend.plan

    def plan(problem):
        task = Task(problem, context, usual, thorough=False)
        if isinstance(problem.op, BackToBack):
            (candidate,) = back_to_back(task)
        elif (
            isinstance(problem.op, ExtendedEpilogue | ConvBackwardFilter)
            or column_dim(*problem[:2]) is not None
        ):
            gemms = tensor_cores.gemms_for(problem)
            if not configs.fits(config, gemms[0]) or (config.wgmma and not gemms[0].suits_tma):
                raise Unfit
            candidate = tensor_cores.candidate(task, gemms, config)
        else:
            return usual(problem)
        names.append(candidate.name)
        with context:
            return candidate.build()

    dispatch.clear_plans()
    try:
        with (
            mock.patch.object(backend, "plan", plan),
            mock.patch.object(context, "sm_count", sm_count or context.sm_count),
            cb.options(tune=False),
        ):
            yield names
    finally:
        dispatch.clear_plans()
