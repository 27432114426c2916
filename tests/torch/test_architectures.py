"""Whole models match eager PyTorch, with no op left to it and no break in the graph."""

from functools import partial

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.torch.architectures import ARCHITECTURES
from tests.torch.tools import assert_matches_eager, perturbed, strict

LAYER_DROP = ("bart", "wav2vec2", "whisper")  # In some releases they branch on a random number as they train.


def build(name, device):
    model, *inputs = ARCHITECTURES[name]()
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device).requires_grad_(x.requires_grad), inputs
    )
    return perturbed(model).to(device), args, kwargs


@pytest.fixture(autouse=True)
def allow_rnn():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.sampled("cpu", 2)
def test_training(name, device):
    model, args, kwargs = build(name, device)
    if name in LAYER_DROP:
        kinds = assert_matches_eager(model.train(), *args, compile=partial(strict, fullgraph=False), **kwargs)
        assert "backward" in kinds
    else:
        assert assert_matches_eager(model.train(), *args, **kwargs) == ["forward", "backward"]


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.sampled("cpu", 2)
def test_frozen_inference(name, device):
    model, args, kwargs = build(name, device)
    with torch.no_grad():
        kinds = assert_matches_eager(model.eval(), *args, compile=partial(strict, freeze=True), **kwargs)
    assert kinds == ["inference"]
