"""Changes of layout, which `Tensor`'s methods make and no public function does."""

import numpy as np
import pytest

import cobia as cb
from tests.ops.candidates import on_every_candidate
from tests.ops.layouts import INPUT_LAYOUTS, OUTPUT_LAYOUTS, Placed, plain, poisoned
from tests.ops.records import array, call, nhwc, transposed
from tests.ops.trial import draw

SOURCES = [transposed(64, 128), transposed(3, 45, 67), nhwc(2, 3, 17, 20), array(18, 2, 40, order=(2, 1, 0))]


def check_copy(source, dtype, device, source_layout=plain, out_layout=plain, out_dtype=None):
    (values,) = draw(call(source), dtype)
    x = Placed(values, device, source_layout, source.order)
    wanted = x.values.astype((out_dtype or dtype).numpy)

    def check():
        out = Placed(poisoned(source.shape, wanted.dtype), device, out_layout, spare=32)
        out.tensor.copy_(x.tensor)
        np.testing.assert_array_equal(out.read().astype(np.float64), wanted.astype(np.float64))

    on_every_candidate(device, check)


@pytest.mark.parametrize("dtype", [cb.uint8, cb.bfloat16, cb.float32, cb.int64], ids=str)
@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_transposing_each_size_of_element(source, dtype, device):
    check_copy(source, dtype, device)


@pytest.mark.parametrize(
    "source", [transposed(9, 49, 40), transposed(9, 40, 49), transposed(2, 3, 17, 196)], ids=str
)
def test_a_tile_that_spans_several_planes(source):
    check_copy(source, cb.bfloat16, "cuda")


def test_transposing_and_casting_at_once(device):
    check_copy(transposed(40, 72), cb.float32, device, out_dtype=cb.float16)
    check_copy(transposed(40, 72), cb.uint8, device, out_dtype=cb.float32)


@pytest.mark.parametrize("layout", INPUT_LAYOUTS)
def test_transposing_between_awkward_layouts(layout, device):
    check_copy(transposed(2, 40, 72), cb.float16, device, source_layout=INPUT_LAYOUTS[layout])
    if layout in OUTPUT_LAYOUTS:
        check_copy(transposed(2, 40, 72), cb.float16, device, out_layout=OUTPUT_LAYOUTS[layout])


def test_transposing_with_64_bit_indices(monkeypatch):
    monkeypatch.setattr("cobia.cuda.plan.kernel.NARROW_LIMIT", 0)
    check_copy(transposed(3, 45, 67), cb.float32, "cuda")
