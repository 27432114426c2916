"""`cobia.torch.export`. With no GPU, the function that it would trace is compiled for the CPU instead."""

import copy

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import cobia as cb
import cobia.torch
from cobia.bench.zoo import models
from cobia.core import trees
from cobia.torch.exporter import example_of


@pytest.fixture
def exported(device, tmp_path):
    """Gives what stands for the module. Its `steps` lists the ops that it was compiled to."""

    def export(module, *args, **kwargs):
        with torch.no_grad():
            example = example_of(module, args, kwargs)
        compiled = cb.compile(example.function, freeze=True)
        named = lambda *args, **kwargs: dict(zip(example.parameters, args, strict=False)) | kwargs  # noqa: E731

        @torch.no_grad()
        def call(*args, **kwargs):
            return program(*args, **kwargs) if device == "cuda" else compiled(named(*args, **kwargs))

        if device == "cuda":
            cobia.torch.export(module, named(*args, **kwargs) if kwargs else args, tmp_path / "module.cobia")
            program = cb.load_exported(tmp_path / "module.cobia")
        call.steps = lambda: [step.op for step in compiled.explain(example.arguments).steps]
        return call

    return export


def assert_close(found, expected):
    found, expected = (
        [x for x in trees.flatten(each)[0] if torch.is_tensor(x)] for each in (found, expected)
    )
    assert expected
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * float(theirs.abs().max()))


@pytest.mark.parametrize("name", ["resnet", "bert", "gpt2", "hifigan"])
def test_a_model_of_the_zoo(exported, device, name):
    module, *call = getattr(models, name)(2, False, True)
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), call)
    module.eval().to(device)
    found = exported(module, *args, **kwargs)(*args, **kwargs)
    with torch.no_grad():
        assert_close(found, module(*args, **kwargs))


class Module(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            (self.register_buffer if torch.is_tensor(member) else self.add_module)(name, member)

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    "layer",
    [lambda: nn.LSTM(8, 16), lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)],
    ids=["lstm", "transformer"],
)
def test_a_layer_of_pytorchs(exported, device, layer):
    module, x = layer().eval().to(device), torch.randn(3, 5, 8, device=device)
    assert_close(exported(module, x)(x), pytree.tree_map(torch.detach, module(x)))


def test_idioms_that_were_written_by_hand_are_whole(exported, device):
    def forward(self, x):
        wide = x.to(torch.float32)
        x = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return torch.softmax(torch.einsum("bqd,bkd->bqk", x, x) / 8**0.5, -1) @ x

    x = torch.randn(2, 5, 8, device=device)
    call = exported(Module(forward), x)
    assert_close(call(x), forward(None, x))
    assert len(steps := call.steps()) == 2 and "attention" in steps[1].lower(), steps


def test_buffers_that_are_written_are_state(exported, device):
    def forward(self, x):
        self.cache.index_copy_(0, self.position, self.norm(x).sum(0, keepdim=True) + x[:1])
        self.position += 1
        return self.cache.sum(0) + self.norm.running_mean

    state = {"cache": torch.zeros(4, 3), "position": torch.zeros(1, dtype=torch.long)}
    module = Module(forward, norm=nn.BatchNorm1d(3), **state).to(device).requires_grad_(False)
    twin, inputs = copy.deepcopy(module), torch.randn(3, 6, 3, device=device)
    call = exported(module, inputs[0])
    assert not module.position
    assert_close([call(x) for x in inputs], [twin(x) for x in inputs])


def test_a_buffer_with_two_names_is_one(exported, device):
    total, x = torch.zeros(3, device=device), torch.ones(3, device=device)
    call = exported(Module(lambda self, x: self.first.add_(x) + self.second, first=total, second=total), x)
    assert_close([call(x), call(x)], [2 * x, 4 * x])


@torch.library.custom_op("test_export::softmax", mutates_args=())
def no_softmax(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x * 2


no_softmax.register_fake(lambda x, dim: torch.empty_like(x))


def test_a_custom_op_is_no_part_of_an_idiom(exported, device):
    with pytest.raises(cb.Error, match=r"test_export\.softmax\S* would be left to PyTorch"):
        exported(Module(lambda _, x: no_softmax(x @ x.mT, -1) @ x), torch.ones(2, 4, 8, device=device))


def test_an_attribute_that_is_replaced_is_no_state(exported, device):
    def accumulate(self, x):
        self.sums[0] = self.sums[0] + x
        return self.sums[0]

    def remember(self, x):
        self.sums[0] = x * 2
        return self.sums[0] + self.one

    x, module = torch.ones(3, device=device), Module(accumulate)
    module.sums, module.one = [torch.zeros_like(x)], torch.ones_like(x)
    with pytest.raises(cb.Error, match=r"reads sums\[0\] and then replaces it"):
        exported(module, x)
    module.function = remember
    assert_close(exported(module, x)(x), x * 3)


def test_assertions_and_regions_with_gradients(exported, device):
    def forward(self, x):
        with torch.enable_grad():
            return self.linear(nn.functional.one_hot(x, 4).float())

    module, x = Module(forward, linear=nn.Linear(4, 2)).to(device), torch.tensor([0, 3], device=device)
    assert_close(exported(module, x)(x), module(x).detach())


def test_dropout_draws_anew(exported, device):
    x = torch.ones(2000, device=device)
    call = exported(Module(lambda self, x: (self.drop(x), self.drop(x)), drop=nn.Dropout(0.5)), x)
    masks = [*call(x), *call(x)]
    assert all(0.9 < mask.mean() < 1.1 for mask in masks) and len({str(x.tolist()) for x in masks}) == 4


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda _, x: torch.fft.fft(x).real, r"aten\._fft_r2c\S* would be left to PyTorch"),
        (lambda _, x: x.numpy(), r"torch\.export refuses the module"),
        (lambda _, x: x.nonzero(), r"a size or a branch depends on data.*aten\.nonzero"),
        (lambda _, x: x * x.sum().item(), r"depends on data.*aten\.item"),
        (lambda _, x: x if x.sum() > 0 else -x, "a size or a branch depends on data"),
    ],
)
def test_what_cannot_be_exported(exported, device, function, words):
    with pytest.raises(cb.Error, match=words):
        exported(Module(function), torch.randn(4, device=device))


def test_a_module_on_the_cpu_is_refused(tmp_path):
    with pytest.raises(cb.Error, match="the input 'input' is on the CPU, and the CPU backend cannot"):
        cobia.torch.export(nn.Linear(2, 2), torch.randn(2), tmp_path / "module.cobia")
    with pytest.raises(cb.Error, match=r"is exported by `cobia\.torch\.export`"):
        cb.export(nn.Linear(2, 2), torch.randn(2), tmp_path / "module.cobia")
