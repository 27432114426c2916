"""Each row of the table of refused engines, on made-up engines. The C library's build checks its names."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import cobia as cb
from cobia.core.backend import Problem, backend_for
from cobia.core.options import Options
from cobia.cuda.libraries.cublaslt.gemm import Product
from cobia.cuda.tuning import errata
from cobia.ops.attention import Attention, AttentionBackward
from cobia.ops.conv import ConvBackwardData, ConvBackwardFilter
from cobia.ops.fused import Fused, add_bias
from cobia.ops.products import Matmul
from tests.cuda.tools import CUDA, conv, image, problem_of, rows
from tests.ops.candidates import on_every_candidate

FORWARD, DATA, FILTER = (
    conv(),
    ConvBackwardData(conv().geometry, (3, 3)),
    ConvBackwardFilter(conv().geometry, (3, 3)),
)
TRANSFORMS = ["fft", "winograd", "winograd_tile_4x4", "winograd_tile_6x6", "winograd_tile_13x13"]


def machine(sm=90, cudnn=91900, cublas=130100):
    return {"sm": sm, "cudnn": cudnn, "cublas": cublas}.get


def ruling(op, dtype, *notes, index=0, knobs=None, behaviors=(), float32_partials=False, on=None, **options):
    engine = SimpleNamespace(index=index, notes=notes, behaviors=behaviors, knobs=knobs or {})
    problem = problem_of(op, *[image(8, 8, *[3] * op.geometry.rank, dtype=dtype)] * 2, **options)
    return errata.of_engine(engine, errata.facts_of(problem), on or machine(), lambda: float32_partials)


def reason(*args, **kwargs):
    return ruling(*args, **kwargs).refused or ""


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


@pytest.mark.parametrize(
    ("op", "index"), [(FORWARD, 58), (FILTER, 62), (DATA, 63)], ids=["forward", "filter", "data"]
)
def test_engines_that_call_cublas_get_no_room_to_split_a_sum(op, index):
    assert "partial sums" in reason(op, cb.bfloat16, index=index, knobs={"workspace": 1})
    assert not reason(op, cb.bfloat16, index=index, knobs={"workspace": 0})
    assert not reason(op, cb.bfloat16, index=index, knobs={"workspace": 1}, sum_in_16_bits=True)
    assert not reason(op, cb.float32, index=index, knobs={"workspace": 1})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "outputs", "layout"),
    [((16, 152, 112, 112), 64, torch.channels_last), ((1, 2048, 7, 7), 512, torch.contiguous_format)],
    ids=["many pixels", "many channels"],
)
def test_no_candidate_rounds_a_long_sum_twice(shape, outputs, layout):
    shapes = shape, (outputs, shape[1], 1, 1), (shape[0], outputs, *shape[2:])
    x, w, dy = (
        torch.randn(each, device="cuda").bfloat16().contiguous(memory_format=layout) for each in shapes
    )
    primals = [each.double().requires_grad_() for each in (x, w)]
    wanted = torch.conv2d(*primals)
    wanted = wanted.detach(), *torch.autograd.grad(wanted, primals, dy.double())

    def check():
        y, pullback = cb.vjp(cb.conv2d, cb.asarray(x), cb.asarray(w))
        for ours, exact in zip((y, *pullback(cb.asarray(dy))), wanted, strict=True):
            assert (torch.from_dlpack(ours) - exact).norm() < 1.1 * (exact.bfloat16() - exact).norm()

    on_every_candidate("cuda", check)


def test_every_row_is_read():
    text = Path(errata.__file__).with_suffix(".def").read_text()
    assert len(errata._rows()) == sum(line.startswith(("IMPLIES", "REFUSE")) for line in text.splitlines())


@pytest.mark.parametrize("op", [FORWARD, DATA, FILTER], ids=["forward", "data", "filter"])
@pytest.mark.parametrize("index", [58, 63])
def test_engines_that_call_a_faulty_cublas(op, index):
    assert "out of bounds" in reason(op, cb.float16, index=index, on=machine(120, cublas=130600))
    assert not reason(op, cb.float16, index=index, on=machine(120, cublas=130601))
    assert not reason(op, cb.float16, index=index, on=machine(100))
    assert not reason(op, cb.float16, index=index + 1, on=machine(120))


def test_an_engine_that_is_nondeterministic_on_one_machine():
    there = machine(86, 92301)
    assert ruling(FORWARD, cb.float16, index=5, on=there) == (None, False)
    assert "not deterministic" in reason(FORWARD, cb.float16, index=5, on=there, deterministic=True)
    for op, elsewhere in [(FORWARD, machine(90, 92301)), (FORWARD, machine(86, 92400)), (DATA, there)]:
        assert ruling(op, cb.float16, index=5, on=elsewhere, deterministic=True) == (None, True)


@pytest.mark.parametrize(
    ("version", "refused"), [(90700, False), (90800, True), (91400, True), (91500, False)]
)
def test_conv3d_in_older_versions(version, refused):
    assert bool(reason(conv(3), cb.bfloat16, on=machine(cudnn=version))) == refused
    assert not reason(conv(3), cb.float32, on=machine(cudnn=version))
    assert not reason(conv(2), cb.bfloat16, on=machine(cudnn=version))


def test_the_gradient_of_attention():
    engine, x = SimpleNamespace(index=0, notes=(), behaviors=(), knobs={}), rows(1, 1, 8, 8)
    problem = Problem(AttentionBackward(Attention(1.0), False), (x,) * 6, (x,) * 3, Options())
    assert errata.of_engine(engine, errata.facts_of(problem), machine(), bool) == (None, False)
    assert "9.6" in errata.of_engine(engine, errata.facts_of(problem), machine(cudnn=90500), bool).refused


def algorithm_is_refused(index, on, a=None, n=64, adds=False, has_large_clusters=False):
    a = a or rows(1, 2, 64)
    d = rows(1, a.shape[1], n)
    product = Product.of(a, rows(1, 64, n), d, addend=d if adds else None)
    algorithm = SimpleNamespace(index=index, has_large_clusters=has_large_clusters)
    return errata.of_algorithm(algorithm, product, 2, on).refused is not None


FAULTY, PATCHED = (120804, 120901, 130100, 130201), (120805, 120902, 130101, 130202)


@pytest.mark.parametrize("version", FAULTY + PATCHED)
def test_algorithm_66_before_its_patches(version):
    is_faulty, far_apart = version in FAULTY, rows(1, 2, 64)._replace(strides=(0, 2**30, 1))
    assert algorithm_is_refused(66, machine(100, cublas=version)) == is_faulty
    assert algorithm_is_refused(66, machine(90, cublas=version), far_apart) == is_faulty
    assert not algorithm_is_refused(66, machine(90, cublas=version))
    assert not algorithm_is_refused(66, machine(120, cublas=version), far_apart)
    assert not algorithm_is_refused(67, machine(100, cublas=version), far_apart)


def test_algorithm_66_in_large_clusters():
    assert algorithm_is_refused(66, machine(), adds=True, has_large_clusters=True)
    assert not algorithm_is_refused(66, machine(), adds=True)
    assert not algorithm_is_refused(66, machine(), has_large_clusters=True)


def test_a_long_gemv_in_one_version():
    vector, there = rows(1, 1, 64), machine(120, cublas=130600)
    assert algorithm_is_refused(13, there, vector, 4_000_000, adds=True)
    assert not algorithm_is_refused(13, there, vector, 4_000_000)
    assert not algorithm_is_refused(13, there, vector, 3_000_000, adds=True)
    assert not algorithm_is_refused(13, machine(120, cublas=130601), vector, 4_000_000, adds=True)


@pytest.mark.gpu
def test_no_large_clusters_take_an_addend():
    """At the size of BERT's second product for 8 by 213 tokens, the heuristics name several."""
    backend = backend_for(CUDA)
    if backend.context.capability != (9, 0):
        pytest.skip("the fault is Hopper's")
    operands = rows(1704, 3072), rows(768, 3072).permute((1, 0)), rows(1704, 768)
    problem = problem_of(Fused(Matmul(), 2, add_bias(cb.bfloat16)), *operands)
    names = [plan.name for plan in backend.plans(problem) if plan.name.startswith("cuBLASLt algo66")]
    assert names and not [name for name in names if re.search(r"cluster=[79]\b", name)]  # 4x2 and 2x4.
