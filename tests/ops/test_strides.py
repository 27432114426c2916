"""Results have PyTorch's strides, but for the differences that docs/ops.md lists.

Layouts are settled before a backend is asked, so cobia runs on placeholders. PyTorch runs on the CPU and, if
there is a real one, on the GPU.
"""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cobia as cb
from cobia.compiler.tracer import Tracer
from cobia.core.interceptor import current_interceptor
from cobia.core.layout import channels_last, dense_strides
from tests.ops import oracle
from tests.ops.layouts import INPUT_LAYOUTS
from tests.ops.records import call, transposed
from tests.ops.table import RECORDS
from tests.ops.trial import Trial, draw

torch_devices = pytest.mark.parametrize("torch_device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Operand:
    """The same values and strides in both libraries.

    PyTorch has no negative strides, so it gets their size. Those of size-1 dimensions, which cobia does not
    keep, are 0 and so have no say.
    """

    def __init__(self, values, strides, torch_device):
        values = oracle.widened(values)
        values = values.float() if values.is_floating_point() else values
        steps = [abs(stride) * (size > 1) for size, stride in zip(values.shape, strides, strict=True)]
        reach = [max(size - 1, 0) * step for size, step in zip(values.shape, steps, strict=True)]
        storage = values.new_zeros(sum(reach) + 1)
        storage.as_strided(values.shape, steps).numpy()[...] = values.numpy()
        self.theirs = storage.to(torch_device).as_strided(values.shape, steps)
        flat = cb.asarray(storage.numpy())
        start = sum(far for far, stride in zip(reach, strides, strict=True) if stride < 0)
        self.ours = flat.view_as(flat.spec.view(values.shape, strides), start)


def traced(function, *args):
    with current_interceptor.override(Tracer()):
        return oracle.as_tuple(function(*args))


def that_matter(shape, strides):
    return [] if 0 in shape else [stride for size, stride in zip(shape, strides, strict=True) if size > 1]


def is_channels_last_to_pytorch(image):
    """Its own verdict, asked for in the 4 or 5 dimensions that it knows, whatever those of size 1 say."""
    shape, strides = list(image.shape), list(image.stride())
    if image.ndim < 3 or shape[1] == 1 or max(shape[2:]) == 1 or not image.numel():
        return False
    if image.ndim == 3:
        shape, strides = [*shape[:2], 1, shape[2]], [*strides[:2], 0, strides[2]]
    for inner, outer in itertools.pairwise(channels_last(len(shape))[::-1]):
        if shape[outer] == 1:
            strides[outer] = strides[inner] * shape[inner]
    return not F.pad(torch.empty_strided(shape, strides), (1, 1)).is_contiguous()


# Where cobia settles what PyTorch leaves to the device and the algorithm, or where PyTorch has no such op.
# Each rule takes a result's shape and the call's arguments, and gives an order, or None for PyTorch's.


def contiguous(shape, *args, **kwargs):
    return range(len(shape))


def like_the_input(shape, input, *args, **kwargs):
    return sorted_by_strides(torch.empty_like(input))


def sorted_by_strides(tensor):
    return sorted(range(tensor.ndim), key=lambda dim: -tensor.stride(dim))


def like_images(count, rank=None):
    """Channels-last if one of the first `count` operands is. With `rank`, they may lack the batch."""

    def rule(shape, *args, **kwargs):
        ndim = len(shape) if rank is None else rank + 2
        images = [image if image.ndim == ndim else image[None] for image in args[:count]]
        order = channels_last(ndim) if any(map(is_channels_last_to_pytorch, images)) else range(ndim)
        return order if len(shape) == ndim else [dim - 1 for dim in order if dim]

    return rule


def like_the_query(shape, query, *args, **kwargs):
    order = sorted_by_strides(torch.empty_like(query.expand(*shape[:-1], -1)))
    moving = [dim for dim in order if (*shape[:-1], query.shape[-1])[dim] > 1]
    return order if query.shape[-1] == 1 or moving[-1] == len(shape) - 1 else range(len(shape))


def pad(shape, input, widths, mode="constant", value=None):
    """On a GPU, PyTorch keeps channels-last only with constant borders."""
    if input.ndim in (4, 5) and (mode != "constant" or max(widths, default=0) > 0):
        return like_images(1)(shape, input)


def local_response_norm(shape, input, *args, **kwargs):
    """PyTorch refuses most layouts of a volume."""
    if input.ndim > 4:
        return sorted_by_strides(input / input.new_ones(shape))


def rms_norm(shape, input, *args, **kwargs):
    """On a GPU, PyTorch keeps only channels-last."""
    return (like_images(1) if input.ndim in (4, 5) else contiguous)(shape, input)


def shuffled(shape, input, factor):
    return (like_images(1) if input.ndim == 4 else contiguous)(shape, input)


def power(shape, base, exponent):
    return None if isinstance(base, torch.Tensor) else like_the_input(shape, exponent)


RULES = {
    **{f"{stem}{rank}d": like_images(2, rank) for stem in ("conv", "conv_transpose") for rank in (1, 2, 3)},
    **{
        f"{adaptive}{kind}_pool{rank}d": like_images(1, rank)
        for adaptive, kind, rank in itertools.product(("", "adaptive_"), ("max", "avg"), (1, 2, 3))
    },
    **{f"max_unpool{rank}d": like_images(1, rank) for rank in (1, 2, 3)},
    **{
        f"lp_pool{rank}d": lambda shape, x, *_, rank=rank, **__: like_images(1, rank)(shape, x.pow(2))
        for rank in (1, 2, 3)
    },
    **dict.fromkeys(
        ("batch_norm", "group_norm", "instance_norm", "grid_sample", "interpolate"), like_images(1)
    ),
    **dict.fromkeys(("einsum", "embedding_bag", "repeat_interleave"), contiguous),
    **dict.fromkeys(("fractional_max_pool2d", "fractional_max_pool3d"), contiguous),
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle"), shuffled),
    "roll": lambda shape, x, shifts, dims=None: (contiguous if dims is None else rms_norm)(shape, x),
    "binary_cross_entropy_with_logits": lambda shape, x, target, **_: sorted_by_strides(x + target),
    "conv_backward_data": lambda shape, dy, w, *_, **__: like_images(2, w.ndim - 2)(shape, dy, w),
    "conv_backward_filter": lambda shape, dy, x, *_, **__: like_images(2, len(shape) - 2)(shape, dy, x),
    "scaled_dot_product_attention": like_the_query,
    "pad": pad,
    "pow": power,
    "local_response_norm": local_response_norm,
    "rope": like_the_input,
    "causal_mask": contiguous,
    "rms_norm": rms_norm,
    "ctc_loss": contiguous,  # It has one dimension at most, and PyTorch crashes on strided targets.
}
# In place of references that spell the op out.
FUNCTIONS = {
    "layer_norm": lambda x, shape, *args, remove_mean=True, **kwargs: F.layer_norm(
        x, np.atleast_1d(shape).tolist(), *args, **kwargs
    ),
    "topk": torch.topk,
    "logsumexp": torch.logsumexp,
}


def mixes(count, seed):
    """Names of layouts for so many operands: all alike, each in turn among plain ones, and at random."""
    names = [name for name in INPUT_LAYOUTS if not name.startswith("misaligned")]  # Those are plain strides.
    alike = [(name,) * count for name in (None, *names)]
    alone = [
        tuple(name if at == odd else None for at in range(count))
        for odd in range(min(count, 3))
        for name in names
    ]
    choose = random.Random(seed)
    return [*alike, *alone, *(tuple(choose.choices(names, k=count)) for _ in range(8))]


def layouts_of(sample):
    def strides(array, name):
        order = array.order or tuple(range(len(array.shape)))
        return tuple(
            INPUT_LAYOUTS[name](array.shape, order)[0] if name else dense_strides(array.shape, order)
        )

    arrays = sample.arrays
    return dict.fromkeys(tuple(map(strides, arrays, names)) for names in mixes(len(arrays), repr(sample)))


def expected_strides(record, sample, shapes, tensors):
    rule = RULES.get(record.name, lambda *_, **__: None)
    if (order := sample.call(lambda *args, **kwargs: rule(shapes[0], *args, **kwargs), tensors)) is not None:
        return [dense_strides(shape, order) for shape in shapes]
    more = {"dtype": oracle.torch_dtype(sample.kwargs["dtype"])} if sample.kwargs.get("dtype") else {}
    results = sample.call(FUNCTIONS.get(record.name, record.reference), tensors, **more)
    return [result.stride() for result in oracle.as_tuple(results)]


@torch_devices
@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_every_op_in_every_mix_of_layouts(record, torch_device):
    wrong = []
    for sample in record.samples:
        values = draw(sample, record.dtypes_of(sample, all_that_apply=True)[0])
        for layouts in layouts_of(sample):
            operands = [Operand(*each, torch_device) for each in zip(values, layouts, strict=True)]
            results = traced(sample.call, record.function, [operand.ours for operand in operands])
            if len(that_matter(results[0].shape, results[0].strides)) < 2:
                assert all(result.spec.is_contiguous for result in results)
                continue
            shapes, tensors = [result.shape for result in results], [operand.theirs for operand in operands]
            with warnings.catch_warnings(action="ignore"):
                expected = expected_strides(record, sample, shapes, tensors)
            for result, strides in zip(results, expected, strict=True):
                if that_matter(result.shape, result.strides) != that_matter(result.shape, strides):
                    wrong.append(f"({sample}) with strides {layouts} gives {result.strides}, not {strides}")
    assert not wrong, f"{len(wrong)} calls of {record.name}:\n" + "\n".join(wrong[:10])


def in_any_layout(choose, shape, torch_device):
    """Permuted, channels-last more often than by chance, and with some dimensions stepped or broadcast."""
    ndim = len(shape)
    order = choose.choice([choose.sample(range(ndim), ndim), channels_last(ndim) if ndim > 2 else None])
    steps = choose.choices([1, 2, 0], [8, 1, 1], k=ndim)
    strides = dense_strides([max(size * step, 1) for size, step in zip(shape, steps, strict=True)], order)
    return Operand(np.ones(shape), [a * b for a, b in zip(strides, steps, strict=True)], torch_device)


# What the table lacks, or has too few layouts of. Each takes a library and three arrays of one shape.
CALLS = {
    "add": lambda f, a, b, c: a[0] + b,
    "where": lambda f, a, b, c: f.where(a > 0, b[..., :1], c),
    "clamp": lambda f, a, b, c: f.clamp(a, b, c),
    "clone": lambda f, a, b, c: a.clone(),
    "to": lambda f, a, b, c: a.to(f.float64),
    "zeros_like": lambda f, a, b, c: f.zeros_like(a),
    "rand_like": lambda f, a, b, c: f.rand_like(a),
    "dropout": lambda f, a, b, c: (cb if f is cb else F).dropout(a),
    "crop": lambda f, a, b, c: (cb if f is cb else F).pad(a, (-1, 0)),
    "pad": lambda f, a, b, c: (cb if f is cb else F).pad(a, (-1, 2)),
    **{f"cat {dim}": lambda f, a, b, c, dim=dim: f.cat([a, b], dim) for dim in (0, 1, -1)},
    "cat of one": lambda f, a, b, c: f.cat([a]),
    **{f"stack {dim}": lambda f, a, b, c, dim=dim: f.stack([a, a], dim) for dim in (0, 1, 2, -2, -1)},
    "rows": lambda f, a, b, c: a[[1, 0, 1]],
    "columns": lambda f, a, b, c: a[:, [1, 0, 1]],
    "a matrix of indices": lambda f, a, b, c: a[..., f.zeros_like(b[(0,) * (b.ndim - 2)]).to(f.int64)],
    "indices apart": lambda f, a, b, c: a[[1, 0], ..., [0, 1]],
}


@torch_devices
@pytest.mark.parametrize("name", CALLS)
def test_random_layouts(name, torch_device):
    choose = random.Random(name)
    for _ in range(80):
        shape = choose.choices([2, 3, 4], k=choose.randint(2, 5))
        operands = [in_any_layout(choose, shape, torch_device) for _ in range(3)]
        (ours,) = traced(CALLS[name], cb, *(operand.ours for operand in operands))
        theirs = CALLS[name](torch, *(operand.theirs for operand in operands))
        assert ours.shape == theirs.shape
        given = [str(operand.ours.spec) for operand in operands]
        assert that_matter(ours.shape, ours.strides) == that_matter(ours.shape, theirs.stride()), given


@pytest.mark.parametrize("compiled", [False, True])
def test_a_class_token_before_transposed_patches_and_a_transposed_triangle(device, compiled):
    def both(token, patches, square):
        return cb.cat([token, patches.transpose(1, 2)], 1), cb.tril(square.T)

    arrays = [cb.randn(shape, device=device) for shape in [(2, 1, 4), (2, 4, 6), (5, 5)]]
    joined, triangle = (cb.compile(both) if compiled else both)(*arrays)
    assert (joined.strides, triangle.strides) == ((28, 4, 1), (5, 1))
    token, patches, square = (array.numpy() for array in arrays)
    np.testing.assert_array_equal(joined.numpy(), np.concatenate([token, patches.swapaxes(1, 2)], 1))
    np.testing.assert_array_equal(triangle.numpy(), np.tril(square.T))


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "cumsum"])
def test_a_gpu_may_work_in_the_layout_of_a_large_input_and_then_transpose(name):
    (record,) = (record for record in RECORDS if record.name == name)
    trial = Trial(
        record, call(transposed(8200, 32), (32,) if name == "layer_norm" else 1), cb.float32, "cuda"
    )
    operands = trial.operands()
    assert "in the input's layout" in str(cb.explain(trial.run, operands))
    trial.check(operands)


def test_rms_norm_keeps_channels_last():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    torch.testing.assert_close(cb.rms_norm(x, (5,)), F.rms_norm(x, (5,)))
    assert cb.rms_norm(x, (5,)).stride() == x.stride()
