"""Whole layers through cuDNN on a real GPU, and through a stand-in for it on the emulator."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import prod

import numpy as np
import pytest
import torch

import cobia as cb
from cobia.core import dispatch, host
from cobia.core.backend import backend_for
from cobia.core.device import CPU
from cobia.core.errors import CudaError
from cobia.core.layout import dense
from cobia.core.trees import flatten
from cobia.cuda import libraries
from cobia.cuda.libraries.rnn import RnnLayer
from cobia.cuda.ops.recurrent import library
from cobia.driver import memory
from cobia.driver.context import get_context
from cobia.ops.recurrence import GATES
from tests.ops.candidates import on_every_candidate
from tests.ops.test_recurrent import Net, Trial

WIDE = Net(steps=24, batch=16, inputs=512, hidden=512, dtype=cb.float16)
NETS = [
    WIDE,
    replace(WIDE, cell="tanh", hx=False),
    replace(WIDE, cell="gru", inputs=128, hidden=256),
    replace(WIDE, inputs=128, hidden=256, both=True, dtype=cb.bfloat16),
    Net(steps=24, batch=1, inputs=256, hidden=256),
    Net(steps=24, batch=1, inputs=128, hidden=128),
    Net(layers=2, both=True, batch_first=True),
    Net(projection=5, both=True, bias=False, dtype=cb.float64),
    Net("gru", hidden=5, both=True, dtype=cb.float16),
    Net("relu", hidden=36, batch=None, bias=False),
]


@pytest.fixture(autouse=True)
def without_our_persistent_kernels():
    with cb.options(exclude="persistent"):
        yield


def verdicts(function, *operands):
    """Of every candidate for a whole layer."""
    ops = cb.explain(function, *operands).ops
    return [each for title, found in ops if title.startswith("RecurrentLayer") for each in found]


@pytest.mark.gpu
@pytest.mark.parametrize("net", NETS, ids=str)
def test_every_candidate_agrees_with_pytorch(net):
    on_every_candidate("cuda", Trial(net, "cuda").check)


@pytest.mark.gpu
def test_a_wide_float16_lstm_persists_in_both_passes():
    trial = Trial(WIDE, "cuda")
    for function, passes in (WIDE, 1), (trial.both_ways, 2):
        found = verdicts(function, *trial.operands)
        assert [each.name for each in found if each.chosen] == ["cuDNN persist_static"] * passes, found
        assert not any(each.refused for each in found), found


@pytest.mark.gpu
@pytest.mark.parametrize("net", [WIDE, NETS[6]], ids=str)
def test_replays_and_pullbacks_repeat_exactly(net):
    trial = Trial(net, "cuda")
    trial.check(cb.compile)
    compiled = cb.compile(trial.both_ways)
    _, pullback = cb.vjp(lambda *primals: flatten(net(*primals))[0], *trial.operands)
    for function in (lambda: pullback(trial.seeds)), (lambda: compiled(*trial.operands)):
        first, *others = ([each.numpy() for each in flatten(function())[0]] for _ in range(3))
        for other in others:
            assert all(map(np.array_equal, first, other))


class StandIn:
    """What `cudnn.rnn.Network` does, by PyTorch on the emulator's memory, and with no persistence."""

    workspace = 100

    def __init__(self, rnn, device):
        steps, batch, inputs, hidden, width, directions = rnn.sizes
        self.cell, self.dtype, self.algorithm = rnn.cell, getattr(cb, rnn.dtype), rnn.algorithm
        self.has_cell = rnn.cell == "lstm"
        self.x, self.y = (steps, batch, inputs), (steps, batch, directions * width)
        self.states = [(directions, batch, hidden)] * (1 + self.has_cell)
        self.module = Net(rnn.cell, inputs=inputs, hidden=hidden, both=directions == 2).module()
        self.count = sum(each.numel() for each in self.module.parameters())
        self.weight_space, self.reserve = 8 * self.count, 8 * prod(self.x) * rnn.training

    def offset(self, direction, gate, *, bias):
        side, gate = divmod(gate, GATES[self.cell])
        weights, position = list(self.module.parameters()), 4 * direction + 2 * bias + side
        size = weights[position].numel() // GATES[self.cell]
        return 8 * (sum(each.numel() for each in weights[:position]) + gate * size)

    def at(self, address, shape):
        return torch.from_numpy(host.array_at(address, dense(shape, self.dtype, CPU)))

    def results(self, x, weights, first):
        if self.algorithm != library.STANDARD:
            raise CudaError("not supported")
        torch.nn.utils.vector_to_parameters(self.at(weights, (self.count,)).clone(), self.module.parameters())
        x, *states = primals = [each.clone().requires_grad_() for each in self.sequence(x, self.x, first)]
        return primals, flatten(self.module(x, tuple(states) if self.has_cell else states[0]))[0]

    def sequence(self, address, shape, states):
        return [self.at(address, shape), *map(self.at, states, self.states)]

    def forward(self, stream, x, weights, first, y, last, workspace, reserve=0):
        for out, result in zip(
            self.sequence(y, self.y, last), self.results(x, weights, first)[1], strict=True
        ):
            out.copy_(result.detach())
        if self.reserve:
            self.at(reserve, self.x).copy_(self.at(x, self.x))

    def backward_data(self, stream, weights, first, y, d_y, d_last, d_x, d_first, workspace, reserve):
        primals, results = self.results(reserve, weights, first)
        self.module.zero_grad()
        torch.autograd.backward(results, self.sequence(d_y, self.y, d_last))
        for out, primal in zip(self.sequence(d_x, self.x, d_first), primals, strict=True):
            out.copy_(primal.grad)
        self.at(reserve, self.x).fill_(np.nan)

    def add_weight_gradients(self, stream, x, h0, y, d_weights, workspace, reserve):
        self.at(d_weights, (self.count,)).add_(torch.cat([w.grad.ravel() for w in self.module.parameters()]))


