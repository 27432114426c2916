"""What we ask of cuDNN and cuBLASLt. With no GPU the real cuDNN still ranks engines for our graphs."""

import itertools
import json
from unittest import mock

import numpy as np
import pytest

import cobia as cb
from cobia.core.backend import Problem, backend_for
from cobia.core.errors import CudaError
from cobia.core.layout import dense
from cobia.core.options import Options
from cobia.cuda import libraries
from cobia.cuda.libraries import Pattern, engines, epilogue_pattern
from cobia.cuda.ops import families, products
from cobia.cuda.ops.conv import graphs
from cobia.cuda.tuning import race, tuner
from cobia.cuda.tuning.candidates import Refused, Task
from cobia.cudnn import handle
from cobia.cudnn.backend import rebuild
from cobia.cudnn.description import GraphDescription
from cobia.cudnn.engines import OperationGraph
from cobia.cudnn.graph import description_of
from cobia.driver.context import get_context
from cobia.exporting.records import from_json, to_json
from cobia.ops.conv import ConvBackwardData, ConvBackwardFilter, Geometry
from cobia.ops.products import Matmul
from cobia.ops.program import call
from tests import emulator
from tests.cuda.tools import CUDA, conv, image, problem_of, random, rows, verdicts
from tests.cudnn.test_graph import described  # noqa: F401
from tests.ops.candidates import on_every_candidate

X, W, BIAS, RESIDUAL = image(4, 32, 14, 14), image(64, 32, 3, 3), rows(64, 1, 1), image(4, 64, 14, 14)


def relu(value):
    return call("relu", value)


def rounded(value, dtype=cb.bfloat16):
    return value.to(dtype).to(cb.float32)


PATTERNS = {
    "none": ([], None, Pattern()),
    "activation": ([], relu, Pattern([], "relu")),
    "bias": ([BIAS], lambda y, b: b + y, Pattern([2])),
    "block": ([BIAS, RESIDUAL], lambda y, b, r: relu(y + b + r), Pattern([3, 2], "relu")),
    "rounded": ([RESIDUAL, BIAS], lambda y, r, b: relu(rounded(r + rounded(y + b))), Pattern([2, 3], "relu")),
}
NO_PATTERNS = {
    "scaled": ([BIAS], lambda y, b: y * b),
    "added twice": ([BIAS], lambda y, b: y + b + b),
    "a literal": ([], lambda y: y + 1.0),
    "activation first": ([BIAS], lambda y, b: relu(y) + b),
    "another activation": ([], lambda y: call("exp", y)),
    "three addends": ([BIAS] * 3, lambda y, a, b, c: y + a + b + c),
    "truncated": ([BIAS], lambda y, b: rounded(y, cb.int32) + b),
    "rounded to another dtype": ([BIAS], lambda y, b: rounded(y, cb.float16) + b),
    "mixed dtypes": ([BIAS._replace(dtype=cb.float32)], lambda y, b: y + b),
}


@pytest.mark.parametrize(("extras", "epilogue", "pattern"), PATTERNS.values(), ids=PATTERNS)
def test_epilogues_that_the_libraries_know(extras, epilogue, pattern):
    assert epilogue_pattern(problem_of(conv(), X, W, *extras, epilogue=epilogue), ["relu"]) == pattern


@pytest.mark.parametrize(("extras", "epilogue"), NO_PATTERNS.values(), ids=NO_PATTERNS)
def test_other_epilogues_are_refused(extras, epilogue):
    with pytest.raises(Refused, match="the epilogue"):
        epilogue_pattern(problem_of(conv(), X, W, *extras, epilogue=epilogue), ["relu"])


@pytest.mark.parametrize("position", range(3))
def test_cudnn_gets_no_misaligned_operand(position):
    """Its fused engines accept a misaligned bias, and then fault."""
    inputs = [X, W, BIAS]
    inputs[position] = inputs[position]._replace(align=8)
    with pytest.raises(Refused, match="not aligned to 16 bytes"):
        graphs.graph_of(problem_of(conv(), *inputs, epilogue=lambda y, b: y + b))


@pytest.mark.parametrize("other", [BIAS, rows(4, 64, 1, 1)], ids=["a channel", "a sample"])
def test_cudnn_gets_no_second_bias(other):
    with pytest.raises(Refused, match="can fault on an addend that is broadcast"):
        graphs.graph_of(problem_of(conv(), X, W, BIAS, other, epilogue=lambda y, b, c: y + b + c))


def test_cudnn_gets_no_stride_beyond_32_bits():
    with pytest.raises(Refused, match="32 bits"):
        graphs.graph_of(problem_of(conv(stride=2**32), X, W))


@pytest.fixture
def offered(described, monkeypatch):  # noqa: F811
    """The engines that would be built for a problem."""
    monkeypatch.setattr(handle, "handle_for", lambda ordinal: described)

    def offered(problem, thorough=True):
        task = Task(problem, get_context(0), None, thorough)
        graph = graphs.graph_of(problem)
        by_name = {f"cuDNN {engine.name}": engine for engine in graph.finalize(described).engines()}
        return [by_name[each.name] for each in engines.candidates(task, graph) if each.save_engine]

    return offered


