"""`vjp` and `value_and_grad` on whole functions. tests/ops has the rule of each op."""

import collections
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import cobia as cb
from cobia.core.errors import TraceError
from cobia.ops.softmax import Softmax


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def close(actual, expected):
    actual = actual.numpy() if isinstance(actual, cb.Tensor) else actual
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


def grad(function, *primals):
    return cb.value_and_grad(lambda *args: cb.sum(function(*args)), range(len(primals)))(*primals)[1]


def check(function, *arrays, device="cpu", compiled=False, reference=None):
    """`function(f, ...)`, with cobia as `f`, has the result and the gradients that it has with PyTorch."""
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = (reference or function)(torch, *(leaf.clone() for leaf in leaves))
    cotangent = normal(*expected.shape, seed=9)
    total = (expected * torch.tensor(cotangent)).sum() + sum(0 * leaf.sum() for leaf in leaves)
    wanted = [expected, *torch.autograd.grad(total, leaves)]

    def both(cotangent, *primals):
        result, pullback = cb.vjp(lambda *primals: function(cb, *primals), *primals)
        return result, *pullback(cotangent)

    tensors = [cb.asarray(array.copy(), device=device) for array in (cotangent, *arrays)]
    with cb.options(tune=False):
        results = (cb.compile(both) if compiled else both)(*tensors)
    for ours, theirs in zip(results, wanted, strict=True):
        close(ours, theirs)


def zeros(f, like):
    """An array that does not depend on the primals."""
    return (like > np.inf).to(like.dtype)


eager_and_compiled = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])

# Views

VIEWS = {
    "itself": lambda x: x,
    "row": lambda x: x[1],
    "element": lambda x: x[1, -1, 2],
    "box": lambda x: x[:, 1:3, ::2],
    "new axis": lambda x: x[None, ..., 1, None],
    "empty": lambda x: x[:, 2:2],
    "permute": lambda x: x.permute(2, 0, 1),
    "reshape": lambda x: x.reshape(6, 4),
    "reshape that copies": lambda x: x.transpose(0, 2).reshape(-1),
    "squeeze": lambda x: x[:1].squeeze(0).unsqueeze(2),
    "expand": lambda x: x[:, :1].expand(5, 2, 6, 4),
    "expand to nothing": lambda x: x[:1].expand(0, 3, 4),
    "slice of expand": lambda x: x[0].expand(5, 3, 4)[1:3, 1:].transpose(0, 1),
    "contiguous": lambda x: x.permute(1, 2, 0).contiguous()[1:],
    "overlapping": lambda x: x[:, 1:] * x[:, :-1],
    "one slice twice": lambda x: x[0] * x[0] + x[0],
    "whole and part": lambda x: x * x[0] + x.reshape(4, 3, 2).permute(2, 1, 0),
    "rows": lambda x: sum(row * (index + 1) for index, row in enumerate(x)),
}


@eager_and_compiled
@pytest.mark.parametrize("name", VIEWS)
def test_views(name, compiled):
    check(lambda f, x: VIEWS[name](x), normal(2, 3, 4), compiled=compiled)
    check(lambda f, x: f.sin(VIEWS[name](f.cos(x.permute(1, 2, 0)))), normal(4, 2, 3), compiled=compiled)


def test_reversed_views(device):
    def reference(f, x):
        return x.flip(0, 1)[:, ::2] * x[:, :2]

    check(lambda f, x: x[::-1, ::-2] * x[:, :2], normal(3, 4), device=device, reference=reference)


@pytest.mark.parametrize(
    "index", [np.s_[::-1], np.s_[:, 1:5:2], np.s_[::-2, ::-1], np.s_[1, 2, ...], np.s_[:0]]
)
def test_a_primal_that_is_a_view(index):
    x = normal(4, 6)[index]
    close(grad(lambda x: x * x, x)[0], 2 * x)
    close(
        grad(lambda x: cb.sum(x) + cb.sum(x.reshape(-1)[:1]), x)[0].reshape(-1), 1 + (np.arange(x.size) == 0)
    )


def test_each_element_of_a_broadcast_primal_has_its_own_gradient(device):
    x, w = cb.asarray(normal(4), device=device).expand(3, 4), normal(3, 4)
    close(grad(lambda x: x * cb.asarray(w, device=device), x)[0], w)


