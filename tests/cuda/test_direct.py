"""The direct convolutions, at sizes where boxes, runs of channels and slices of filters end."""

import numpy as np
import pytest

import cobia as cb
from cobia.core import dispatch
from cobia.cuda.ops import conv
from cobia.cuda.ops.conv.direct import direct
from tests.ops.candidates import poisoned_memory
from tests.ops.records import array, bias, call, nhwc
from tests.ops.table import RECORDS
from tests.ops.test_gradients import Backward
from tests.ops.trial import Trial

BY_NAME = {record.name: record for record in RECORDS}


def case(dtype, x, w, **geometry):
    return dtype, f"conv{len(w.shape) - 2}d", call(x, w, bias(w.shape[0]), **geometry)


CASES = {
    "groups of 4": case(cb.bfloat16, nhwc(5, 32, 13, 19), nhwc(32, 4, 3, 3), padding=1, groups=8),
    "planar and strided": case(
        cb.float32, array(3, 24, 37, 21), array(20, 12, 3, 3), stride=2, padding=1, groups=2
    ),
    "three runs": case(cb.float16, nhwc(2, 48, 20, 23), nhwc(80, 24, 3, 3), stride=2, padding=1, groups=2),
    "planar and dilated": case(cb.float16, array(2, 21, 700), array(35, 21, 5), padding=3, dilation=3),
    "one output": case(cb.bfloat16, array(1, 32, 1500), array(1, 32, 7), padding=3),
    "a stem": case(cb.float32, nhwc(2, 3, 31, 40), nhwc(24, 3, 7, 7), stride=2, padding=3),
    "a volume": case(cb.bfloat16, array(2, 1, 9, 10, 11), array(16, 1, 3, 3, 3), padding=1),
    "phases with no tap": case(cb.float32, nhwc(2, 8, 17, 16), nhwc(12, 8, 2, 1), stride=3, padding=(0, 2)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled("cuda", 4)
def test_all_directions_on_cuda(name, monkeypatch):
    dtype, function, sample = CASES[name]
    monkeypatch.setattr(conv, "dense_providers", lambda problem: [direct])
    dispatch.clear_plans()
    try:
        with poisoned_memory("cuda"):
            trial = Trial(BY_NAME[function], sample, dtype, "cuda")
            trial.check(trial.operands())
            Backward(trial).check()
    finally:
        dispatch.clear_plans()


@pytest.mark.parametrize("dtype", [cb.float32, cb.bfloat16], ids=str)
def test_a_filter_gradient_keeps_an_infinity_to_its_taps(dtype, monkeypatch):
    x = np.ones((2, 8, 14, 14), np.float32)
    x[0, 0, 12, 12], x[1, 1, 13, 5] = np.inf, np.nan  # With a stride of 2, no window reads the last row.

    def gradient(device):
        dy = cb.ones(2, 8, 6, 6, dtype=dtype, device=device)
        return (
            cb.conv_backward_filter(dy, cb.asarray(x, dtype, device), (8, 8, 3, 3), stride=2).float().numpy()
        )

    monkeypatch.setattr(conv, "dense_providers", lambda problem: [direct])
    with cb.options(exclude="no other test's plans"):
        np.testing.assert_array_equal(gradient("cuda"), gradient("cpu"))
