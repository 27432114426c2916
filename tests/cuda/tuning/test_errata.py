"""Each row of the table of refused engines, on made-up engines. The C library's build checks its names."""

from types import SimpleNamespace

import pytest

import cobia as cb
from cobia.cuda.tuning.errata import reason_to_refuse
from cobia.ops.conv import ConvBackwardData, ConvBackwardFilter
from tests.cuda.tools import conv, image, problem_of

FORWARD, DATA, FILTER = (
    conv(),
    ConvBackwardData(conv().geometry, (3, 3)),
    ConvBackwardFilter(conv().geometry, (3, 3)),
)
TRANSFORMS = ["fft", "winograd", "winograd_tile_4x4", "winograd_tile_6x6", "winograd_tile_13x13"]


def reason(op, dtype, *notes, index=0, knobs=None, behaviors=(), float32_partials=False, **options):
    engine = SimpleNamespace(index=index, notes=notes, behaviors=behaviors, knobs=knobs or {})
    problem = problem_of(op, *[image(8, 8, 3, 3, dtype=dtype)] * 2, **options)
    return reason_to_refuse(engine, problem, lambda: float32_partials) or ""


@pytest.mark.parametrize("engine", [{"index": 17}, *({"notes": [note]} for note in TRANSFORMS)], ids=str)
@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("dtype", [cb.float16, cb.bfloat16, cb.float32, cb.float64], ids=str)
def test_only_tf32_admits_a_transform_to_a_filter_gradient(dtype, tf32, engine):
    found = reason(FILTER, dtype, *engine.get("notes", []), index=engine.get("index", 0), tf32=tf32)
    assert ("transform" not in found) == (dtype is cb.float32 and tf32)


@pytest.mark.parametrize("op", [FORWARD, DATA], ids=["forward", "data"])
def test_other_convolutions_refuse_a_transform_in_16_bits_alone(op):
    assert "inexact in 16 bits" in reason(op, cb.float16, "winograd")
    assert not reason(op, cb.float32, "winograd") and not reason(op, cb.float16, index=17)


@pytest.mark.parametrize(
    ("dtype", "note", "refusing", "admitting", "words"),
    [
        (cb.float16, "reduced_precision_reduction", {}, {"sum_in_16_bits": True}, "sums in 16 bits"),
        (cb.float32, "tensor_core", {}, {"tf32": True}, "tf32 is off"),
        (cb.float32, "nondeterministic", {"deterministic": True}, {}, "not deterministic"),
    ],
)
def test_notes_that_an_option_decides(dtype, note, refusing, admitting, words):
    assert words in reason(FORWARD, dtype, note, **refusing)
    assert not reason(FORWARD, dtype, note, **admitting)


def test_narrowed_inputs_are_always_refused():
    assert "narrower" in reason(FORWARD, cb.float32, "down_convert_inputs", tf32=True)


def test_engines_that_compile_are_kept_from_gradients():
    found = [reason(op, cb.float16, behaviors=["runtime_compilation"]) for op in (FORWARD, DATA, FILTER)]
    assert ["unwritten" in each for each in found] == [False, True, True]


@pytest.mark.parametrize("knob", ["split_k", "split_k_slc"])
def test_split_k_in_16_bits_must_show_room_for_float32(knob):
    assert "partial sums" in reason(FILTER, cb.bfloat16, knobs={knob: 2})
    assert not reason(FILTER, cb.bfloat16, knobs={knob: 2}, float32_partials=True)
    assert not reason(FILTER, cb.bfloat16, knobs={knob: 2}, sum_in_16_bits=True)
    assert not reason(FILTER, cb.bfloat16, knobs={knob: 1})
    assert not reason(FILTER, cb.float32, knobs={knob: 2})