def test_casts_give_the_gradient_in_the_primals_dtype():
    x = cb.asarray([1.5, -2.5], cb.bfloat16)
    (dx,) = grad(lambda x: x.to(cb.float64) * 2 + x.to(cb.int32), x)
    assert (dx.dtype, dx.tolist()) == (cb.bfloat16, [2, 2])


# Writes


def assign_a_slice(f, x, w):
    y = x * w
    y[1:, ::2] = f.sin(w[:2, :2])
    return y


def assign_a_number_and_a_broadcast(f, x, w):
    y = x.clone()
    y[0] = 2.0
    y[1:] = w[2]
    return y * y


def assign_everything_twice(f, x, w):
    y = x + w
    y[...] = w * 2
    y.T[...] = x.T * 3
    return y


def assign_to_a_primal(f, x, w):
    x[0] = w[1] * 2
    x[:, 1] += w[:, 0]
    return x * w


def assign_to_an_untracked_array(f, x, w):
    y = zeros(f, x)
    early = y[1]
    y[1] = x[0] * w[2]
    y[:, 0] += w[:, 1]
    return y + early


def assign_through_an_integer(f, x, w):
    counts = (x > 0).to(f.int64)
    counts[0] = w[0] * 3
    return x * counts


def update_in_place(f, x, w):
    y = x + 1
    y *= w
    y[1:] /= w[:2] * w[:2] + 1
    y -= x
    y **= 2
    y += w[0]
    return y


def update_a_primal(f, x, w):
    x *= w
    return x


def activate_in_place(f, x, w):
    functions = torch.nn.functional if f is torch else f
    y = x * w
    functions.silu(y, inplace=True)
    return functions.relu(y, inplace=True)


WRITES = [
    assign_a_slice,
    assign_a_number_and_a_broadcast,
    assign_everything_twice,
    assign_to_a_primal,
    assign_to_an_untracked_array,
    assign_through_an_integer,
    update_in_place,
    update_a_primal,
    activate_in_place,
]


@eager_and_compiled
@pytest.mark.parametrize("function", WRITES)
def test_writes(function, compiled):
    check(function, normal(3, 4), normal(3, 4, seed=1), compiled=compiled)


@eager_and_compiled
def test_writes_on_the_gpu(compiled):
    check(assign_to_an_untracked_array, normal(3, 4), normal(3, 4, seed=1), device="cuda", compiled=compiled)


@eager_and_compiled
def test_out_may_be_an_operand(compiled):
    def function(f, x, w):
        y = x.clone()
        y *= y
        y[1:] = y[:-1]
        f.linear(y, w, w[0], out=y)
        return f.softmax(y, 1, out=y)

    def reference(f, x, w):
        return f.softmax((x * x)[[0, 0, 1]] @ w.T + w[0], 1)

    check(function, normal(3, 4), normal(4, 4), compiled=compiled, reference=reference)


def test_a_numpy_array_carries_the_gradient_of_what_is_written_into_it():
    scratch, x = np.zeros(3), normal(3)

    def function(x):
        cb.mul(x, x, out=scratch)
        return cb.mul(scratch, 3)

    close(grad(function, x)[0], 6 * x)


def test_a_saved_value_that_was_overwritten_raises(device):
    def overwrites(x):
        y = cb.exp(x)
        y += 1
        return y

    x, w = (cb.asarray(normal(3, seed=seed), device=device) for seed in range(2))
    for function in (lambda x: grad(overwrites, x), cb.compile(lambda x: grad(overwrites, x))):
        with pytest.raises(TraceError, match=r"gradient of Elementwise\[exp\] needs .* overwritten"):
            function(x)
    for write in (lambda: w.copy_(1), lambda: cb.compile(lambda w: w.copy_(2))(w)):
        _, pullback = cb.vjp(lambda x: x * w, x)
        write()
        with pytest.raises(TraceError, match="overwritten"):
            pullback(x)


def test_what_was_not_saved_may_be_overwritten():
    x, w = cb.asarray(normal(3)), cb.asarray(normal(3, seed=1))
    y, pullback = cb.vjp(lambda x: x * w, x)
    x.copy_(0)
    y.copy_(0)
    close(pullback(w)[0], w.numpy() ** 2)


# Names for one array


def test_an_array_passed_twice_or_closed_over_stays_apart(device):
    values = normal(3)
    x = cb.asarray(values, device=device)
    da, db = grad(lambda a, b: a * b * b + x * a, x, x)
    close(da, values**2 + values)
    close(db, 2 * values**2)


