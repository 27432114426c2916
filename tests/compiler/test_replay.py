"""What a repeated call of a compiled function launches, captures and compiles."""

import gc

import numpy as np
import pytest

import cobia as cb
from cobia.compiler import replay
from cobia.core.plan import Executor
from cobia.driver import graphs
from tests import emulator
from tests.compiler.tools import assert_close, count, random


@pytest.fixture
def replays(monkeypatch):
    """What reaches a GPU: "graph" for a graph's launch, and "direct" or "capture" for a run of the plans."""
    log, launch, run = [], graphs.CudaGraph.launch, Executor.run

    def logged_run(self, addresses, arena, stream):
        if isinstance(stream, cb.cuda.Stream) and self.plan.name.endswith(" steps"):
            log.append("capture" if stream.is_capturing() else "direct")
        run(self, addresses, arena, stream)

    monkeypatch.setattr(graphs.CudaGraph, "launch", lambda *args: (log.append("graph"), launch(*args)))
    monkeypatch.setattr(Executor, "run", logged_run)
    return log


def test_a_steady_loop_is_one_graph_launch_a_call(replays):
    function, x = cb.compile(lambda x: cb.softmax(x, 0) * cb.cumsum(x, 0)), count("cuda")
    gc.collect()  # Garbage that was freed on the way would bring new addresses.
    for _ in range(4):
        x = function(x)
    replays.clear()
    before = emulator.counters.copy()
    for _ in range(10):
        x = function(x)
    assert replays == ["graph"] * 10
    assert emulator.counters - before in ({}, {"cuGraphLaunch": 10, "launches": 20})  # Empty on a real GPU.


@pytest.mark.parametrize("kind", ["small", "large", "written"])
def test_ever_new_addresses(replays, monkeypatch, kind):
    if kind == "large":
        monkeypatch.setattr(replay, "_SMALL", 0)
    function = cb.compile(lambda x: cb.add(x, 1, out=x if kind == "written" else None))
    inputs = [(count("cuda", 16) + n)[13:0:-3] for n in range(80)]
    results = [function(x) for x in inputs]
    assert [y.tolist() for y in results] == [[n + 14, n + 11, n + 8, n + 5, n + 2] for n in range(80)]
    assert replays[-5:] == ["graph" if kind == "small" else "direct"] * 5
    assert replays.count("capture") <= 5


def test_addresses_that_come_again_get_graphs_of_their_own(replays):
    function, layers = cb.compile(lambda x: cb.add(x, 1, out=x)), [count("cuda") for _ in range(20)]
    for _ in range(3):
        replays.clear()
        for x in layers:
            function(x)
    assert replays == ["graph"] * 20
    assert [x[0].item() for x in layers] == [3] * 20


def test_a_second_process_tunes_and_compiles_nothing(run_python, tmp_path):
    code = """
        import numpy as np, cobia as cb
        from cobia.cuda.tuning import race

        races, run = [], race.run
        race.run = lambda *args, **kwargs: (races.append(None), run(*args, **kwargs))
        x = cb.asarray(np.ones((8, 8), np.float32), device="cuda")
        print(cb.compile(lambda x: cb.relu(x @ x))(x).numpy().sum(), bool(races))
    """

    def run():
        output = run_python(code, env={"COBIA_CACHE_DIR": tmp_path}, unhurried=True).stdout.split()
        return output, {path: path.stat().st_ino for path in tmp_path.rglob("*") if path.is_file()}

    (first, files), (second, files_after) = run(), run()
    assert (first, second) == (["512.0", "True"], ["512.0", "False"])
    assert files_after == files  # Whatever is compiled or decided is written there, under a new inode.


def test_a_perceptron_trains_as_one_graph(device, replays):
    import torch

    shapes = {"w1": (16, 8), "b1": (16,), "w2": (4, 16), "b2": (4,)}
    weights = {name: random(device, *shape) * 0.3 for name, shape in shapes.items()}
    theirs = {name: torch.tensor(w.numpy()).double().requires_grad_() for name, w in weights.items()}
    x, labels = random(device, 32, 8), np.arange(32) % 4
    y = cb.asarray(np.eye(4, dtype=np.float32)[labels], device=device)

    def loss_of(w, x, y):
        logits = cb.linear(cb.relu(cb.linear(x, w["w1"], w["b1"])), w["w2"], w["b2"])
        return -cb.sum(cb.log_softmax(logits, 1) * y) / len(x)

    @cb.compile
    def step(x, y):
        loss, gradients = cb.value_and_grad(loss_of)(weights, x, y)
        for name in weights:
            weights[name] -= 0.5 * gradients[name]
        return loss

    addresses = [w.address for w in weights.values()]
    losses, expected = [step(x, y).item()], []
    replays.clear()  # The tuner launches graphs of its own.
    losses += [step(x, y).item() for _ in range(19)]
    optimizer, layers = torch.optim.SGD(theirs.values(), 0.5), torch.nn.functional
    for _ in losses:
        hidden = layers.linear(torch.tensor(x.numpy()).double(), theirs["w1"], theirs["b1"]).relu()
        loss = layers.cross_entropy(layers.linear(hidden, theirs["w2"], theirs["b2"]), torch.tensor(labels))
        expected.append(loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert_close(losses, expected, 1e-4)
    assert losses[-1] < 0.7 * losses[0]
    assert_close(weights["w1"], theirs["w1"].detach(), 1e-4)
    assert [w.address for w in weights.values()] == addresses
    assert [each for each in replays if each != "capture"] == ["graph"] * 19 * (device == "cuda")
