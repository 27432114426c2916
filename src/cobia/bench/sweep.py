"""Fresh cases for every family, drawn from a seed: published models' sizes, and odd ones beside them."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from cobia.bench import cases, data
from cobia.bench.cases import Case, call, dense
from cobia.bench.data import Input, Shape

Choice = TypeVar("Choice")

_ODD_SHARE = 0.2  # Of the sizes, those that are moved off a published one.
_CHANNELS = 32, 48, 64, 96, 128, 144, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 2048
_PLANES = 7, 8, 13, 14, 16, 19, 28, 32, 38, 56, 64, 75, 112, 128, 224
_WIDTHS = 64, 96, 128, 192, 384, 512, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096, 5120, 8192
_LENGTHS = 49, 64, 77, 128, 197, 256, 384, 512, 577, 1024, 1500, 2048
_CLASSES = 10, 21, 100, 1000, 21843, 30522, 32000, 50257, 128256
_SAMPLES = 250, 800, 1500, 3000, 6400, 16000, 48000


class _Draw:
    """The random choices of one case. For the CPU, sizes are cut down as they are drawn."""

    def __init__(self, seed: str, small: bool) -> None:
        self._random, self._small = random.Random(seed), small
        self.dtype = self.pick("bfloat16", "float16", "float32")

    def pick(self, *choices: Choice) -> Choice:
        return self._random.choice(choices)

    def size(self, *published: int, step: int = 1) -> int:
        size = self.pick(*published)
        if self._random.random() < _ODD_SHARE:
            size = max(round(size * self._random.uniform(0.75, 1.25) / step), 1) * step
        return min(size, max(16, step)) if self._small else size

    def batched(self, *shape: int, work: float = 1) -> Shape:
        """With a batch that makes 1 to 64 million elements, or fewer if each costs `work` multiply-adds."""
        most = 2**26 if work == 1 else min(2**26, (2**33 if self.dtype == "float32" else 2**36) / work)
        elements = most / 64 ** self._random.random()
        batch = self.size(2 ** max(round(math.log2(elements / math.prod(shape))), 0))
        return (min(batch, 3) if self._small else batch), *shape

    def image(self, channels: int = 0, dims: int = 2, least: int = 1, work: float = 1) -> Input:
        channels = channels or self.size(*_CHANNELS, step=2)
        sides = {1: _SAMPLES, 2: _PLANES, 3: (8, 16, 24, 32, 48, 64)}[dims]
        # Networks get wider as their planes shrink.
        fitting = [side for side in sides if side >= least and channels * side**dims <= 2**23]
        spatial = [self.size(*fitting or sides[:1])] * dims
        spatial[-1] = self.pick(*[spatial[-1]] * 3, spatial[-1] * 4 // 3)
        return Input(self.batched(channels, *spatial, work=work), dims > 1 and self.pick(False, True))

    def rows(self, *widths: int) -> Input:
        return Input(self.batched(self.size(*widths or _WIDTHS)))


def _conv(x: Input, outputs: int, kernel: int, bias: bool, **settings: int) -> Case:
    dims, depth = len(x.shape) - 2, x.shape[1] // settings.get("groups", 1)
    w = Input((outputs, depth, *[kernel] * dims), x.channels_last, scale=(depth * kernel**dims) ** -0.5)
    settings.setdefault("padding", kernel // 2 * settings.get("dilation", 1))
    return call(f"conv{dims}d", x, w, *[dense(outputs)] * bias, **settings)


def conv(draw: _Draw, kernels: tuple[int, ...] = (3,), dims: int = 2) -> Case:
    channels, kernel = draw.size(*_CHANNELS[: 11 if dims < 3 else 5], step=8), draw.pick(*kernels)
    outputs = draw.pick(channels, channels, channels // 2, channels * (4 if kernel == 1 else 2))
    x = draw.image(channels, dims, work=outputs * kernel**dims)
    settings = draw.pick({}, {}, {}, {"stride": 2}, {"dilation": 2 + (dims == 1)} if kernel > 1 else {})
    return _conv(x, outputs, kernel, draw.pick(False, True), **settings)


def first_conv(draw: _Draw) -> Case:
    """Of an image of few channels: a stem, or an embedding of patches."""
    dims, kernel, stride, outputs = draw.pick(
        (2, 7, 2, 64), (2, 3, 2, 32), (2, 3, 1, 64), (2, 4, 4, 96), (2, 14, 14, 1024), (2, 16, 16, 768),
        (3, 3, 1, 32), (1, 10, 5, 512),
    )  # fmt: skip
    channels = draw.pick(3, 3, 1, 4) if dims == 2 else 1
    least, growth = {1: 16000, 2: 112, 3: 32}[dims], outputs / channels / stride**dims
    x = draw.image(channels, dims, least, work=2**10 * max(growth, 4))._replace(has_gradient=False)
    padding = 0 if kernel == stride else kernel // 2
    return _conv(
        x, draw.size(outputs, step=8), kernel, draw.pick(False, True), stride=stride, padding=padding
    )


def grouped_conv(draw: _Draw) -> Case:
    groups, depth = draw.pick(2, 4, 8, 16, 32), draw.size(4, 8, 16, 24, 48, 64, step=4)
    x = draw.image(groups * depth, work=9 * depth * 8)
    return _conv(x, groups * depth, 3, False, stride=draw.pick(1, 1, 2), groups=groups)


def conv_chain(draw: _Draw) -> Case:
    channels, kernel = draw.size(*_CHANNELS[:11], step=8), draw.pick(1, 3)
    x, activation = draw.image(channels, work=channels * kernel**2), draw.pick("relu", "silu", "gelu")
    name = f"conv2d {kernel}x{kernel} + {activation}"
    return cases.conv_chain(name, x, channels, kernel, draw.pick(False, True), activation)


def transposed(draw: _Draw, dims: int) -> Case:
    kernel, stride = draw.pick((4, 2), (2, 2), (3, 2)) if dims > 1 else draw.pick((16, 8), (4, 2), (10, 5))
    channels = draw.size(64, 128, 256, 512, step=8)
    x = draw.image(channels, dims, work=max(channels, 256) * kernel**dims)
    name = f"conv_transpose{dims}d k{kernel} s{stride}"
    return cases.transposed(name, x, channels // 2, kernel, stride, (kernel - stride) // 2, bias=True)


def depthwise(draw: _Draw, kernels: tuple[int, ...], dims: int = 2, multiplier: int = 1) -> Case:
    x, kernel = draw.image(dims=dims), draw.pick(*kernels)
    stride = draw.pick(1, 1, 2) if kernel < 7 else 1
    return _conv(x, multiplier * x.shape[1], kernel, draw.pick(False, True), stride=stride, groups=x.shape[1])


def pool(draw: _Draw, kind: str, dims: int = 2) -> Case:
    window = draw.pick((2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1), (5, 1, 2) if kind == "max" else (4, 4, 0))
    case = call(f"{kind}_pool{dims}d", draw.image(dims=dims), *window)
    return replace(case, saved=int(kind == "max"))


def adaptive_pool(draw: _Draw, *sizes: int) -> Case:
    return replace(call("adaptive_avg_pool2d", draw.image(), draw.pick(*sizes)), saved=0)


def batch_norm(draw: _Draw, training: bool) -> Case:
    x = draw.image(dims=draw.pick(2, 2, 2, 1, 3))
    variance = Input((x.shape[1],), pattern=data.variances, has_gradient=False)
    inputs = x, variance._replace(pattern=None), variance, *[dense(x.shape[1])] * 2
    return replace(call("batch_norm", *inputs, training=training), passes=1 + training)


def group_norm(draw: _Draw) -> Case:
    groups = draw.pick(32, 32, 8, 16)
    x = draw.image(draw.size(128, 256, 320, 512, 640, 1280, step=groups))
    return call("group_norm", x, groups, *[dense(x.shape[1])] * 2)


def instance_norm(draw: _Draw) -> Case:
    x = draw.image(draw.size(32, 64, 128, 256), draw.pick(2, 2, 3), least=16)
    return call("instance_norm", x, None, None, *[dense(x.shape[1])] * 2)


def row_norm(draw: _Draw, name: str) -> Case:
    x = draw.rows()
    return call(name, x, x.shape[1:], *[dense(x.shape[1])] * (1 + (name == "layer_norm")), eps=1e-5)


def softmax(draw: _Draw) -> Case:
    rows = draw.rows(*draw.pick(_LENGTHS, _CLASSES))
    x, dim = draw.pick((rows, -1), (rows, -1), (draw.image(draw.size(2, 19, 21, 80, 150), least=28), 1))
    return call(draw.pick("softmax", "log_softmax"), x, dim)


def reduction(draw: _Draw, *names: str) -> Case:
    name, rows, image = draw.pick(*names), draw.rows(*_WIDTHS, *_LENGTHS), draw.image()
    forms: list[tuple[Input, Any]] = [(rows, -1), (rows, -1), (rows, 0), (image, 1)]
    x, dims = draw.pick(*forms, *[(image, (2, 3)), (image, (0, 2, 3))] * (name != "argmax"))
    case = call(name, x._replace(has_gradient=name not in ("sum", "argmax")), dims)  # A sum's is a view.
    return replace(case, saved=0 if name == "mean" else None)


def cumsum(draw: _Draw) -> Case:
    draw.dtype = "float32"  # In 16 bits PyTorch rounds its running sums.
    return replace(call("cumsum", draw.rows(*_LENGTHS, *_SAMPLES), -1), saved=0)


def topk(draw: _Draw) -> Case:
    x = draw.rows(64, 256, 1000, 32000, 128256)._replace(has_gradient=False)
    k = min(draw.pick(2, 5, 8, 50), x.shape[1])
    return Case(f"topk {k}", lambda f, x: f.topk(x, k)[0], [x])


def activation(draw: _Draw) -> Case:
    return call(draw.pick("relu", "gelu", "silu", "tanh", "sigmoid", "hardswish", "softplus"), draw.image())


def broadcast(draw: _Draw) -> Case:
    image, rows = draw.image(), draw.rows(*_WIDTHS, *_LENGTHS)
    batch, channels, *plane = image.shape
    of_image = (channels, 1, 1), (batch, channels, 1, 1), (batch, 1, *plane)
    forms = [(image, shape) for shape in of_image] + [(rows, rows.shape[1:]), (rows, (rows.shape[0], 1))]
    x, shape = draw.pick(*forms)
    name = draw.pick("add", "mul")
    return call(name, x._replace(has_gradient=name == "mul"), Input(shape))  # A term's is a view.


def chain(draw: _Draw) -> Case:
    chains: dict[str, Callable[..., Any]] = {
        "gelu(a) * b": lambda f, a, b: f.gelu(a) * b,
        "layer_norm(a + b)": lambda f, a, b: f.layer_norm(a + b, a.shape[1:]),
        "softmax(a / 8 + b)": lambda f, a, b: f.softmax(a / 8 + b, -1),
        "cosine": lambda f, a, b: f.sum(a * b, -1) * f.rsqrt(f.sum(a * a, -1) * f.sum(b * b, -1)),
    }
    name = draw.pick(*chains)
    return Case(name, chains[name], [draw.rows(*_WIDTHS, *_LENGTHS)] * 2, chain=True, tolerance_factor=2)


def permute(draw: _Draw) -> Case:
    heads = Input(draw.batched(draw.size(*_LENGTHS), draw.size(3, 8, 12, 16), draw.size(32, 40, 64, 128)))
    image = draw.image()._replace(channels_last=False)
    x, order = draw.pick((heads, (0, 2, 1, 3)), (heads, (0, 2, 3, 1)), (image, (0, 2, 3, 1)))
    name = f"permute {''.join(map(str, order))}"
    return Case(name, lambda f, x: x.permute(*order).contiguous(), [x._replace(has_gradient=False)])


def pad(draw: _Draw, *modes: str) -> Case:
    x = draw.image(dims=draw.pick(2, 2, 1), least=14)
    widths = (draw.pick(1, 2, 3),) * 2 * (len(x.shape) - 2)
    return replace(call("pad", x, widths, draw.pick(*modes)), saved=0)


def cat(draw: _Draw) -> Case:
    x = draw.image()
    other = x._replace(shape=(x.shape[0], draw.size(32, 64, x.shape[1]), *x.shape[2:]))
    # Its gradients are views, which take no time.
    inputs = [each._replace(has_gradient=False) for each in (x, other)]
    return Case("cat", lambda f, *parts: f.cat(parts, 1), inputs)


def rearrange(draw: _Draw) -> Case:
    x = draw.image(draw.size(*_CHANNELS[:8], step=4))
    forms: list[Any] = [("pixel_shuffle", 2), ("roll", (3, 3), (2, 3)), ("flip", (3,))]
    name, *arguments = draw.pick(*forms)
    return replace(call(name, x, *arguments), saved=0)


def embedding(draw: _Draw) -> Case:
    table = dense(draw.size(512, 30522, 32000, 50257), draw.size(64, 128, 384, 768, 1024))
    tokens = draw.batched(table.shape[1])[:1]
    case = call("embedding", data.indices(tokens, table.shape[0]), table)
    return replace(case, elements=2 * tokens[0] * table.shape[1], saved=0)


def cross_entropy(draw: _Draw, of_pixels: bool) -> Case:
    draw.dtype = draw.pick("bfloat16", "float32")  # The gradient of a mean underflows in float16.
    x = draw.image(draw.size(2, 4, 19, 21, 150), least=56) if of_pixels else draw.rows(*_CLASSES[2:])
    return call("cross_entropy", x, data.indices((x.shape[0], *x.shape[2:]), x.shape[1]))


def elementwise_loss(draw: _Draw) -> Case:
    draw.dtype, x = draw.pick("bfloat16", "float32"), draw.image()
    name = draw.pick("mse_loss", "l1_loss", "binary_cross_entropy_with_logits")
    case = call(name, x, x._replace(pattern=data.variances, has_gradient=False))
    return replace(case, saved=0)  # The floor counts two arrays: one that was saved, and the gradient.


def linear(draw: _Draw, fused: bool = False) -> Case:
    depth = draw.size(*_WIDTHS[1:-2], step=8)
    columns = draw.pick(depth, 3 * depth, 4 * depth, max(depth // 4, 8), draw.size(1000, 30522, 50257))
    rows = draw.pick(*[draw.batched(depth, work=max(columns, 1024))[0]] * 3, draw.size(1, 4, 16))
    case = cases.linear_gelu(rows, depth, columns)
    return replace(case, name=f"linear to {columns} + gelu") if fused else call("linear", *case.inputs)


def batched_matmul(draw: _Draw) -> Case:
    length, depth = draw.size(*_LENGTHS[:-2]), draw.size(32, 64, 128, step=8)
    batch = draw.batched(length, length, work=max(depth, 256))[0]
    inner, columns = draw.pick((depth, length), (length, depth))
    return call("matmul", dense(batch, length, inner), dense(batch, inner, columns))


def attention(draw: _Draw, kind: str) -> Case:
    heads, depth = draw.size(8, 12, 16, 32), draw.size(32, 64, 64, 64, 80, 128, step=8)
    queries = 1 if kind == "one query" else draw.size(*_LENGTHS)
    keys = {"cross": draw.size(77, 256, 1500), "one query": draw.size(512, 2048, 8192)}.get(kind, queries)
    batch = draw.batched(heads, max(queries, keys), depth, work=max(2 * min(queries, keys), 2048))[0]
    sharing = math.gcd(heads, draw.pick(1, 4)) if kind in ("causal", "one query") else 1
    q, kv = dense(batch, heads, queries, depth), dense(batch, heads // sharing, keys, depth)
    if kind == "one query":
        q, kv = (each._replace(has_gradient=False) for each in (q, kv))
    mask = [Input((batch, 1, 1, keys), pattern=data.padding_masks, has_gradient=False)] * (kind == "padded")
    case = call(
        "scaled_dot_product_attention", q, kv, kv, *mask, is_causal=kind == "causal", enable_gqa=sharing > 1
    )
    return replace(case, name=f"attention {kind} {kv.shape[1]}x{keys}")


def lstm(draw: _Draw) -> Case:
    draw.dtype = draw.pick("float16", "float32")
    sizes = draw.size(50, 128, 256, 400), draw.size(1, 8, 32, 64), draw.size(128, 256, 512, 1024, step=8)
    return cases.lstm("lstm", *sizes, draw.dtype)


def interpolate(draw: _Draw) -> Case:
    x, mode = draw.image(work=2**12), draw.pick("nearest", "bilinear", "bilinear", "bicubic")
    case = call("interpolate", x, scale_factor=draw.pick(2, 2, 0.5, 1.5), mode=mode)
    return replace(case, saved=0)


def grid_sample(draw: _Draw) -> Case:
    draw.dtype = "float32"  # 16 bits cannot place a pixel.
    x = draw.image(draw.size(3, 32, 64, 256), least=28)
    # The grid's gradient jumps where rounding moves a point to the next pixel.
    grid = Input((x.shape[0], *x.shape[2:], 2), pattern=data.warps, has_gradient=False)
    return call("grid_sample", x, grid, align_corners=False)


# A function that draws a case, and its other arguments.
_FAMILIES: dict[str, list[tuple[Any, ...]]] = {
    "dense conv": [
        (conv,), (conv, (1,)), (conv, (3, 5, 7, 11), 1), (conv, (3,), 3), (first_conv,), (grouped_conv,),
        (conv_chain,),
    ],
    "transposed": [(transposed, 1), (transposed, 2)],
    "depthwise": [
        (depthwise, (3,)), (depthwise, (5, 7, 7, 9)), (depthwise, (3, 5), 2, 2),
        (depthwise, (4, 7, 15, 31), 1),
    ],
    "pooling": [
        (pool, "max"), (pool, "avg"), (pool, "max", 3), (adaptive_pool, 1), (adaptive_pool, 2, 3, 6, 7),
    ],
    "norms": [
        (batch_norm, True), (batch_norm, False), (group_norm,), (instance_norm,), (row_norm, "layer_norm"),
        (row_norm, "rms_norm"),
    ],
    "rows": [
        (softmax,), (softmax,), (reduction, "sum", "mean"), (reduction, "var", "logsumexp", "amax", "argmax"),
        (cumsum,), (topk,),
    ],
    "elementwise": [(activation,), (broadcast,), (chain,), (permute,)],
    "movement": [
        (pad, "constant", "circular"), (pad, "reflect", "replicate"), (cat,), (rearrange,), (embedding,),
    ],
    "losses": [(cross_entropy, False), (cross_entropy, True), (elementwise_loss,)],
    "matmul": [(linear,), (linear,), (linear, True), (batched_matmul,)],
    "attention": [(attention, kind) for kind in ("self", "causal", "padded", "cross", "one query")],
    "sequences": [(lstm,)],
    "sampling": [(interpolate,), (interpolate,), (grid_sample,)],
}  # fmt: skip


def draw_cases(seed: int, small: bool = False) -> list[Case]:
    drawn = []
    for family, entries in _FAMILIES.items():
        for position, (function, *arguments) in enumerate(entries):
            draw = _Draw(f"{seed} {family} {position}", small)
            case = function(draw, *arguments)
            drawn += cases.described(replace(case, family=family, dtype=draw.dtype))
    return drawn
