"""Seeded random programs. Each op has a step in op_steps.py, and `STEPS` adds what the passes look for.

A step draws its operands and attributes from a `Draw`, and may well be invalid: a program keeps those steps
that run on placeholders. Each step has a seed of its own, so it makes the same choices at every run.
"""

import itertools
import random
from functools import partial
from types import MappingProxyType

import numpy as np

import cobia as cb
from cobia.compiler.tracer import Tracer
from cobia.core.interceptor import current_interceptor
from cobia.core.layout import broadcast_shapes
from tests.compiler.op_steps import OP_STEPS, SMOOTH

SHAPES = [(), (4,), (6,), (4, 6), (6, 4), (4, 4), (1, 4), (2, 4, 6), (2, 4, 4, 6), (1, 4, 6, 4), (2, 0, 4)]
DTYPES = [cb.float32, cb.float64] * 3 + [cb.float16, cb.bfloat16, cb.float32, cb.int32, cb.uint8]


class Draw:
    """The choices of one step."""

    def __init__(self, program, values, seed):
        self.program, self.values, self.random = program, values, random.Random(seed)

    def one_of(self, *choices):
        return self.random.choice(choices)

    def any(self, fits=lambda x: True):
        """Mostly a recent value, so that chains form."""
        found = [x for x in self.values if x.dtype is self.program.dtype and fits(x)]
        if not found:
            raise LookupError
        return found[-1] if self.random.random() < 0.55 else self.random.choice(found)

    def weight(self, *shape):
        return self.program.weight(shape, self.random.randrange(3))

    def beside(self, x, numbers=True):
        """Something that broadcasts to `x`."""
        kind = self.one_of("value", "value", "value", "weight", "channel", "number" if numbers else "value")
        if kind == "value":
            return self.any(lambda y: broadcasts(y.shape, x.shape))
        if kind == "number":
            return self.one_of(2, -1, 0.5, 3)
        dim = self.dim(x)
        return self.weight(*x.shape[dim:]) if kind == "weight" else self.weight(*along(x, dim))

    def dim(self, x):
        return self.random.randrange(max(x.ndim, 1))

    def index(self, x):
        return tuple(self.one_of(*self.program.cuts) for _ in x.shape)

    def indices(self, size, *shape, distinct=False):
        """Below `size`. Those that are `distinct` do not repeat, so that no write competes with another."""
        if not size or (distinct and np.prod(shape) > size):
            raise LookupError
        draw = self.random.sample if distinct else self.random.choices
        values = np.reshape(draw(range(size), k=int(np.prod(shape))), shape)
        return cb.asarray(values.tolist(), self.one_of(cb.int32, cb.int64), self.program.device)

    def order(self, x):
        return self.random.sample(range(x.ndim), x.ndim)

    def shape_like(self, x):
        n = x.numel()
        return self.one_of((-1,), (2, n // 2), (n // 4, 4), (1, 2, n // 4, 2), x.shape[::-1])


def along(x, dim):
    return x.shape[dim : dim + 1] + (1,) * (x.ndim - dim - 1)


def broadcasts(shape, onto):
    try:
        return broadcast_shapes(shape, onto) == onto
    except cb.Error:
        return False


def conv(d, x):
    function = {3: cb.conv1d, 4: cb.conv2d, 5: cb.conv3d}[x.ndim]
    groups, size, filters = d.one_of(1, 1, 2), d.one_of(1, 3), d.one_of(4, 6)
    w = d.weight(filters, x.shape[1] // groups, *[size] * (x.ndim - 2))
    return function(x, w, d.one_of(None, d.weight(filters)), d.one_of(1, 1, 2), size // 2, groups=groups)


def conv_transpose(d, x):
    function = {3: cb.conv_transpose1d, 4: cb.conv_transpose2d, 5: cb.conv_transpose3d}[x.ndim]
    groups = d.one_of(1, 2)
    w = d.weight(x.shape[1], 4 // groups, *[2] * (x.ndim - 2))
    return function(x, w, d.one_of(None, d.weight(4)), d.one_of(1, 2), groups=groups)


def block(d, x):
    """What most of the passes look for, which single steps would seldom line up."""
    y = d.one_of(conv, conv, conv_transpose, linear)(d, x)
    y = d.one_of(batch_norm, lambda d, y: (1 - y) * d.weight(*along(y, d.dim(y))) * 2)(d, y)
    return cb.relu(y + d.beside(y))


def linear(d, x):
    return cb.linear(x, d.weight(6, x.shape[-1]), d.one_of(None, d.weight(6)))


def batch_norm(d, x):
    mean, spread, scale, shift = (d.weight(x.shape[1]) for _ in range(4))
    return cb.batch_norm(x, mean, spread * spread + 1, scale, shift)


def pool(d, x, name, *arguments, **attributes):
    result = getattr(cb, f"{name}{min(max(x.ndim - 2, 1), 3)}d")(x, *arguments, **attributes)
    return result[0] if isinstance(result, tuple) else result


def select(d, x):
    # On an exact value, since a comparison would blow a rounding error up.
    w, other = d.weight(*x.shape), d.weight(*x.shape[-1:])
    mask = d.one_of(cb.lt, cb.le, cb.gt, cb.ge, cb.eq, cb.ne)(w, other)
    return cb.where(d.one_of(mask, ~mask, mask & (w > 0), mask | (w > 0)), x, d.beside(x))


def narrow(d, x):
    dtype = d.one_of(cb.float16, cb.bfloat16, cb.float32, cb.float64, cb.int32, cb.bool)
    return x + d.weight(*x.shape).to(dtype).to(x.dtype)


def assign(d, x):
    target = x[d.index(x)]
    target[...] = d.beside(target)


def shift(d, x):
    x[1:] = d.one_of(x[:-1], x[::-1][1:], x[:-1] * 2, x[0])


def take(d, x):
    dim = d.dim(x)
    return d.one_of(
        lambda: cb.index_select(x, dim, d.indices(x.shape[dim], 4)),
        lambda: cb.gather(x, dim, d.indices(x.shape[dim], *x.shape)),
        lambda: cb.embedding(d.indices(x.shape[0], 2, 2), x.reshape(x.shape[0], -1), 0),
        lambda: x[(*d.index(x)[:dim], d.indices(x.shape[dim], 2, 1) - x.shape[dim])],
    )()


def put(d, x):
    dim, out = d.dim(x), d.one_of(x, x, None)
    at, before = d.indices(x.shape[dim], 2, distinct=True), (slice(None),) * dim
    rows = d.one_of(x, d.any(lambda y: y.shape == x.shape))[(*before, slice(2))]
    # The last is made with more dimensions than it is written with.
    rows = d.one_of(
        lambda: rows,
        lambda: cb.tanh(rows) + d.beside(rows),
        lambda: (rows.reshape(*rows.shape[:-1], 2, -1)[..., ::-1, :] * 2).reshape(rows.shape),
    )()
    return d.one_of(
        lambda: cb.index_copy(x, dim, at, rows, out=out),
        lambda: cb.scatter(
            x, dim, at.reshape(along(rows, dim)).expand(rows.shape), d.one_of(rows, 1), out=out
        ),
        lambda: x.__setitem__((*before, at), d.one_of(rows, d.beside(rows))),
    )()


def pad(d, x):
    return cb.pad(x, d.one_of((1, 2), (0, 1, 1, 0)), d.one_of("constant", "reflect", "replicate"))


def statistic(d, x):
    function = d.one_of(cb.amax, cb.amin, cb.logsumexp, cb.var, cb.norm, cb.prod)
    return function(cb.tanh(x), dim=d.dim(x), keepdim=d.one_of(True, False))


def row_norm(d, x):
    """A large epsilon, since a row may be nearly constant."""
    function, width = d.one_of(cb.layer_norm, cb.rms_norm), x.shape[-1]
    return function(d.one_of(x, x + d.beside(x)), (width,), d.one_of(None, d.weight(width)), eps=0.1)


def about_rows(d, x):
    """Norms as people write them, along any dimensions."""
    dims = tuple(d.order(x)[: d.one_of(1, 1, 2)])
    centered = x - d.one_of(cb.mean, cb.amax, cb.amin)(d.one_of(x, x * d.beside(x)), dims, True)
    return d.one_of(
        lambda: centered,
        lambda: cb.exp(cb.tanh(centered)) / cb.sum(cb.exp(cb.tanh(centered)), dims, True),
        lambda: centered * cb.rsqrt(cb.mean(centered * centered, dims, True) + 1),
    )()


def by_place(d, x):
    places = cb.arange(1, 2 * x.numel() + 1, 2, device=x.device).reshape(x.shape)
    return cb.where(places[d.one_of((), 0, (..., slice(1)))] % 3 > 0, x, d.beside(x))


def move(d, x):
    return d.one_of(
        lambda: cb.roll(x, (1, 3)[: x.ndim], tuple(d.order(x)[:2])),
        lambda: cb.tile(x, d.one_of((2,), (2, 1))),
        lambda: cb.cat([x[..., 2:], -x[..., :2]], -1),
        lambda: cb.pad(x, (2, 1), "circular"),
        lambda: cb.interpolate(x, scale_factor=2),
        lambda: cb.tril(x),
    )()


def siblings(d, x):
    first, second = (cb.linear(x, d.weight(8, x.shape[-1]), d.one_of(None, d.weight(8))) for _ in range(2))
    return d.one_of(lambda: cb.silu(first) * second, lambda: cb.tanh(first @ second.mT))()


def rope(d, x):
    cos, sin = (d.weight(x.shape[-2] + 2, x.shape[-1] // 2) for _ in range(2))
    return cb.rope(x, cos, sin, d.one_of(1, d.indices(3)), interleaved=d.one_of(True, False))


def gradient(d, x):
    layer = d.one_of(linear, conv, conv_transpose, take, lambda d, x: pool(d, x, "avg_pool", 2))
    activation = d.one_of(cb.tanh, cb.silu, lambda y: cb.softmax(y, -1))
    value, grad = cb.value_and_grad(lambda x: cb.sum(cb.sin(activation(layer(d, x)))))(x)
    return grad + cb.tanh(value)


def gradient_of_steps(d, x):
    """Of a short program on copies of two values and of a weight, which depends on neither until written."""
    names = d.random.choices(list(DIFFERENTIATED), list(DIFFERENTIATED.values()), k=d.random.randint(2, 5))
    steps = [(name, d.random.getrandbits(32)) for name in names]

    def total(x, y):
        values = d.program.run(steps, [d.weight(*x.shape).clone(), y.clone(), x.clone()])
        return sum(cb.sum(cb.sin(value + d.weight(*value.shape))) for value in values)

    _, (dx, dy) = cb.value_and_grad(total, (0, 1))(x, d.any())
    return cb.sin(dx) + cb.mean(cb.sin(dy)) if dy.numel() else cb.sin(dx)


def run_op(name, d, x):
    return OP_STEPS[name](getattr(cb, name), d, x)


def differentiate_op(name, d, x):
    value, grad = cb.value_and_grad(lambda x: cb.sum(cb.sin(run_op(name, d, x))))(x)
    return cb.tanh(grad) + cb.tanh(value / 16)


# How often each is drawn, and what it does with `x`. Results should stay near 1 and be continuous in `x`.
STEPS = {
    "unary": (5, lambda d, x: d.one_of(cb.relu, cb.neg, cb.abs, cb.tanh, cb.sigmoid, cb.silu, cb.gelu)(x)),
    "bounded": (1, lambda d, x: d.one_of(cb.sin, cb.cos, cb.exp, cb.square)(cb.tanh(x))),
    "positive": (1, lambda d, x: d.one_of(cb.sqrt, cb.rsqrt, cb.log, lambda y: y**1.5)(abs(x) + 1)),
    "binary": (8, lambda d, x: d.one_of(cb.add, cb.sub, cb.mul, cb.maximum, cb.minimum)(x, d.beside(x))),
    "div": (1, lambda d, x: x / (abs(d.beside(x)) + 1)),
    "repeat": (1, lambda d, x: cb.tanh(x) * 2 - cb.tanh(x)),
    "select": (1, select),
    "literal": (1, lambda d, x: x + cb.asarray([1.0] * x.shape[-1], x.dtype, x.device)),
    "widen": (1, lambda d, x: (x.to(cb.float64) * 2).to(x.dtype)),
    "narrow": (1, narrow),
    "clone": (2, lambda d, x: x.clone()),
    "contiguous": (1, lambda d, x: x.contiguous()),
    "permute": (3, lambda d, x: x.permute(d.order(x))),
    "reshape": (3, lambda d, x: x.reshape(d.shape_like(x))),
    "slice": (3, lambda d, x: x[d.index(x)]),
    "expand": (1, lambda d, x: (y := x.unsqueeze(d.dim(x))).expand([2 if n == 1 else n for n in y.shape])),
    "reduce": (2, lambda d, x: d.one_of(cb.sum, cb.mean)(x, d.dim(x), d.one_of(True, False))),
    "softmax": (1, lambda d, x: d.one_of(cb.softmax, cb.log_softmax)(x, d.dim(x))),
    "matmul": (3, lambda d, x: x @ d.one_of(d.weight(x.shape[-1], 4), d.weight(x.shape[-1]), x.T)),
    "linear": (3, linear),
    "conv": (7, conv),
    "conv_transpose": (2, conv_transpose),
    "block": (4, block),
    "batch_norm": (4, batch_norm),
    "max_pool": (1, lambda d, x: pool(d, x, "max_pool", 2, 1, return_indices=d.one_of(True, False))),
    "avg_pool": (1, lambda d, x: pool(d, x, "avg_pool", 3, 1, 1)),
    "adaptive": (1, lambda d, x: pool(d, x, d.one_of("adaptive_avg_pool", "adaptive_max_pool"), 2)),
    "assign": (3, assign),
    "shift": (1, shift),
    "update": (3, lambda d, x: d.one_of(cb.add, cb.sub, cb.mul)(x, d.beside(x), out=x)),
    "product_out": (1, lambda d, x: cb.matmul(x, d.weight(x.shape[-1], x.shape[-1]), out=x)),
    "store": (3, lambda d, x: d.any(lambda y: y is not x and broadcasts(x.shape, y.shape)).copy_(x)),
    "gradient": (2, gradient),
    "gradient of steps": (12, gradient_of_steps),  # Most that are drawn are invalid.
    "take": (3, take),
    "put": (5, put),
    "cat": (2, lambda d, x: d.one_of(cb.cat, cb.stack)([x, d.any(lambda y: y.shape == x.shape)], d.dim(x))),
    "pad": (2, pad),
    "clamp": (1, lambda d, x: cb.clamp(x, d.one_of(None, 0), 1)),
    "flip": (1, lambda d, x: cb.flip(x, [d.dim(x)])),
    "statistic": (2, statistic),
    "cumsum": (1, lambda d, x: cb.cumsum(x, d.dim(x))),
    "row_norm": (2, row_norm),
    "rope": (1, rope),
    "about_rows": (2, about_rows),
    "by_place": (1, by_place),
    "move": (2, move),
    "siblings": (1, siblings),
}
# Those that `gradient_of_steps` draws, and how often. Their gradients are continuous.
DIFFERENTIATED = {
    **dict.fromkeys(["permute", "reshape", "slice", "expand", "assign", "update", "store"], 3),
    **dict.fromkeys(["shift", "put", "take", "select", "bounded", "contiguous", "cat", "pad", "flip"], 1),
    **dict.fromkeys(["reduce", "softmax", "cumsum", "row_norm", "matmul", "product_out", "conv"], 1),
    **dict.fromkeys(["move", "by_place"], 1),
}
# Those of a program that is all reductions, movement and what lies between them.
FUSIBLE = {
    **dict.fromkeys(["about_rows", "reduce", "move", "binary"], 5),
    **dict.fromkeys(["statistic", "softmax", "row_norm", "cat", "pad", "by_place", "unary", "update"], 2),
    **dict.fromkeys(["permute", "reshape", "slice", "expand", "assign", "widen", "gradient of steps"], 1),
}
OF_ONE_OP = {f"cb.{name}": (0.2, partial(run_op, name)) for name in OP_STEPS}
OF_ONE_OP |= {f"gradient of cb.{name}": (0.1, partial(differentiate_op, name)) for name in SMOOTH}
STEPS |= OF_ONE_OP

# Compiled, these may add in another order or round less often. In 16 bits the others must give the same bits.
INEXACT = {"reduce", "softmax", "matmul", "linear", "conv", "avg_pool", "adaptive", "product_out", "gradient"}
INEXACT |= {"conv_transpose", "block", "statistic", "cumsum", "row_norm", "rope", "gradient of steps"}
INEXACT |= {"about_rows", "siblings", *OF_ONE_OP}
TOLERANCES = {cb.float64: 1e-9, cb.float32: 1e-3}  # Of the largest value. Other dtypes must be exact.


class Program:
    """A function of three arrays that closes over two more, which it may write into, and over weights.

    One with a `feature` is short: that step, with one or two before it and one after.
    """

    cuts = (*np.s_[:, :, 1:, :-1, ::2, ::-1, -2::-2], 0, -1)  # What an index does to a dimension.
    dtypes = DTYPES
    left_out = frozenset()  # Steps that it never draws.
    mix = MappingProxyType({name: weight for name, (weight, _) in STEPS.items()})

    def __init__(self, seed, device, dtype, feature=None):
        self.seed, self.device, self.dtype = seed, device, dtype
        self.feature, self._weights = feature, {}
        choose = random.Random(f"{seed} {feature}" if feature else seed)
        self._shapes = choose.choices(SHAPES, [1, 1, 1, 2, 2, 3, 1, 3, 5, 3, 0.3], k=3)
        if feature:  # Every step can take this one.
            self._shapes[2] = (2, 4, 6)
        self._shapes += choose.choices(self._shapes, k=2)
        self.steps = []
        skipped = self.left_out | (INEXACT if dtype.itemsize == 2 else set())
        weights = [self.mix.get(name, 0) * (name not in skipped) for name in STEPS]
        arrays, length = self.arrays(0), choose.randint(3, 4 if feature else 14)
        for _ in range(1000):
            name = (
                feature
                if feature and len(self.steps) == length - 2
                else choose.choices(list(STEPS), weights)[0]
            )
            self.steps.append((name, choose.getrandbits(32)))
            if not self._is_valid(arrays):
                self.steps.pop()
            if len(self.steps) == length:
                return
        raise AssertionError(f"no further step is valid in {self}")

    def __repr__(self):
        arguments = f"{self.seed}, {self.device!r}, {self.dtype}, {self.feature!r}"
        return f"{type(self).__name__}({arguments}): {[name for name, _ in self.steps]}"

    def weight(self, shape, variant):
        if (shape, variant) not in self._weights:
            values = np.random.default_rng([variant, *shape]).integers(-8, 9, shape) / 8
            with current_interceptor.override(None):
                self._weights[shape, variant] = self._array(values)
        return self._weights[shape, variant]

    def arrays(self, call):
        """Fresh values in layouts that are the same for each call: permuted, strided or misaligned."""
        arrays, generator = [], np.random.default_rng([self.seed, call])
        for shape in self._shapes:
            choose, order = random.Random(f"{self.seed} {shape}"), list(range(len(shape)))
            if choose.random() < 0.3:
                choose.shuffle(order)
            step, start = choose.choice([(1, 0)] * 4 + [(1, 1), (2, 0)])
            flat = self._array(generator.uniform(-1, 1, start + step * int(np.prod(shape))))[start::step]
            arrays.append(flat.reshape([shape[dim] for dim in order]).permute(np.argsort(order).tolist()))
        return arrays

    def __call__(self, *arrays):
        values = self.run(self.steps, list(arrays))
        if self.feature:  # Or its result might be dead code.
            return values[-2:]
        return [values[-1], *random.Random(self.seed).sample(values, self.seed % 3)]

    def run(self, steps, values):
        """`values`, with the result of each step appended."""
        for name, seed in steps:
            draw = Draw(self, values, seed)
            if (result := STEPS[name][1](draw, draw.any())) is not None:
                self.append(values, result)
        return values

    def append(self, values, result):
        values.append(result)

    def aliases(self, x, y):
        return x.buffer.root is y.buffer.root

    def eager(self, arrays):
        """The results that a compiled call is held to."""
        return self(*arrays)

    def assert_close(self, got, wanted, when):
        tolerance = TOLERANCES.get(self.dtype if self.dtype.is_floating_point else got.dtype, 0)
        got, wanted = got.numpy().astype(np.float64), wanted.astype(np.float64)
        tolerance *= max(1, np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        np.testing.assert_allclose(
            got, wanted, rtol=0, atol=tolerance, err_msg=f"{when}: {self}", strict=True
        )

    def _array(self, values):
        values = values if self.dtype.is_floating_point else np.int64(values * 8)
        return cb.asarray(np.asarray(values).astype(self.dtype.numpy), device=self.device)

    def _is_valid(self, arrays):
        try:
            with current_interceptor.override(Tracer()):
                return self(*arrays)[0].numel() <= 2000
        except (cb.Error, LookupError):
            return False


def check(seed, device, feature=None, kind=Program):
    """Three calls, eager and compiled. On the last, arrays of one layout are the same array."""
    dtype = kind.dtypes[seed // 2 % (2 if feature else len(kind.dtypes))]
    program = kind(seed, device, dtype, feature)
    eager_state, state = program.arrays(0)[3:], program.arrays(0)[3:]
    compiled = cb.compile(lambda *arguments: program(*arguments, *state), freeze=seed % 2 == 1)
    pairs = []
    for call in range(1, 4):
        theirs, ours = program.arrays(call)[:3] + eager_state, program.arrays(call)[:3] + state
        if call == 3:
            for a, b in itertools.combinations(range(5), 2):
                if a < 3 and ours[a].spec == ours[b].spec:
                    theirs[a], ours[a] = theirs[b][...], ours[b][...]
        cb.manual_seed(call)
        expected = program.eager(theirs)
        cb.manual_seed(call)
        results = compiled(*ours[:3])
        assert [x.spec for x in results] == [x.spec for x in expected], program
        pairs += zip(results, expected, strict=True)
        for got, wanted in [*pairs, *zip(ours, theirs, strict=True)]:
            program.assert_close(got, wanted.numpy(), f"compiled, in call {call}")
