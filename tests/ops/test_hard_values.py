"""Values that cost digits or range, in each family that test_hard_cases.py and the family's own file omit."""

import contextlib
import math

import numpy as np
import pytest

import cobia as cb
from tests.ops.candidates import on_every_candidate
from tests.ops.layouts import Placed, plain, poisoned, shifted
from tests.ops.test_hard_cases import INF, NAN, assert_always, whole_numbers

FINE = 1 + 2**-12  # TF32 rounds it to 1.


def full(device, value, *shape, dtype=cb.float32):
    return cb.asarray(np.full(shape, value), dtype, device)


def gradient(function, x, cotangent=1.0):
    result, pullback = cb.vjp(function, x)
    return pullback(full(x.device, cotangent, *result.shape, dtype=result.dtype))[0]


def assert_near(device, call, wanted, **tolerances):
    def check():
        found = call().numpy().astype(np.float64)
        np.testing.assert_allclose(found, np.broadcast_to(wanted, found.shape), **tolerances)

    on_every_candidate(device, check)


def as_image(matrix):
    return matrix.reshape(1, 8, 8, 64).permute(0, 3, 1, 2)


def as_filters(matrix):
    return matrix.reshape(64, 64, 1, 1)


def recurrent_product(x, eye):
    """With no input, one step of a ReLU network gives its state times the hidden weights."""
    weights = {"weight_ih_l0": eye, "weight_hh_l0": eye}
    return cb.rnn(cb.zeros_like(x)[None], weights, x[None], nonlinearity="relu")[0]