@pytest.mark.gpu
def test_one_thread_captures_while_another_calls():
    """cuDNN runs a layer on streams that belong to its handle, and those join a capture."""
    x, *matrices = (cb.randn(shape, device="cuda") for shape in [(12, 6, 8), (28, 8), (28, 7)])

    def gradient(x):
        y, pullback = cb.vjp(
            lambda w: cb.lstm(x, {"weight_ih_l0": matrices[0], "weight_hh_l0": w})[0], matrices[1]
        )
        return pullback(y)[0]

    def capturing():
        with cb.options(tune=False):
            return [cb.compile(gradient)(x) for _ in range(40)]

    wanted, results = gradient(x).numpy(), []
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(capturing)
        while not job.done():
            results.append(gradient(x))
    for result in results + job.result():
        np.testing.assert_allclose(result.numpy(), wanted, rtol=0, atol=1e-4 * abs(wanted).max())


@pytest.fixture
def stand_in(monkeypatch):
    status = libraries.status
    works = {libraries.CUDNN: libraries._Status("stand-in")}
    monkeypatch.setattr(libraries, "status", lambda name, context: works.get(name) or status(name, context))
    monkeypatch.setattr(RnnLayer, "network", lambda rnn, device: StandIn(rnn, device))
    monkeypatch.setattr(library, "_may_persist", lambda *_: True)
    library.find_terms.cache_clear()
    yield
    library.find_terms.cache_clear()
    dispatch.clear_plans()


@pytest.mark.emulator
@pytest.mark.parametrize("net", [Net(both=True), Net("gru", bias=False)], ids=str)
def test_whole_layers_through_a_stand_in(stand_in, net):
    trial = Trial(replace(net, dtype=cb.float64), "cuda")
    on_every_candidate("cuda", trial.check)
    _, pullback = cb.vjp(lambda *primals: flatten(net(*primals))[0], *trial.operands)
    for _ in range(2):
        trial.compare(pullback(trial.seeds), trial.gradients)
    chosen = [each.name for each in verdicts(trial.both_ways, *trial.operands) if each.chosen]
    assert chosen == ["cuDNN standard"] * 2


@pytest.mark.emulator
def test_frozen_weights_are_laid_out_once(stand_in, monkeypatch):
    trial = Trial(Net("gru", bias=False, dtype=cb.float64), "cuda")
    x, weights, states = trial.operands
    with cb.options(tune=False):
        frozen = cb.compile(lambda x: trial.net(x, weights, states), freeze=True)
        # A graph cannot hold the stand-in.
        monkeypatch.setattr(backend_for(x.device), "capture", lambda work: work)
        frozen(x)
        for each in weights.values():  # NaN, by a write that cobia does not see.
            memory.fill(get_context(0), each.address, 0xFF, each.spec.nbytes, each.buffer.stream)
        trial.compare(frozen(x), trial.results)
