"""A step of a random program for every public op, under its name. It takes the op, a `Draw` and a value.

Eager and compiled values differ in their last bits. So what jumps, such as a comparison or an index of a
maximum, is given a weight, which is exact; and a norm gets a large epsilon, since a row may be constant.
"""

from functools import partial
from math import prod

import cobia as cb


def of_rank(x, ndim):
    """With dimensions added in front, or the first ones joined."""
    if x.ndim <= ndim:
        return x[(None,) * (ndim - x.ndim)]
    return x.reshape(prod(x.shape[: 1 - ndim]), *x.shape[1 - ndim :])


def exact(d, x):
    return d.weight(*x.shape)


def like(x):
    return {"dtype": x.dtype, "device": x.device}


def conv(rank, f, d, x):
    x = of_rank(x, rank + 2)
    w = d.weight(4, x.shape[1], *[d.one_of(1, 2, 3)] * rank)
    return f(x, w, d.one_of(None, d.weight(4)), d.one_of(1, 2), 1) / 4


def conv_transpose(rank, f, d, x):
    x = of_rank(x, rank + 2)
    return f(x, d.weight(x.shape[1], 2, *[2] * rank), d.one_of(None, d.weight(2)), d.one_of(1, 2))


def conv_backward_data(f, d, x):
    x = of_rank(x, 3)
    return f(x, d.weight(x.shape[1], 4, 3), (len(x), 4, x.shape[2] + 2))


def conv_backward_filter(f, d, x):
    x = of_rank(x, 3)
    return f(cb.tanh(x), x, (x.shape[1], x.shape[1], 3), padding=1) / 8


def pool(rank, sizes, f, d, x):
    return f(of_rank(x, rank + d.one_of(1, 2)), *sizes)


def batch_norm(f, d, x):
    """In training, which writes into a value of the program's if one fits."""
    x = of_rank(x, max(x.ndim, 3))
    fits = [
        y for y in d.values if y.shape == x.shape[1:2] and y.dtype is x.dtype and not d.program.aliases(x, y)
    ]
    mean = d.one_of(*fits) if fits else cb.zeros(x.shape[1], **like(x))
    variance = cb.ones_like(mean)
    y = f(x, mean, variance, d.weight(x.shape[1]), d.weight(x.shape[1]), True, 0.5, 0.1)
    return y + cb.mean(variance)


def group_norm(f, d, x):
    x = of_rank(x, max(x.ndim, 3))
    return f(x, d.one_of(1, 2), d.one_of(None, d.weight(x.shape[1])), eps=0.1)


def recurrent(gates, f, d, x):
    x, weights = of_rank(x, 3), {}
    for suffix in d.one_of(["l0"], ["l0", "l0_reverse"]):
        weights[f"weight_ih_{suffix}"] = d.weight(4 * gates, x.shape[2])
        weights[f"weight_hh_{suffix}"] = d.weight(4 * gates, 4)
    lengths = d.one_of(None, d.indices(len(x) + 1, x.shape[1]))
    output, state = f(x, weights, lengths=lengths)
    return d.one_of(output, output, state[-1] if isinstance(state, tuple) else state)


def attention(f, d, x):
    x = of_rank(x, max(x.ndim, 3))
    keys = d.one_of(x, cb.tanh(x), exact(d, x))
    mask = d.one_of(None, None, d.weight(x.shape[-2], x.shape[-2]), d.weight(x.shape[-2]) > 0)
    return f(cb.tanh(x), keys, x, mask, is_causal=d.one_of(True, False))


def heads(f, d, x):
    x, width = cb.tanh(of_rank(x, 3)), x.shape[-1]
    weights = {"in_proj_weight": d.weight(3 * width, width), "out_proj.weight": d.weight(width, width)}
    return f(x, x, x, weights, 2, is_causal=d.one_of(True, False), batch_first=d.one_of(True, False))


def cross_entropy(f, d, x):
    x = of_rank(x, max(x.ndim, 2))
    target = d.indices(x.shape[1], len(x), *x.shape[2:])
    return f(x, target, reduction=d.one_of("none", "mean"), label_smoothing=d.one_of(0.0, 0.25))


def ctc_loss(f, d, x):
    steps, batch, classes = (x := of_rank(x, 3)).shape
    lengths = d.one_of([steps] * batch, d.indices(steps, batch) + 1)
    targets = d.indices(classes - 1, batch, 1) + 1
    return f(cb.log_softmax(x, 2), targets, lengths, [1] * batch, reduction=d.one_of("none", "mean"))