PROBLEMS = {
    **{name: problem_of(conv(), X, W, *case[0], epilogue=case[1]) for name, case in PATTERNS.items()},
    **{
        name: problem_of(conv(), X, W, BIAS, epilogue=lambda y, b, name=name: call(name, y + b))
        for name in graphs._ACTIVATIONS
    },
    "1d": problem_of(conv(1), image(4, 32, 50), image(64, 32, 3), rows(64, 1), epilogue=lambda y, b: y + b),
    "3d": problem_of(conv(3), image(2, 16, 6, 7, 8), image(32, 16, 3, 3, 3)),
    "depthwise": problem_of(conv(groups=32), X, image(32, 1, 3, 3)),
    "contiguous": problem_of(conv(), rows(*X.shape), rows(*W.shape)),
    "one pixel": problem_of(conv(padding=0), image(4, 32, 1, 1), image(64, 32, 1, 1)),
}
COMPILED_ONLY = {"activation", "silu", "gelu", "gelu_tanh"}  # Such engines need a driver even to be listed.


@pytest.mark.parametrize("name", PROBLEMS)
def test_cudnn_accepts_our_graphs(offered, name):
    problem = PROBLEMS[name]
    assert graphs.graph_of(problem).finalize(None).signature.operands == (
        *range(1, len(problem.operands) + 1),
    )
    assert name in COMPILED_ONLY or offered(problem)


@pytest.mark.parametrize("name", sorted(PROBLEMS.keys() - COMPILED_ONLY))
def test_a_graph_that_is_rebuilt_from_plain_data_gets_the_same_engines(described, name):  # noqa: F811
    graph = graphs.graph_of(PROBLEMS[name])
    text = json.dumps(to_json(description_of(graph), GraphDescription))
    read = from_json(json.loads(text), GraphDescription, "graph")
    rebuilt = OperationGraph(rebuild(read.descriptors, read.operations), read.signature, described)
    original = graph.finalize(described)
    assert rebuilt.signature == original.signature
    assert [each.name for each in rebuilt.engines()] == [each.name for each in original.engines()]


@pytest.mark.parametrize("thorough", [False, True])
@pytest.mark.parametrize("tf32", [False, True])
def test_only_tf32_admits_tensor_cores_to_float32(offered, tf32, thorough):
    x, w = (spec._replace(dtype=cb.float32) for spec in (X, W))
    found = offered(problem_of(conv(), x, w, tf32=tf32), thorough)
    assert any("tensor_core" in engine.notes for engine in found) == ("tensor_core" in found[0].notes) == tf32


@pytest.mark.parametrize("size", [3, 1])
def test_repacking_a_grey_image_does_not_go_round_in_circles(monkeypatch, restart, size):
    """One channel is channels-last already, yet gives a contiguous result. Repacking needs cuDNN."""

    def no_engines(task, graph, **_):
        raise Refused("no engines")

    require = libraries.require
    monkeypatch.setattr(libraries, "require", lambda name, gpu: name == libraries.CUDNN or require(name, gpu))
    monkeypatch.setattr(engines, "candidates", no_engines)
    x, w = random(2, 1, 6, 6), random(4, 1, size, size)
    np.testing.assert_allclose(cb.conv2d(x, w).numpy(), cb.conv2d(x.numpy(), w.numpy()), atol=1e-5)
    assert "leads back" in verdicts(cb.conv2d, x, w)["repacked"].refused


@pytest.mark.emulator
def test_the_warning_of_a_missing_library_points_at_the_caller(restart):
    libraries._start.cache_clear()
    with pytest.warns(UserWarning, match="cobia runs without cuBLASLt") as caught:
        cb.matmul(random(2, 2), random(2, 2))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.emulator
@pytest.mark.parametrize(("free", "attempts"), [(1 << 20, 2), (1 << 30, 1)])
def test_a_library_that_found_the_gpu_full_is_tried_again(free, attempts, monkeypatch):
    start = mock.Mock(side_effect=[CudaError("CUBLAS_STATUS_NOT_INITIALIZED"), None])
    monkeypatch.setattr("cobia.cuda.libraries.cublaslt.api.handle_for", start)
    libraries._start.cache_clear()
    try:
        with emulator.limit_memory(free):
            assert libraries.status(libraries.CUBLASLT, get_context(0)).fault
        assert bool(libraries.status(libraries.CUBLASLT, get_context(0)).fault) == (attempts == 1)
    finally:
        libraries._start.cache_clear()
    assert start.call_count == attempts


def floats(*specs):
    return [spec._replace(dtype=cb.float32) for spec in specs]