PRODUCTS = {
    "linear": cb.linear,
    "linear's gradient": lambda x, eye: cb.vjp(lambda w: cb.linear(eye, w), eye)[1](x)[0],
    "transposed conv": lambda x, eye: cb.conv_transpose2d(as_image(x), as_filters(eye)),
    "conv's filter": lambda x, eye: cb.conv_backward_filter(as_image(x), as_image(eye), (64, 64, 1, 1)),
    "attention": lambda x, eye: cb.scaled_dot_product_attention(eye, eye, x),
    "recurrent": recurrent_product,
    "streaming": lambda x, eye: cb.streaming.Conv1d(eye[..., None])(x.T[None]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_float32_is_not_rounded_to_tf32(name, device):
    x, eye = full(device, FINE, 64, 64), cb.asarray(np.eye(64), cb.float32, device)
    assert_near(device, lambda: PRODUCTS[name](x, eye), FINE, rtol=2**-16)


SIGNS = np.resize([-1.0, 1.0], (2, 2, 96))
NORMS = {
    "layer": lambda x: cb.layer_norm(x, 96),
    "group": lambda x: cb.group_norm(x, 2),
    "batch": lambda x: cb.batch_norm(x, None, None, training=True),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_large_mean_costs_a_norms_gradient_no_digits(name, device):
    """A cotangent that is orthogonal to the mean and to the result passes through."""
    cotangent = np.resize([1.0, 1, -1, -1], SIGNS.shape)
    x = cb.asarray(30001 + SIGNS, cb.float32, device)
    assert_near(device, lambda: gradient(NORMS[name], x, cotangent + SIGNS + 2), cotangent, atol=1e-3)


def test_a_large_mean_costs_a_variance_no_digits(device):
    x = cb.asarray(30001 + SIGNS, cb.float32, device)
    assert_near(device, lambda: cb.var(x, 2, correction=0), 1, atol=1e-3)
    assert_near(device, lambda: gradient(lambda x: cb.var(x, 2, correction=0), x, 48), SIGNS, atol=1e-3)
    mean, variance = full(device, 0, 2), full(device, 0, 2)
    cb.batch_norm(x, mean, variance, training=True, momentum=1.0)
    np.testing.assert_allclose([mean.tolist(), variance.tolist()], [[30001] * 2, [192 / 191] * 2], rtol=1e-4)


@pytest.mark.parametrize("offset", [-30000.0, 30000.0])
def test_far_scores_neither_overflow_nor_vanish(offset, device):
    x = cb.asarray([[offset, offset + 2]], device=device)
    shares = np.exp([0, 2]) / np.exp([0, 2]).sum()
    target = cb.asarray([0], device=device)
    assert_near(device, lambda: cb.softmax(x, 1), shares, rtol=1e-5)
    assert_near(device, lambda: cb.log_softmax(x, 1), np.log(shares), rtol=1e-5)
    assert_near(device, lambda: cb.logsumexp(x, 1), offset - math.log(shares[0]), rtol=1e-6)
    assert_near(device, lambda: cb.cross_entropy(x, target), -math.log(shares[0]), rtol=1e-5)
    assert_near(
        device, lambda: gradient(lambda x: cb.cross_entropy(x, target), x), shares - [1, 0], rtol=1e-5
    )


def test_very_negative_scores_in_the_layers_on_attention(device):
    """The keys that a mask hides must still weigh less than those that it shows."""
    q, k = (full(device, value, 1, 1, 2, 64, dtype=cb.bfloat16) for value in (4, -4))

    def ring():
        return cb.streaming.RingCache(5, 1, 64, chunk=2, dtype=cb.bfloat16, device=device).attend(q, k, q)

    assert_always(device, ring, 4)
    eye = np.eye(64)
    weights = {"in_proj_weight": np.concatenate([eye, -eye, eye]), "out_proj.weight": eye}
    weights = {name: cb.asarray(each, cb.bfloat16, device) for name, each in weights.items()}
    assert_always(device, lambda: cb.multi_head_attention(*[q[0, 0]] * 3, weights, 1, is_causal=True), 4)


def test_a_sequence_that_is_all_padding_gives_zero_and_finite_gradients(device):
    x, hidden = full(device, 3, 2, 3, 8), cb.asarray([[False, False, True], [True] * 3], device=device)
    eye = cb.asarray(np.eye(8), cb.float32, device)
    weights = {"in_proj_weight": cb.cat([eye * 0, eye * 0, eye]), "out_proj.weight": eye}

    def attend(x):
        return cb.multi_head_attention(x, x, x, weights, 1, key_padding_mask=hidden, batch_first=True)

    assert_near(device, lambda: attend(x), [[[3]], [[0]]], rtol=1e-5)
    assert_near(device, lambda: gradient(attend, x), [[[1.5], [1.5], [0]], [[0]] * 3], rtol=1e-5)


# Each is given 4096 values of 40, whose sum overflows float16 and stalls in either 16-bit type.
SUMS = {
    "var": (lambda x: cb.var(x * cb.asarray([1, -1] * 2048, x.dtype, x.device), correction=0), 1600),
    "norm": (cb.norm, 2560),
    "softmax": (lambda x: cb.softmax(x, 0), 2**-12),
    "logsumexp": (lambda x: cb.logsumexp(x, 0), 40 + math.log(4096)),
    "rms_norm": (lambda x: cb.rms_norm(x, 4096, eps=0.0), 1),
    "layer_norm": (lambda x: cb.layer_norm(x, 4096, eps=1.0), 0),
    "group_norm": (lambda x: cb.group_norm(x.reshape(1, 2, 2048), 1, eps=1.0), 0),
    "batch_norm": (lambda x: cb.batch_norm(x.reshape(2, 1, 2048), None, None, training=True, eps=1.0), 0),
    "avg_pool": (lambda x: cb.avg_pool1d(x[None], 4096), 40),
    "attention": (lambda x: cb.scaled_dot_product_attention(x[:1, None] * 0, x[:, None], x[:, None]), 40),
    "a bias's gradient": (lambda x: cb.conv_backward_bias(x.reshape(4, 1, 1024) / 8), 20480),
    "a filter's gradient": (
        lambda x: cb.conv_backward_filter(x[None, None] / 2**15, x[None, None], (1, 1, 1)),
        200,
    ),
    "a broadcast's gradient": (lambda x: gradient(lambda y: x + y, x[:1], 5), 20480),
    "a norm's gradients": (lambda x: gradient(lambda w: cb.rms_norm(x[:, None], 1, w, 0.0), x[:1], 5), 20480),
}


@pytest.mark.parametrize("name", SUMS)
def test_16_bit_sums_are_kept_in_float32(name, device):
    function, wanted = SUMS[name]
    for dtype in [cb.float16, cb.bfloat16][: 2 if device == "cpu" else 1]:
        x = full(device, 40, 4096, dtype=dtype)
        rounded = np.float64(wanted).astype(dtype.numpy).astype(np.float64)
        assert_near(device, lambda x=x: function(x), rounded, rtol=1e-6, atol=1e-5 * (not wanted))


def test_the_gradients_of_other_maxima_with_nan_infinity_and_ties(device):
    x = cb.asarray([[2, NAN], [-INF, -INF], [7, 7]], device=device)
    first = [[0, 1], [1, 0], [1, 0]]
    assert_always(device, lambda: cb.adaptive_max_pool1d(x, 1), [[NAN], [-INF], [7]])
    assert_always(device, lambda: gradient(lambda x: cb.adaptive_max_pool1d(x, 1), x), first)
    assert_always(device, lambda: gradient(lambda x: cb.topk(x, 1)[0], x), first)
    assert_always(device, lambda: gradient(lambda x: cb.amax(x, 1), x[1:]), 0.5)  # As PyTorch shares it out.


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_kernel_larger_than_the_image_is_refused_in_each_dimension(rank):
    for short in range(rank):
        x, w = (
            whole_numbers(1, 1, *(2 if dim == short else 8 for dim in range(rank))),
            whole_numbers(1, 1, *[3] * rank),
        )
        dy = whole_numbers(1, 1, *(1 if dim == short else 3 for dim in range(rank)))
        for name, arguments in [
            (f"conv{rank}d", (x, w, None, 2)),
            (f"max_pool{rank}d", (x, 3, 2)),
            (f"avg_pool{rank}d", (x, 3, 2)),
            ("conv_backward_data", (dy, w, x.shape, 2)),
            ("conv_backward_filter", (dy, x, w.shape, 2)),
        ]:
            with pytest.raises(ValueError, match=f"^{name}: .*the kernel spans"):
                getattr(cb, name)(*arguments)


def recurrent_lengths(x, at):
    return cb.rnn(x[:5, None], {"weight_ih_l0": x[:4], "weight_hh_l0": x[:4]}, lengths=at)[0]


# Each takes a (6, 4) array and one index, which is valid from 0 to 5.
INDEXED = {
    "index_select": lambda x, at: cb.index_select(x, 0, at),
    "gather": lambda x, at: cb.gather(x, 0, at[:, None]),
    "scatter": lambda x, at: cb.scatter(x, 0, at[:, None], x),
    "index_copy": lambda x, at: cb.index_copy(x, 0, at, x[:1]),
    "subscript": lambda x, at: x[at],
    "embedding's gradient": lambda x, at: gradient(lambda x: cb.embedding(at, x), x),
    "cross_entropy's gradient": lambda x, at: gradient(lambda x: cb.cross_entropy(x.T[:1], at), x),
    "rope": lambda x, at: cb.rope(x[:1], x[:, :2], x[:, 2:], at),
    "rnn": recurrent_lengths,
}


@pytest.mark.parametrize("index", [6, -7, 2**32 + 1])
@pytest.mark.parametrize("name", INDEXED)
def test_a_bad_index_raises_and_the_next_call_works(name, index, device):
    values = whole_numbers(6, 4) / 4
    x = cb.asarray(values, device=device)
    on_host = (name, device) == ("rnn", "cpu")  # Lengths that the host can read are checked as arguments.
    with pytest.raises(ValueError if on_host else IndexError, match=str(index)) as caught:
        INDEXED[name](x, cb.asarray([index], device=device)).numpy()
    assert isinstance(caught.value, cb.Error)
    if device != "cpu":  # Kernels that were already queued may report the same index.
        with contextlib.suppress(IndexError):
            cb.cuda.synchronize()
    found = INDEXED[name](x, cb.asarray([5], device=device))
    np.testing.assert_allclose(
        found.numpy(), INDEXED[name](cb.asarray(values), cb.asarray([5])).numpy(), atol=1e-5
    )


FILLS = {
    "rand": lambda x, out: cb.rand(x.shape, dtype=x.dtype, device=x.device, out=out),
    "arange": lambda x, out: cb.arange(len(x), dtype=x.dtype, device=x.device, out=out),
    "full": lambda x, out: cb.full(x.shape, 3, dtype=x.dtype, device=x.device, out=out),
    "dropout": lambda x, out: cb.dropout(x, 0.5, out=out),
}


@pytest.mark.parametrize("name", FILLS)
def test_odd_counts_fill_just_their_memory(name, device):
    for count, layout in [(1, plain), (7, plain), (15, plain), (15, shifted(1))]:
        x = full(device, 1, count, dtype=cb.float16)
        cb.manual_seed(0)
        wanted = FILLS[name](x, None).numpy()
        out = Placed(poisoned((count,), wanted.dtype), device, layout, spare=32)
        cb.manual_seed(0)
        FILLS[name](x, out.tensor)
        assert np.isfinite(wanted).all()
        np.testing.assert_array_equal(out.read(), wanted)


def test_dropout_into_a_shifted_view_of_its_input(device):
    x = cb.asarray(np.arange(1.0, 5002), cb.float32, device)
    cb.manual_seed(0)
    wanted = cb.dropout(x[:-1], 0.5).numpy()
    cb.manual_seed(0)
    np.testing.assert_array_equal(cb.dropout(x[:-1], 0.5, out=x[1:]).numpy(), wanted)


def test_dropout_between_compiled_recurrent_layers_is_not_frozen(device):
    eye, x = cb.asarray(np.eye(8), cb.float32, device), full(device, 1, 4, 2, 8)
    weights = {f"weight_{kind}_l{n}": eye * (kind == "ih") for kind in ("ih", "hh") for n in (0, 1)}

    @cb.compile(freeze=True)
    def both_ways(x):
        y, pullback = cb.vjp(lambda x: cb.rnn(x, weights, dropout=0.5, nonlinearity="relu")[0], x)
        return y, pullback(x)[0]

    def three_calls():
        cb.manual_seed(1)
        with cb.options(tune=False):
            return np.array([[each.numpy() for each in both_ways(x)] for _ in range(3)])

    found = three_calls()
    assert set(found.flat) == {0, 2}
    assert len({y.tobytes() for y in found[:, 0]}) == 3
    np.testing.assert_array_equal(found[:, 1], found[:, 0])  # The gradient has the forward's mask.
    np.testing.assert_array_equal(three_calls(), found)


@pytest.mark.parametrize("dtype", [cb.float16, cb.bfloat16])
def test_elu_of_every_16_bit_value_is_rounded_right_but_for_near_ties(dtype):
    x = cb.asarray(np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy))
    with np.errstate(all="ignore"):
        exact = cb.elu(x.to(cb.float64)).numpy()
        found, nearest = (each.to(cb.float64).numpy() for each in (cb.elu(x.to("cuda")), cb.elu(x)))
        finite = np.isfinite(exact)
        np.testing.assert_array_equal(found[~finite], exact[~finite])
        assert (abs(found - exact) <= abs(nearest - exact) + 1e-5 * abs(exact))[finite].all()