def test_a_write_into_a_primal_with_another_name_raises():
    x = cb.asarray(normal(3))
    for function in (
        lambda a: cb.mul(a, 2, out=x),
        lambda a: a.copy_(a * 2) + x,
        lambda a: [a.copy_(a * 2), x][1],
    ):
        with pytest.raises(TraceError, match="another name"):
            cb.vjp(function, x)
    with pytest.raises(TraceError, match="another name"):
        cb.vjp(lambda a, b: a.copy_(b * 2), x, x)


def test_separate_parts_of_one_array_may_be_written():
    x = cb.asarray(normal(3, 2))
    da, db = grad(lambda a, b: a.copy_(b * 2) + x[2].copy_(a) + b, x[0], x[1])
    assert (da.tolist(), db.tolist()) == ([0, 0], [5, 5])


# The interface


def test_trees_with_none_and_unused_leaves():
    Layer = collections.namedtuple("Layer", "weight bias")
    x, w = normal(3), normal(3, seed=1)
    tree = {"layers": [Layer(w, None)], "unused": (np.ones((2, 1), np.float32),), "nothing": {}}

    def function(tree, x):
        return {"y": tree["layers"][0].weight * x, "rest": [x, None, x > 0, cb.asarray([1.0])]}

    result, pullback = cb.vjp(function, tree, x)
    close(result["y"], w * x)
    gradient, dx = pullback({"rest": (np.ones(3), None, None, np.ones(1, np.float32)), "y": x})
    close(dx, w * x + 1)
    close(gradient["layers"][0].weight, x * x)
    assert (gradient["layers"][0].bias, gradient["nothing"]) == (None, {})
    np.testing.assert_array_equal(gradient["unused"][0], np.zeros((2, 1), np.float32), strict=True)
    close(pullback({"y": None, "rest": [None] * 4})[1], np.zeros(3))


def test_has_aux_and_argnums():
    x, w = normal(3), normal(3, seed=1)

    def loss(x, scale, w, *, shift):
        return cb.sum(x * w) * scale + shift, {"note": "text", "twice": w * 2}

    (value, aux), (dw, dx) = cb.value_and_grad(loss, (-1, 0), has_aux=True)(x, 3, w, shift=1)
    assert (aux["note"], type(aux["twice"])) == ("text", np.ndarray)
    close(value, x @ w * 3 + 1)
    close(dw, 3 * x)
    close(dx, 3 * w)
    close(cb.value_and_grad(loss, 2, has_aux=True)(x, 1, w, shift=0)[1], x)
    _, pullback, aux = cb.vjp(lambda x: (x * 2, x * 3), x, has_aux=True)
    close(pullback(w)[0], 2 * w)
    close(aux, 3 * x)


def test_results_are_of_the_primals_kind():
    for x in (normal(3), cb.asarray(normal(3))):
        y, pullback = cb.vjp(cb.sin, x)
        assert {type(y), type(pullback(normal(3))[0]), type(pullback(cb.asarray(y))[0])} == {type(x)}


@pytest.mark.parametrize(
    "function",
    [lambda a, b: a, lambda a, b: a + b, lambda a, b: (a + b) * 2, lambda a, b: a * 0 + cb.sum(b), cb.mul],
)
def test_gradients_are_safe_to_write_into_and_can_be_had_again(function):
    arrays = a, b, cotangent = [normal(3, seed=seed) for seed in range(3)]
    result, pullback = cb.vjp(function, a, b)
    first, second = pullback(cotangent), pullback(cotangent)
    for index, gradient in enumerate(first):
        close(gradient, second[index])
        assert gradient.flags.writeable
        assert gradient.flags.c_contiguous
        assert not any(
            np.shares_memory(gradient, other) for other in (*arrays, result, *second, first[1 - index])
        )


def test_a_pullback_leaves_its_cotangent_alone():
    cotangent = normal(3, 4)
    cb.vjp(lambda x, w: assign_a_slice(cb, x, w), normal(3, 4), normal(3, 4))[1](cotangent)
    close(cotangent, normal(3, 4))


def test_a_weights_gradient_is_laid_out_as_the_weight_is():
    x = cb.asarray(normal(2, 5, 4))
    for w in (cb.asarray(normal(3, 4)), cb.asarray(normal(4, 3)).T):
        assert grad(cb.linear, x, w)[1].strides == w.strides


