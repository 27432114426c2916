"""Interpolation."""

import torch

import cobia as cb
from tests.ops.records import Record, array, call, extreme, nhwc

X = array(2, 3, 5, 6)


def interpolate(x, *args, **kwargs):
    """PyTorch picks the nearest pixel in the input's precision, on the CPU, and takes few integer dtypes."""
    if not kwargs.get("mode", "nearest").startswith("nearest"):
        return torch.nn.functional.interpolate(x, *args, **kwargs)
    numbers = torch.arange(x.shape[2:].numel(), dtype=torch.float32).reshape(1, 1, *x.shape[2:])
    return x.flatten(2)[..., torch.nn.functional.interpolate(numbers, *args, **kwargs)[0, 0].long()]


def modes(x, *names, **kwargs):
    return [call(x, mode=name, **kwargs) for name in names]


RECORDS = [
    Record(
        "interpolate",
        [
            call(nhwc(2, 16, 5, 6), scale_factor=2, mode="bilinear").in_every_layout(cb.bfloat16),
            call(array(2, 5, 3, 8), scale_factor=2).also_in(cb.float16, cb.uint8),
            call(nhwc(3, 8, 4, 5), (9, 7)).also_in(cb.int64),
            call(array(2, 3, 4, 4, fill=extreme), (6, 3), mode="nearest-exact"),
            *modes(array(2, 3, 26), "nearest", "nearest-exact", "linear", "area", scale_factor=0.7),
            call(nhwc(2, 8, 7), 20, mode="linear", align_corners=True),
            call(array(2, 9, 5, 4), (11, 8), mode="bilinear").also_in(cb.bfloat16),
            call(nhwc(2, 3, 9, 8), scale_factor=(0.4, 1.7), mode="bilinear", recompute_scale_factor=True),
            call(X, (1, 9), mode="bilinear", align_corners=True),
            call(array(2, 3, 1, 2), (20, 40), mode="bilinear"),  # Each gradient is a long sum.
            call(X, scale_factor=(2.3, 0.6), mode="bicubic"),
            call(nhwc(2, 8, 2, 6), (7, 9), mode="bicubic", align_corners=True),
            *modes(array(2, 3, 17, 30), "bilinear", "bicubic", size=(7, 4), antialias=True),
            call(nhwc(2, 8, 9, 4), (4, 7), mode="bicubic", align_corners=True, antialias=True),
            *modes(nhwc(2, 8, 2, 3, 4), "nearest", "trilinear", scale_factor=(2, 1.5, 3)),
            call(array(2, 2, 5, 4, 3), (2, 4, 7), mode="trilinear", align_corners=True),
            call(nhwc(2, 8, 6, 6), 4, mode="area"),
            call(X, scale_factor=(1.1, 2)),
            call(X, (5, 6), mode="bicubic"),
            call(array(0, 3, 5, 6), 4, mode="bilinear"),
        ],
        [
            (call(X), ValueError, "either size or scale_factor"),
            (call(X, 4, 2), ValueError, "either size or scale_factor"),
            (call(X, (4,)), ValueError, "cannot resample (5, 6) to (4,)"),
            (call(X, scale_factor=0.1), ValueError, "cannot resample (5, 6) to (0, 0)"),
            (call(X, scale_factor=float("nan")), ValueError, "scale_factor must be one number or 2, above 0"),
            (call(X, 4.0), TypeError, "size must be an integer"),
            (call(X, 4, mode="cubic"), ValueError, "got 'cubic'"),
            (call(X, 4, mode="linear"), ValueError, 'mode "linear" takes input of 3 dimensions'),
            (call(array(5, 6), 4), ValueError, "input of 3 to 5 dimensions"),
            (call(X, 4, align_corners=False), ValueError, 'mode "nearest" takes no align_corners'),
            (call(X, 4, antialias=True), ValueError, "antialias needs"),
            (call(X, 4, recompute_scale_factor=True), ValueError, "needs scale_factor"),
        ],
        reference=interpolate,
        sums=True,
    ),
]