def grid_sample(f, d, x):
    x = of_rank(x, 4)
    mode, padding = d.one_of("bilinear", "nearest", "bicubic"), d.one_of("zeros", "border", "reflection")
    return f(x, d.weight(len(x), 2, 3, 2), mode, padding, d.one_of(True, False))


def affine_grid(f, d, x):
    return f(x.reshape(-1)[:6].reshape(1, 2, 3), (1, 1, 4, 2), d.one_of(True, False))


def rope(f, d, x):
    x = of_rank(x, 4)
    return f(x, *(d.weight(x.shape[2] + 2, x.shape[3] // 2) for _ in "cs"), d.one_of(2, d.indices(3)))


def rope_tables(f, d, x):
    x = of_rank(x, 4)
    return cb.rope(x, *f(cb.abs(d.weight(x.shape[3] // 2)), x.shape[2], dtype=x.dtype))


def scatter(f, d, x):
    index = d.indices(x.shape[-1], 1).expand(*x.shape[:-1], 1)
    return f(x, -1, index, d.one_of(cb.tanh(x), 1))


def index_copy(f, d, x):
    return f(x, 0, d.indices(len(x), 1), x[-1:] * 2)


def multinomial(f, d, x):
    chosen = f(cb.abs(d.weight(x.shape[-1])) + 1, 2, d.one_of(True, False))
    return cb.index_select(x, -1, chosen)


def with_options(f, d, x):
    with f(deterministic=True, workspace_limit=d.one_of(0, None)):
        return cb.linear(x, d.weight(4, x.shape[-1]))


def along_a_dim(f, d, x):
    return f(cb.tanh(x), dim=d.dim(x), keepdim=d.one_of(True, False))


def joined(f, d, x):
    return f([x, cb.tanh(x), exact(d, x)][: d.one_of(2, 3)], d.dim(x))


def interpolate(f, d, x):
    x = of_rank(x, rank := d.one_of(3, 4, 4, 5))
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 3]
    return f(
        x, scale_factor=d.one_of(2, 1.5), mode=d.one_of("nearest", "nearest-exact", "area", *smooth, *smooth)
    )


def fractional(rank, f, d, x):
    x = of_rank(x, rank + 2)
    x = cb.tile(x, [3] * rank)
    return f(x, 2, 2, _random_samples=cb.abs(d.weight(*x.shape[:2], rank)) / 2)


def unpool(rank, f, d, x):
    x = of_rank(x, rank + 2)
    _, indices = getattr(cb, f"max_pool{rank}d")(cb.tile(exact(d, x), [2] * rank), 2, return_indices=True)
    return f(x, indices, 2)


def fold(f, d, x):
    x = of_rank(x, 3)
    return f(x, (1, x.shape[2] + x.shape[1] - 1), (1, x.shape[1]))


def scattering(*more):
    def step(f, d, x):
        index = d.indices(x.shape[-1], *x.shape)
        return f(cb.tanh(x), -1, index, cb.sin(x), *(d.one_of(*choices) for choices in more))

    return step


def with_addend(ndim, f, d, x):
    x = of_rank(x, ndim)
    return f(
        d.weight(4),
        x,
        d.weight(*x.shape[:-2], x.shape[-1], 4),
        beta=d.one_of(1, 0, 2),
        alpha=d.one_of(1, 0.5),
    )


def einsum(f, d, x):
    x = of_rank(x, 3)
    squares = cb.matmul(cb.tanh(x), d.weight(x.shape[2], x.shape[1]))
    return d.one_of(f("bii->ib", squares), f("bij,bjk,k->kb", squares, x, d.weight(x.shape[2])))


def embedding_bag(f, d, x):
    weight = x.reshape(len(x), -1)
    offsets = cb.asarray([0, 1, 1], dtype=cb.int64, device=x.device)
    return f(d.indices(len(x), 4).to(cb.int64), weight, offsets, mode=d.one_of("sum", "mean"))


def integers(d, x):
    return (exact(d, x) * 8).to(cb.int64)


def each(names, step):
    return dict.fromkeys(names.split(), step)


def in_each_rank(stem, step):
    return {f"{stem}{rank}d": partial(step, rank) for rank in (1, 2, 3)}


def pools(stem, *sizes):
    return in_each_rank(stem, lambda rank, *rest: pool(rank, sizes, *rest))


# Their gradients are continuous too, and so may be a step.
SMOOTH = {
    **each("neg tanh sigmoid silu gelu elu sin cos", lambda f, d, x: f(x)),
    **each("atan asinh erf softplus mish", lambda f, d, x: f(x)),
    **each("exp expm1 square tan sinh cosh", lambda f, d, x: f(cb.tanh(x))),
    **each("asin acos atanh erfinv", lambda f, d, x: f(cb.tanh(x) / 2)),
    **each("sqrt rsqrt log log1p log2 log10 reciprocal", lambda f, d, x: f(cb.tanh(x) + 2)),
    **each("add sub mul", lambda f, d, x: f(x, d.beside(x))),
    **each("div pow atan2", lambda f, d, x: f(cb.tanh(x) + 2, cb.sigmoid(exact(d, x)) + 1)),
    **each("sum mean prod var logsumexp", along_a_dim),
    **each("softmax log_softmax cumsum", lambda f, d, x: f(x, d.dim(x))),
    **each("layer_norm rms_norm", lambda f, d, x: f(x, x.shape[-1:], d.weight(x.shape[-1]), eps=0.1)),
    **each("cat stack", joined),
    **each("split chunk", lambda f, d, x: d.one_of(*f(x, 2, d.dim(x)))),
    **each("tril triu", lambda f, d, x: f(x, d.one_of(-1, 0, 1))),
    **in_each_rank("conv", conv),
    **in_each_rank("conv_transpose", conv_transpose),
    **pools("avg_pool", 3, 2, 1),
    **pools("adaptive_avg_pool", 2),
    **{name: partial(recurrent, gates) for name, gates in [("lstm", 4), ("gru", 3), ("rnn", 1)]},
    **each(
        "mse_loss binary_cross_entropy_with_logits", lambda f, d, x: f(cb.tanh(x), cb.sigmoid(exact(d, x)))
    ),
    "pixel_shuffle": lambda f, d, x: f(cb.tile(of_rank(x, 4), (4, 1, 1)), 2),
    "pixel_unshuffle": lambda f, d, x: f(of_rank(x, 4), 2),
    **in_each_rank("lp_pool", lambda rank, f, d, x: f(cb.tanh(of_rank(x, rank + 2)) + 2, 2, 1)),
    **in_each_rank("max_unpool", unpool),
    "acosh": lambda f, d, x: f(cb.tanh(x) + 3),
    "lerp": lambda f, d, x: f(x, exact(d, x), d.one_of(0.25, exact(d, x))),
    "glu": lambda f, d, x: f(x, d.dim(x)),
    "cumprod": lambda f, d, x: f(cb.tanh(x), d.dim(x)),
    "std": lambda f, d, x: f(cb.cat([cb.tanh(x), cb.tanh(x) + 3], -1), -1),
    "normalize": lambda f, d, x: f(cb.tanh(x) + 2, dim=d.dim(x)),
    "roll": lambda f, d, x: f(x, (1, -2), (d.dim(x), d.dim(x))),
    "tile": lambda f, d, x: f(x, (2, 1)),
    "repeat_interleave": lambda f, d, x: f(x, 2, d.dim(x)),
    "unfold": lambda f, d, x: f(of_rank(x, 4), 2, padding=1, stride=d.one_of(1, 2)),
    "index_add": lambda f, d, x: f(x, -1, d.indices(x.shape[-1], x.shape[-1]), cb.tanh(x)),
    "index_put": lambda f, d, x: f(x, (d.indices(len(x), len(x)),), cb.tanh(x), True),
    "scatter_add": scattering(),
    "scatter_reduce": scattering(["sum", "prod", "mean"]),
    "bmm": lambda f, d, x: f(y := of_rank(x, 3), d.weight(len(y), y.shape[2], 4)),
    "addmm": partial(with_addend, 2),
    "baddbmm": partial(with_addend, 3),
    "nll_loss": lambda f, d, x: f(y := of_rank(x, 2), d.indices(y.shape[1], len(y))),
    "where": lambda f, d, x: f(exact(d, x) > 0, x, d.beside(x)),
    "masked_fill": lambda f, d, x: f(x, exact(d, x) > 0, 2),
    "causal_mask": lambda f, d, x: cb.softmax(f(x, d.one_of(0, 1)), -1),
    "flip": lambda f, d, x: f(x, [d.dim(x)]),
    "pad": lambda f, d, x: f(of_rank(x, 3), (1, 2), d.one_of("constant", "reflect", "replicate", "circular")),
    "matmul": lambda f, d, x: f(x, d.weight(x.shape[-1], 4)),
    "linear": lambda f, d, x: f(x, d.weight(4, x.shape[-1]), d.weight(4)),
    "index_select": lambda f, d, x: f(x, -1, d.indices(x.shape[-1], 4)),
    "gather": lambda f, d, x: f(x, -1, d.indices(x.shape[-1], *x.shape)),
    "embedding": lambda f, d, x: f(d.indices(len(x), 2, 2), x.reshape(len(x), -1)),
    "instance_norm": lambda f, d, x: f(of_rank(x, max(x.ndim, 3)), eps=0.1),
    "local_response_norm": lambda f, d, x: f(of_rank(x, max(x.ndim, 3)), d.one_of(2, 3), 0.5),
    "dropout": lambda f, d, x: f(x, 0.5),
    "scaled_dot_product_attention": attention,
    "multi_head_attention": heads,
    "options": with_options,
    **{
        step.__name__: step
        for step in [
            *(group_norm, cross_entropy, ctc_loss, grid_sample, affine_grid, rope, rope_tables),
            *(scatter, index_copy, multinomial, interpolate, fold, einsum, embedding_bag),
        ]
    },
}
OP_STEPS = {
    **SMOOTH,
    **each("relu abs leaky_relu hardtanh relu6 selu hardswish hardsigmoid nan_to_num", lambda f, d, x: f(x)),
    **each("maximum minimum", lambda f, d, x: f(x, d.beside(x))),
    **each("amax amin norm", along_a_dim),
    **each("lt le gt ge eq ne", lambda f, d, x: x * f(exact(d, x), d.weight(*x.shape[-1:]))),
    **each(
        "bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor",
        lambda f, d, x: x * f(exact(d, x) > 0, exact(d, x) < 0.5),
    ),
    **each("any all", lambda f, d, x: x * f(exact(d, x) > d.one_of(-0.8, 0.8), d.dim(x), True)),
    **each("argmax argmin", lambda f, d, x: cb.gather(x, -1, f(exact(d, x), -1, True))),
    **each("zeros ones rand randn", lambda f, d, x: x + f(x.shape[-1:], **like(x))),
    **each("zeros_like ones_like rand_like randn_like", lambda f, d, x: x + f(x)),
    **pools("max_pool", 3, 2, 1),
    **pools("adaptive_max_pool", 2),
    **each("floor ceil trunc round sign", lambda f, d, x: x * f(exact(d, x) * 2)),
    **each("isnan isinf isfinite", lambda f, d, x: x * f(1 / exact(d, x))),
    **each(
        "floor_divide remainder fmod bitwise_left_shift bitwise_right_shift",
        lambda f, d, x: x + f(integers(d, x), 3) / 8,
    ),
    **each("bitwise_not logical_not", lambda f, d, x: x * f(exact(d, x) > 0)),
    **each("max min", lambda f, d, x: f(x, d.dim(x))[0]),
    **{f"fractional_max_pool{rank}d": partial(fractional, rank) for rank in (2, 3)},
    "prelu": lambda f, d, x: f(x, d.weight(1)),
    "l1_loss": lambda f, d, x: f(x, exact(d, x)),
    "sort": lambda f, d, x: f(x, d.dim(x), d.one_of(True, False))[0],
    "argsort": lambda f, d, x: cb.gather(x, -1, f(exact(d, x))),
    "one_hot": lambda f, d, x: x * f(d.indices(x.shape[-1]), x.shape[-1]),
    "clamp": lambda f, d, x: f(x, d.one_of(None, -0.5), d.beside(x)),
    "topk": lambda f, d, x: f(x, 2, d.dim(x), d.one_of(True, False))[0],
    "empty": lambda f, d, x: f(x.shape, **like(x)).copy_(x),
    "empty_like": lambda f, d, x: cb.tanh(x, out=f(x)),
    "full": lambda f, d, x: x * f(x.shape[-1:], 2, **like(x)),
    "full_like": lambda f, d, x: x * f(x, 2),
    "arange": lambda f, d, x: x + f(x.shape[-1], **like(x)),
    "asarray": lambda f, d, x: x + f([1] * x.shape[-1], **like(x)),
    "conv_backward_bias": lambda f, d, x: f(of_rank(x, 3)) / 4,
    "conv_backward_data": conv_backward_data,
    "conv_backward_filter": conv_backward_filter,
    "batch_norm": batch_norm,
}