def test_only_saved_values_are_kept():
    buffers = {}

    def function(x):
        total = x + 1
        saved = cb.exp(total)
        result = saved * 2
        buffers.update(total=weakref.ref(total.buffer), saved=weakref.ref(saved.buffer))
        buffers.update(primal=weakref.ref(x.buffer.root), result=weakref.ref(result.buffer))
        return result

    gc.disable()  # Device memory should not wait for a collection.
    try:
        pullback = cb.vjp(function, cb.asarray(normal(3)).clone())[1]
        assert [name for name, buffer in buffers.items() if buffer()] == ["saved"]
        close(pullback(np.ones(3))[0], 2 * np.exp(normal(3) + 1))
        del pullback
        assert buffers["saved"]() is None
    finally:
        gc.enable()


def test_threads(device):
    values = normal(5)
    x = cb.asarray(values, device=device)
    _, shared = cb.vjp(lambda x: x * x, x)

    def work(scale):
        return grad(lambda x: x * x * scale, x)[0] + shared(x * scale)[0]

    with ThreadPoolExecutor(4) as pool:
        for scale, result in enumerate(pool.map(work, range(40))):
            close(result, 2 * scale * (values + values**2))


def test_a_compiled_function_is_differentiated_through():
    x = normal(3)
    close(grad(cb.compile(cb.sin), x)[0], np.cos(x))


# Second derivatives

SMOOTH = {
    **{
        name: lambda f, x, w, name=name: getattr(f, name)(x * w) for name in ("tanh", "sigmoid", "exp", "cos")
    },
    "silu": lambda f, x, w: (torch.nn.functional if f is torch else f).silu(x) * w,
    "gelu": lambda f, x, w: (torch.nn.functional if f is torch else f).gelu(x) * w,
    "roots": lambda f, x, w: f.sqrt(x * x + 1) / f.rsqrt(w * w + 1) + f.log(x * x + 1),
    "pow": lambda f, x, w: (x * x + 1) ** w,
    "kinks": lambda f, x, w: f.maximum(f.relu(x), abs(w)) ** 3,
    "matmul": lambda f, x, w: f.mean(f.tanh(x @ w.T), 0) ** 2,
    "convolution": lambda f, x, w: (
        f.avg_pool1d(f.conv1d(x[None], w.reshape(2, 3, 2), w[0, :2]), 2, 1)[0] ** 3
    ),
    "views": lambda f, x, w: x[1:] * x[:-1] * w[0],
    **{write.__name__: write for write in (assign_a_slice, assign_to_an_untracked_array, update_in_place)},
}


@eager_and_compiled
@pytest.mark.parametrize("name", SMOOTH)
def test_second_derivatives(name, compiled):
    def ours(f, x, w):
        dx, dw = grad(lambda x, w: SMOOTH[name](f, x, w), x, w)
        return dx * w + dw

    def theirs(f, x, w):
        dx, dw = torch.autograd.grad(SMOOTH[name](f, x, w).sum(), (x, w), create_graph=True)
        return dx * w + dw

    check(ours, normal(3, 4), normal(3, 4, seed=1), compiled=compiled, reference=theirs)


def test_an_inner_gradient_does_not_see_the_outer_primal():
    close(grad(lambda x: x * grad(lambda y: x + y, x)[0], normal(3))[0], np.ones(3))


# Refusals


@pytest.mark.parametrize("read", [float, bool, np.asarray, cb.Tensor.tolist, lambda x: x.to("cuda")])
def test_reading_a_tracked_value_raises(read):
    with pytest.raises(TraceError, match="would lose its gradient"):
        cb.vjp(lambda x: read(cb.sum(x)), normal(3))
    assert cb.add(cb.asarray(1), 2).item() == 3


def test_an_op_with_no_rule_raises(monkeypatch):
    monkeypatch.delattr(Softmax, "gradient")
    _, pullback = cb.vjp(lambda x: [cb.softmax(x, 0), x * 2], np.ones(2))
    with pytest.raises(TraceError, match="Softmax has no gradient rule"):
        pullback([np.ones(2), None])
    close(pullback([None, np.ones(2)])[0], [2, 2])


def test_a_comparison_may_steer_the_function():
    close(grad(lambda x: x * 2 if cb.sum(x) > 0 else x * 3, -np.ones(2))[0], [3, 3])


X = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: cb.vjp(X, X), TypeError, "vjp: expected a function"),
        (lambda: cb.vjp(cb.neg, 1.0), TypeError, "floating-point array, got float"),
        (lambda: cb.vjp(cb.neg, np.ones(3, np.int32)), TypeError, "floating-point array, got int32"),
        (lambda: cb.vjp(lambda x: "text", X), TypeError, "made of arrays, got str"),
        (lambda: cb.vjp(cb.neg, X, has_aux=True), TypeError, "must return a pair"),
        (lambda: cb.vjp(cb.neg, X)[1](X[:2]), ValueError, "the cotangent has shape"),
        (lambda: cb.vjp(cb.neg, X)[1](np.ones(3)), TypeError, "array of float32, as the result is"),
        (lambda: cb.vjp(cb.neg, X)[1](1.0), TypeError, "got float"),
        (lambda: cb.vjp(cb.neg, X)[1](cb.asarray(X, device="cuda")), ValueError, "one device"),
        (lambda: cb.vjp(lambda x: [x, x], X)[1]([X]), ValueError, "a sequence of 2"),
        (lambda: cb.vjp(lambda x: {"y": x}, X)[1]({"z": X}), ValueError, "a dict with the keys"),
        (lambda: cb.value_and_grad(None), TypeError, "value_and_grad: expected a function"),
        (lambda: cb.value_and_grad(cb.neg)(X), TypeError, "floating-point scalar, got float32"),
        (lambda: cb.value_and_grad(lambda x: cb.sum(x > 0))(X), TypeError, "scalar, got int64"),
        (lambda: cb.value_and_grad(cb.sum, 1)(X), ValueError, "argnums=1"),
        (lambda: cb.value_and_grad(cb.sum, (0, -1))(X), ValueError, "distinct"),
        (lambda: cb.value_and_grad(cb.sum, "x"), TypeError, "argnums must be an integer"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call()
    assert isinstance(caught.value, cb.Error)


# Random programs


def run_program(seed, f, *primals):
    """Views, writes and ops on 4x4 values. It makes the same choices for cobia as for PyTorch."""
    choose = random.Random(seed).choice
    values = [*primals, zeros(f, primals[0])]

    def view(x, rows=None):
        """All of `x`, or so many rows of it."""
        for _ in range(choose([0, 1, 2])):
            x = choose([lambda x: x.T, lambda x: x[None][0], lambda x: x.reshape(2, 2, 4).reshape(4, 4)])(x)
        picks = {None: [np.s_[:]], 1: [np.s_[:1], np.s_[2:3]], 2: [np.s_[1:3], np.s_[::2], np.s_[2:]]}
        return x[choose(picks[rows])]

    def operand(rows=None):
        x = view(choose(values), rows)
        return choose([x, x, x[:1], x[:, 1:2].expand(*x.shape)])

    def kept(x):
        """What an op may save must be a copy, since a later step may overwrite any value."""
        return x.clone()

    for _ in range(choose(range(2, 12))):
        rows = choose([None, 1, 2])
        step = choose(
            ["add", "mul", "matmul", "softmax", "mean", "alias", "assign", "assign", "fill", "update"]
        )
        x = view(choose(values))
        if step == "add":
            values.append((x - operand()).contiguous())
        elif step == "mul":
            values.append((kept(x) * f.sin(kept(operand()))).contiguous())
        elif step == "matmul":
            values.append(f.tanh(kept(x)) @ kept(view(choose(values))))
        elif step == "softmax":
            values.append(kept(f.softmax(x, choose([0, 1])).contiguous()))
        elif step == "mean":
            values.append((x + f.mean(operand(2), 0)).contiguous())
        elif step == "alias":
            values.append(x)
        else:
            target, source = view(x, rows), operand(rows)
            source = source.clone() if f is torch else source  # PyTorch leaves an overlap undefined.
            if step != "update":
                target[...] = source if step == "assign" else 0.5
            elif choose([True, False]):
                target += source
            else:
                target *= f.cos(kept(source))
    return choose([values[-1], sum(view(x) * (index + 1) for index, x in enumerate(values))])


@pytest.mark.parametrize("block", range(6))
def test_random_programs(block):
    for seed in range(50 * block, 50 * block + 50):
        try:
            arrays = [normal(4, 4, seed=index) for index in range(2)]
            check(
                lambda f, *primals, seed=seed: run_program(seed, f, *primals), *arrays, compiled=seed % 5 == 0
            )
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
