"""Recurrent networks against PyTorch's modules in float64: values and all gradients."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import cobia as cb
from cobia.core import dispatch
from cobia.core.trees import flatten
from cobia.driver.context import capability_of
from cobia.ops.recurrence import Layer, Recurrence
from tests.emulator import has_real_gpu
from tests.ops.candidates import on_every_candidate

# Of the largest value in an array. Each step rounds h, and each passes on the errors of those before.
TOLERANCE = {cb.float64: 1e-13, cb.float32: 1e-5, cb.float16: 4e-3, cb.bfloat16: 3e-2}


@dataclass(frozen=True)
class Net:
    cell: str = "lstm"
    steps: int = 5
    batch: int | None = 3
    inputs: int = 3
    hidden: int = 8
    layers: int = 1
    both: bool = False
    bias: bool = True
    projection: int = 0
    hx: bool = True
    lengths: tuple | None = None
    batch_first: bool = False
    dtype: object = cb.float32

    def __str__(self):
        changed = [f"{name}={value}" for name, value in vars(self).items() if value != getattr(Net, name)]
        return ",".join(changed).replace(" ", "") or "plain"

    def module(self):
        torch.manual_seed(0)
        kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(self.cell, torch.nn.RNN)
        extra = {"lstm": {"proj_size": self.projection}, "gru": {}}.get(
            self.cell, {"nonlinearity": self.cell}
        )
        shared = {"bias": self.bias, "batch_first": self.batch_first, "bidirectional": self.both}
        return kind(self.inputs, self.hidden, self.layers, **shared, **extra).to(self.torch_dtype).double()

    @property
    def torch_dtype(self):
        return getattr(torch, self.dtype.name)

    def random(self, *shape):
        return torch.randn(shape).to(self.torch_dtype).double()

    def operands(self):
        module, batch = self.module(), () if self.batch is None else (self.batch,)
        leading = (*batch, self.steps) if self.batch_first else (self.steps, *batch)
        sizes = [self.projection or self.hidden, self.hidden][: 1 + (self.cell == "lstm")]
        states = [self.random(self.layers * (1 + self.both), *batch, size) for size in sizes]
        return module, self.random(*leading, self.inputs), states if self.hx else []

    def hx_of(self, states):
        return None if not states else tuple(states) if self.cell == "lstm" else states[0]

    def __call__(self, x, weights, states, **keywords):
        keywords = {"lengths": self.lengths, "batch_first": self.batch_first, **keywords}
        if self.cell in ("tanh", "relu"):
            return cb.rnn(x, weights, self.hx_of(states), nonlinearity=self.cell, **keywords)
        return getattr(cb, self.cell)(x, weights, self.hx_of(states), **keywords)


class Trial:
    """A network's operands on a device, and PyTorch's results and gradients."""

    def __init__(self, net, device):
        self.net, self.device = net, device
        module, x, states = net.operands()
        primals = [x.requires_grad_(), *module.parameters(), *(each.requires_grad_() for each in states)]
        if net.lengths is None:
            y, finals = module(x, net.hx_of(states))
        else:
            packed = pack_padded_sequence(x, net.lengths, net.batch_first, enforce_sorted=False)
            y, finals = module(packed, net.hx_of(states))
            y, _ = pad_packed_sequence(y, net.batch_first, total_length=net.steps)
        self.results = flatten((y, finals))[0]
        seeds = [net.random(*each.shape) for each in self.results]
        self.gradients = torch.autograd.grad(self.results, primals, seeds, retain_graph=True)
        self.primals = primals
        weights = {name: self.ours(value) for name, value in module.named_parameters()}
        self.operands = self.ours(x), weights, [self.ours(each) for each in states]
        self.seeds = [self.ours(each) for each in seeds]

    def ours(self, tensor):
        return cb.asarray(tensor.detach().numpy().copy()).to(self.net.dtype).to(self.device)

    def both_ways(self, *operands):
        results, pullback = cb.vjp(lambda *primals: flatten(self.net(*primals))[0], *operands)
        return results, pullback(self.seeds)

    def compare(self, found, expected):
        for ours, theirs in zip(flatten(found)[0], expected, strict=True):
            assert (ours.shape, ours.dtype, ours.device) == (
                theirs.shape,
                self.net.dtype,
                self.seeds[0].device,
            )
            theirs = theirs.detach().numpy()
            bound = TOLERANCE[self.net.dtype] * np.abs(theirs).max(initial=0)
            np.testing.assert_allclose(ours.to(cb.float64).numpy(), theirs, rtol=0, atol=bound)

    def check(self, wrap=lambda function: function):
        self.compare(wrap(self.net)(*self.operands), self.results)
        self.compare(wrap(self.both_ways)(*self.operands), [*self.results, *self.gradients])


PADDED = Net(layers=2, both=True, lengths=(2, 5, 1))
# Each of these compiles kernels of its own.
NETS = [
    PADDED,
    Net("gru", hidden=5, batch=6, both=True, lengths=(4, 1, 3, 2, 4, 4), dtype=cb.float64),
    Net(projection=4, both=True, bias=False, lengths=(5, 1, 3), dtype=cb.float16),
    Net("relu", hidden=36, batch=None, hx=False),
    Net("gru", steps=3, batch=17, hidden=40, dtype=cb.bfloat16),
]
MORE_NETS = [
    replace(net, cell=cell)
    for cell in ("lstm", "gru", "tanh", "relu")
    for net in [
        Net(),
        Net(layers=3, both=True, batch_first=True, dtype=cb.float64),
        Net(layers=2, bias=False, hx=False, batch=None, batch_first=True),
        Net(steps=1, batch=1, hidden=1, inputs=1),
        Net(lengths=(3, 1, 4), both=True, batch_first=True, layers=2),
        Net(both=True, dtype=cb.float16),
        Net(dtype=cb.bfloat16),
    ]
] + [Net(projection=3, layers=2, both=True), Net(projection=5, bias=False, batch=None, dtype=cb.float64)]


@pytest.mark.parametrize("net", NETS, ids=str)
def test_every_candidate_agrees_with_pytorch(device, net):
    on_every_candidate(device, Trial(net, device).check)


@pytest.mark.parametrize("net", MORE_NETS, ids=str)
def test_more_networks_on_the_cpu(net):
    on_every_candidate("cpu", Trial(net, "cpu").check)


@pytest.mark.gpu
@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
@pytest.mark.parametrize("dtype", [cb.float32, cb.float16])
def test_our_kernels_on_many_blocks(cell, dtype):
    net = Net(cell, 9, 10, 16, 264, both=True, projection=72 * (cell == "lstm"), lengths=(9, *range(1, 10)))
    on_every_candidate("cuda", Trial(replace(net, dtype=dtype), "cuda").check)


def check_persistent(net, way):
    """With only the persistent kernels that go this way."""
    trial = Trial(net, "cuda")
    other = {"in clusters": "across the grid", "across the grid": "in clusters"}[way]
    with cb.options(tune=False, exclude=f"persistent {other}"):
        trial.check()
        if has_real_gpu():
            trial.check(cb.compile)
        ops = cb.explain(trial.both_ways, *trial.operands).ops
    steps = [found for title, found in ops if title.startswith("Recurrence")]
    assert [
        each.name.startswith(f"persistent {way}") for found in steps for each in found if each.chosen
    ] == [True] * 2


on_hopper = pytest.mark.skipif(has_real_gpu() and capability_of(0) != (9, 0), reason="it needs clusters")


@on_hopper
def test_persistent_blocks_that_wait_across_the_grid():
    """On the emulator that takes several launches, and the last block has few units."""
    check_persistent(Net(steps=3, batch=11, hidden=132, lengths=(3, 1, 2) * 3 + (2, 3)), "across the grid")


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    ("net", "way"),
    [
        (Net(steps=20, batch=70, hidden=408, dtype=cb.float16), "in clusters"),
        (Net(steps=20, batch=37, hidden=512), "in clusters"),
        (Net("gru", 9, 10, hidden=264, both=True, lengths=(9, *range(1, 10))), "in clusters"),
        (Net("tanh", 20, 300, hidden=200, both=True, dtype=cb.bfloat16), "in clusters"),
        (Net("gru", 20, 19, hidden=1024, dtype=cb.bfloat16), "across the grid"),
        (Net(steps=9, batch=10, hidden=776, both=True, lengths=(9, *range(1, 10))), "across the grid"),
        (Net(steps=20, batch=70, hidden=1000, dtype=cb.float16), "across the grid"),
    ],
    ids=str,
)
def test_wide_layers_persist(net, way):
    check_persistent(net, way)


def test_compiled(device):
    Trial(PADDED, device).check(cb.compile)


@pytest.mark.parametrize("padding", [1000, np.nan])
def test_each_padded_sequence_is_as_if_alone(device, padding):
    trial = Trial(PADDED, device)
    x, weights, states = trial.operands
    for row, length in enumerate(PADDED.lengths):
        x[length:, row] = trial.seeds[0][length:, row] = padding
    trial.check()
    y, finals = PADDED(x, weights, states)
    for row, length in enumerate(PADDED.lengths):
        alone = PADDED(x[:length, row], weights, [each[:, row] for each in states], lengths=[length])
        together = y[:length, row], *(each[:, row] for each in finals)
        for ours, theirs in zip(together, flatten(alone)[0], strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=0, atol=1e-6)
        assert not y[length:, row].numpy().any()


def test_lengths_may_be_an_array_that_changes_between_replays(device):
    trial = Trial(PADDED, device)
    compiled = cb.compile(lambda operands, lengths: PADDED(*operands, lengths=lengths))
    compiled(trial.operands, cb.asarray([5, 5, 5], cb.int32, device))
    trial.compare(compiled(trial.operands, cb.asarray(PADDED.lengths, cb.int32, device)), trial.results)
    trial.compare(PADDED(*trial.operands, lengths=np.array(PADDED.lengths)), trial.results)
    for wrong in (6, -1):
        with pytest.raises(cb.Error, match=f"{wrong} is out of range"):
            compiled(trial.operands, cb.asarray([2, wrong, 1], cb.int32, device))[0].numpy()


@pytest.mark.parametrize(("steps", "lengths"), [(5, (0, 0, 0)), (0, None)])
def test_with_no_steps_the_state_passes_through(device, steps, lengths):
    trial = Trial(PADDED, device)
    x, weights, states = trial.operands
    results, pullback = cb.vjp(lambda w, s: PADDED(x[:steps], w, s, lengths=lengths), weights, states)
    d_weights, d_states = pullback((trial.seeds[0][:steps], tuple(trial.seeds[1:])))
    assert results[0].shape == (steps, 3, 16)
    assert not any(each.numpy().any() for each in (results[0], *d_weights.values()))
    for ours, theirs in zip([*results[1], *d_states], [*states, *trial.seeds[1:]], strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


def test_an_empty_batch(device):
    Trial(Net(batch=0, both=True), device).check()


def test_strided_operands(device):
    trial = Trial(PADDED, device)

    def spread(tensor):
        wider = cb.zeros((*tensor.shape[::-1], 2), device=device)[..., 1].T
        return wider.copy_(tensor)

    x, weights, states = trial.operands
    trial.operands = (
        spread(x),
        {name: spread(each) for name, each in weights.items()},
        list(map(spread, states)),
    )
    trial.seeds = list(map(spread, trial.seeds))
    trial.check()


def test_operands_that_the_compiler_has_laid_out_anew(device):
    op = Recurrence(Layer("relu", 3, 36, 0, 1, bias=True), lengths=False)
    cb.manual_seed(0)
    shapes = (5, 2, 1, 36), (1, 36, 36), (1, 36), (1, 2, 36)
    inputs = [cb.randn(shape[::-1], device=device).T for shape in shapes]
    expected = dispatch.apply_all(op, [each.contiguous() for each in inputs])
    for ours, theirs in zip(dispatch.apply_all(op, inputs), expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6 * np.abs(theirs.numpy()).max())


def test_the_gradient_of_one_result_by_one_weight(device):
    trial = Trial(PADDED, device)
    x, weights, states = trial.operands
    total = cb.value_and_grad(lambda w: cb.sum(PADDED(x, weights | {"weight_hh_l0": w}, states)[1][1]))
    expected = torch.autograd.grad(trial.results[2].sum(), trial.primals[2])
    trial.compare(total(weights["weight_hh_l0"])[1], expected)


def test_dropout_comes_between_layers():
    net = Net("gru", layers=2, hx=False)
    x, weights, _ = Trial(net, "cpu").operands
    first, second = ({k[:-1] + "0": v for k, v in weights.items() if k.endswith(depth)} for depth in "01")
    cb.manual_seed(3)
    found = cb.gru(x, weights, dropout=0.5)[0].numpy()
    cb.manual_seed(3)
    np.testing.assert_array_equal(found, cb.gru(cb.dropout(cb.gru(x, first)[0], 0.5), second)[0].numpy())
    assert not np.allclose(found, cb.gru(x, weights)[0].numpy())


def test_numpy_in_gives_numpy_out():
    module, x, _ = Net().operands()
    y, (h, c) = cb.lstm(x.numpy(), {name: value.numpy() for name, value in module.state_dict().items()})
    assert all(type(each) is np.ndarray for each in (y, h, c))
    np.testing.assert_allclose(y, module(x)[0].detach(), atol=1e-14)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "keywords", "message"),
    [
        ({"weight_hh_l0": None}, {}, "weights has no 'weight_hh_l0'"),
        ({"bias_hh_l1_reverse": None}, {}, "weights has no 'bias_hh_l1_reverse'"),
        ({"weight_ih_l2": zeros(32, 16)}, {}, "weights has no 'weight_hh_l2'"),
        ({"weight_ih_l7": zeros(32, 16)}, {}, "['weight_ih_l7'], which are no part of its 2 layer"),
        ({"head.weight": zeros(1)}, {}, "['head.weight'], which are no part"),
        ({"weight_ih_l1": zeros(32, 8)}, {}, "weight_ih_l1 must have shape (32, 16)"),
        ({"weight_hh_l0": zeros(32)}, {}, "weight_hh_l0 must be a matrix"),
        ({"bias_ih_l0": [0.0]}, {}, "bias_ih_l0 must be an array"),
        ({"bias_ih_l0": zeros(32, dtype=np.float64)}, {}, "bias_ih_l0 is float64"),
        ({}, {"weights": []}, "weights must map names to arrays"),
        ({}, {"input": zeros(5, 3, 4)}, "weight_ih_l0 must have shape (32, 4), for 4 input features"),
        ({}, {"input": zeros(3)}, "input must have 3 dimensions"),
        ({}, {"input": zeros(5, 3, 3, dtype=np.int32)}, "floating-point"),
        ({}, {"hx": zeros(4, 3, 8)}, "hx must be a pair"),
        ({}, {"hx": (zeros(4, 3, 8), zeros(2, 3, 8))}, "c_0 must have shape (4, 3, 8)"),
        ({}, {"lengths": [1, 2]}, "one entry for each of 3 sequences"),
        ({}, {"lengths": [1, 2, 6]}, "between 0 and the input's 5 steps, got 6"),
        ({}, {"lengths": np.array([1, -2, 3])}, "got -2"),
        ({}, {"lengths": zeros(3)}, "lengths must be integers"),
        ({}, {"dropout": 1.5}, "dropout must be between 0 and 1"),
    ],
)
def test_bad_arguments(changes, keywords, message):
    weights = {name: value.float().numpy() for name, value in PADDED.module().state_dict().items()} | changes
    weights = {name: value for name, value in weights.items() if value is not None}
    with pytest.raises(cb.Error, match=f"lstm: .*{re.escape(message)}"):
        cb.lstm(**{"input": zeros(5, 3, 3), "weights": weights, **keywords})


def test_an_unknown_nonlinearity():
    with pytest.raises(cb.Error, match="nonlinearity must be"):
        cb.rnn(zeros(1, 1), {}, nonlinearity="gelu")