A, B = rows(256, 512), rows(384, 512).permute((1, 0))
ORDINARY = {
    "conv": ("cuDNN", PROBLEMS["none"]),
    "conv, float32": ("cuDNN", problem_of(conv(), *floats(X, W))),
    "conv, bias": ("cuDNN", PROBLEMS["bias"]),
    "conv, bias, residual, relu": ("cuDNN", PROBLEMS["block"]),
    "matmul": ("cuBLASLt", problem_of(Matmul(), A, B)),
    "matmul, float32": ("cuBLASLt", problem_of(Matmul(), *floats(A, B))),
    "matmul, bias": ("cuBLASLt", problem_of(Matmul(), A, B, rows(384), epilogue=lambda y, b: y + b)),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("library", "problem"), ORDINARY.values(), ids=ORDINARY)
def test_a_library_works_and_its_winner_reloads(library, problem, restart, races, monkeypatch):
    # Only the library and the kernel that checks it take part, which keeps compilation short.
    everyone, run = tuner.providers, race.run

    def providers(*args):
        return [*filter(families.LIBRARY_OF.get, everyone(*args)), everyone(*args)[-1]]

    monkeypatch.setattr(tuner, "providers", providers)
    monkeypatch.setattr(engines, "_MOST_COMPILED", 1)

    def run_without_our_kernel_winning(entries, *args, **kwargs):
        run(entries, *args, **kwargs)
        entries[-1].seconds = None

    monkeypatch.setattr(race, "run", run_without_our_kernel_winning)
    backend = backend_for(CUDA)
    assert backend.plan(problem).name.startswith(library)
    table = backend.explain(problem._replace(options=problem.options._replace(tune=True)))
    (winner,) = (verdict for verdict in table if verdict.chosen)
    assert winner.name.startswith(library) and winner.seconds and not winner.refused, table

    restart()
    monkeypatch.setattr(tuner._Search, "_first_that_works", lambda self: pytest.fail("it did not reload"))
    plan = backend.plan(problem)
    assert plan.name == winner.name and len(races) == 1
    assert backend.time(plan, problem) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["conv", "matmul"])
def test_tf32_reaches_the_tensor_cores(form, restart):
    x = cb.asarray(np.full((8, 16, 16, 128), 1 + 2**-12, np.float32), device="cuda")
    w = cb.asarray(np.eye(128, dtype=np.float32), device="cuda")

    def result():
        if form == "matmul":
            return cb.matmul(x, w).numpy()
        return cb.conv2d(x.permute(0, 3, 1, 2), w.reshape(128, 128, 1, 1)).numpy()

    assert (result() == 1 + 2**-12).all()
    with cb.options(tf32=True):
        assert (result() == 1).all()


def test_uneven_padding_is_kept_from_cudnns_backward_engines():
    """They accept it, and give wrong values."""
    geometry = Geometry((1, 1), (0, 1), (1, 2), (1, 1), 1)
    x, w = dense((2, 8, 5, 6), cb.float32, "cuda"), dense((8, 8, 2, 4), cb.float32, "cuda")
    for op, inputs, out in [
        (ConvBackwardData(geometry, (5, 6)), (x, w), x),
        (ConvBackwardFilter(geometry, (2, 4)), (x, x), w),
    ]:
        with pytest.raises(Refused, match="uneven"):
            graphs.graph_of(Problem(op, inputs, (out,), Options()))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [cb.float16, cb.bfloat16], ids=str)
def test_sums_in_16_bits_are_an_option(dtype):
    rng = np.random.default_rng(0)
    a, b = (cb.asarray(rng.standard_normal(shape), dtype, "cuda") for shape in [(64, 2048), (2048, 64)])
    exact = a.to(cb.float64).numpy() @ b.to(cb.float64).numpy()
    with cb.options(sum_in_16_bits=True):
        product = (a @ b).to(cb.float64).numpy()
        ((_, verdicts),) = cb.explain(cb.matmul, a, b).ops
    assert any(verdict.chosen and verdict.name.startswith("cuBLASLt") for verdict in verdicts)
    assert np.linalg.norm(product - exact) < 2e-2 * np.linalg.norm(exact)


@pytest.mark.parametrize("by_rows", list(itertools.product([True, False], repeat=2)), ids=str)
@pytest.mark.parametrize("sizes", [(9, 16, 11), (16, 13, 8), (11, 9, 10)], ids=str)
def test_a_product_of_odd_sizes_can_be_padded(monkeypatch, sizes, by_rows):
    monkeypatch.setattr(products, "_WORTH_PADDING", 1)
    monkeypatch.setattr(products, "cublaslt", lambda task: iter(()))
    monkeypatch.setattr(libraries, "require", lambda *_: None)
    m, k, n = sizes
    a, b = (
        random(rows, columns, dtype=cb.float16) if upright else random(columns, rows, dtype=cb.float16).T
        for rows, columns, upright in ((m, k, by_rows[0]), (k, n, by_rows[1]))
    )
    bias = random(n, dtype=cb.float16)

    def check():
        exact = a.double().numpy() @ b.double().numpy() + bias.double().numpy()
        np.testing.assert_allclose(cb.addmm(bias, a, b).numpy(), exact, atol=2e-2)

    on_every_candidate("cuda", check)
    names = [name for name in verdicts(cb.addmm, bias, a, b) if name.startswith("padded")]
    assert len(names) == (sizes != (16, 13, 8) or by_rows != (False, True))  # Those rows are whole already.
