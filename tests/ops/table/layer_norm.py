"""Layer and RMS norm."""

import torch

import cobia as cb
from tests.ops.records import Record, array, call, transposed

HALVES = (cb.float16, cb.bfloat16)


def layer_norm(input, shape, weight=None, bias=None, eps=1e-5, remove_mean=True):
    shape = (shape,) if isinstance(shape, int) else shape
    dims = tuple(range(-len(shape), 0))
    deviation = input - input.mean(dims, keepdim=True)
    y = (deviation if remove_mean else input) / (deviation.square().mean(dims, keepdim=True) + eps).sqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def rms_norm(input, shape, weight=None, eps=None):
    return torch.nn.functional.rms_norm(input, shape, weight, eps)


def size_of_terms(input, shape, weight=None, bias=None, *_, **__):
    """The mean is rounded, however near to it an element is."""
    return (input * 0 + 1) * (1 if weight is None else weight.abs()) + (0 if bias is None else bias.abs())


def bad_calls():
    x = array(2, 3, 4)
    return [
        (call(x, (3,)), ValueError, "must be the last dimensions of input"),
        (call(x, ()), ValueError, "must be the last dimensions of input"),
        (call(x, (4,), array(3)), ValueError, "weight must have the normalized_shape (4,)"),
        (call(x, (4,), array(4, dtype=cb.float16)), TypeError, "weight is float16"),
        (call(x, (4,), eps=-1), ValueError, "eps must not be negative"),
    ]


RECORDS = [
    Record(
        "layer_norm",
        [
            call(array(9, 96), (96,), array(96), array(96)),
            call(array(3, 5, 32), 32, array(32), array(32)).in_every_layout(cb.bfloat16),
            call(array(3, 1000), (1000,), array(1000)),
            call(array(5, 37), (37,), None, array(37), 0.5),
            call(array(4, 64), (64,), array(64, dtype=cb.float32), array(64, dtype=cb.float32)).only_in(
                *HALVES
            ),
            call(transposed(40, 24), (24,), array(24), array(24)),
            call(array(2, 3, 4, 5), (4, 5), array(4, 5), array(4, 5)),
            call(array(6, 40), (40,), array(40), array(40), remove_mean=False),
            call(array(24), (24,)),
            call(array(2, 40000), (40000,), array(40000), array(40000)),  # Too wide for registers.
            call(array(0, 8), (8,), array(8), array(8)),
        ],
        [
            *bad_calls(),
            (call(array(2, 4), (4,), None, array(1)), ValueError, "bias must have the normalized_shape"),
            (call(array(2, 4), (4,), return_stats=True, out=array(2, 4)), ValueError, "three results"),
        ],
        reference=layer_norm,
        terms=size_of_terms,
    ),
    Record(
        "rms_norm",
        [
            call(array(9, 128), (128,), array(128), 1e-5),
            call(array(2, 3, 24), (24,), array(24), 1e-6).in_every_layout(cb.float16),
            call(array(1, 2048), (2048,), array(2048), 1e-5).also_in(cb.bfloat16),
            call(array(2, 3, 7), (3, 7), None, 0.25),
            call(array(3, 0), (0,), None, 1e-5),
        ],
        bad_calls(),
        reference=rms_norm,
    ),
]
