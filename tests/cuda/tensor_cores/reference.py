"""A case on the GPU, against PyTorch in float64."""

import numpy as np
import torch

import cobia as cb
from tests.ops.candidates import poisoned_memory


class Torch:
    def __getattr__(self, name):
        return getattr(torch.nn.functional, name, None) or getattr(torch, name)


def as_torch(tensor):
    return torch.from_numpy(tensor.to(cb.bool if tensor.dtype is cb.bool else cb.float64).numpy())


def check(case, dtype=cb.bfloat16):
    """Each element may be off by a few roundings: of itself, and of the terms that it came from."""
    tensors = case.tensors(dtype)
    expected = case.function(Torch(), *map(as_torch, tensors))
    with poisoned_memory("cuda"):
        found = case.compiled()(*tensors)
    pairs = zip(*((each if isinstance(each, tuple) else (each,)) for each in (found, expected)), strict=True)
    for ours, exact in pairs:
        rounding = 4 * 2.0**-dtype.digits
        np.testing.assert_allclose(
            as_torch(ours), exact, rtol=rounding, atol=rounding * float(exact.square().mean().sqrt())
        )
