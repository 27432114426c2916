"""The public graph builder. With no GPU the real cuDNN builds the plans, and only launches are left out."""

import runpy

import numpy as np
import pytest

import cobia as cb
from cobia import cudnn
from cobia.core.errors import ArgumentError, FileFormatError
from cobia.cudnn.plan import ExecutionPlan
from tests.conftest import ROOT
from tests.cudnn.samples import gpu, sample
from tests.cudnn.test_graph import described  # noqa: F401

X, W, B, Y = (4, 16, 9, 10), (32, 16, 1, 1), (1, 32, 1, 1), (4, 32, 9, 10)
WINDOW = {"stride": (1, 1), "before": (0, 0), "after": (0, 0), "dilation": (1, 1)}


@pytest.fixture
def launches(run, request, monkeypatch):
    """The addresses of each launch in a dry run."""
    addresses = []
    if not run.real:
        request.getfixturevalue("described")
        monkeypatch.setattr(ExecutionPlan, "execute", lambda _, pointers, *rest: addresses.append(pointers))
    return addresses


def images(*arrays):
    return [gpu(array, cb.float16, last=True) for array in arrays]


def conv_bias_relu(x, w, b):
    graph = cudnn.Graph()
    x, w = graph.input(x), graph.input(w)
    y, b = graph.output((x.shape[0], *Y[1:])), graph.input(b)
    graph.pointwise(
        "relu_fwd", graph.pointwise("add", graph.convolution(x, w, **WINDOW, shape=y.shape), b), out=y
    )
    return graph


def test_a_plan_runs_from_the_default_an_engine_or_its_text(run, launches):
    x, w, b = sample(X, W, B)
    arrays, wanted = images(x, w, b), cb.relu(cb.conv2d(x, w) + b)
    graph = conv_bias_relu(*arrays)
    plan, engine = graph.build(run.handle), graph.engines(run.handle, without=["nondeterministic"])[0]
    for each in (plan, graph.build(run.handle, engine), graph.build(run.handle, plan.serialize())):
        run.check(y := each(*arrays), wanted)
        assert y.spec.is_channels_last
    (out,) = images(0 * wanted)
    assert plan(*arrays, out=out) is out
    run.check(out, wanted)
    assert run.real or launches[-1] == [each.address for each in (*arrays[:2], out, arrays[2])]


def test_what_does_not_fit_the_graph_is_refused(run, launches):
    x, w, b = images(*sample(X, W, B))
    plan = conv_bias_relu(x, w, b).build(run.handle)
    for arrays, message in [
        ((x, w), "3 inputs and 1 outputs, but got 2"),
        ((x[:2], w, b), "input 0 must have shape"),
        ((gpu(x.numpy(), cb.float16), w, b), "input 0 must have the strides"),
        ((x, w, cb.empty(33, dtype=cb.float16, device="cuda")[1:].reshape(B)), "multiple of 16"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            plan(*arrays)
    with pytest.raises(FileFormatError, match="not a plan for this graph"):
        conv_bias_relu(x[:2], w, b).build(run.handle, plan.serialize())
    with pytest.raises(ArgumentError, match="it has tensor_core"):
        conv_bias_relu(x, w, b).engines(run.handle, without=["tensor_cores"])
    assert not launches


def test_a_graph_writes_all_its_outputs_and_none_of_its_inputs(recorded):
    graph = cudnn.Graph()
    x = graph.input(np.zeros(X, np.float32))
    with pytest.raises(ArgumentError, match="`output` gave"):
        graph.pointwise("exp", x, out=x)
    graph.pointwise("exp", graph.output(X))
    with pytest.raises(ArgumentError, match="an operation that writes it"):
        graph.build(recorded)


def test_the_example(run, launches):
    error = runpy.run_path(str(ROOT / "examples" / "fuse_with_cudnn.py"))["main"]()
    assert error < 1e-2 if run.real else len(launches) == 1
