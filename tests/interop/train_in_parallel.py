"""For torchrun: train with cobia's ops, with PyTorch's, and with those compiled, each on its own data."""

import copy
import json
import sys
from pathlib import Path

import torch
from torch import distributed, nn

import cobia as cb
from tests import emulator
from tests.torch.tools import assert_same_state, programs_run, strict


class Network(nn.Module):
    def __init__(self, f):
        super().__init__()
        torch.manual_seed(0)
        self.f, self.conv, self.head = f, nn.Conv2d(2, 4, 3), nn.Linear(4 * 2 * 2, 3)

    def forward(self, x, labels):
        f = self.f
        y = f.max_pool2d(f.relu(f.conv2d(x, self.conv.weight, self.conv.bias)), 2)
        return f.cross_entropy(f.linear(y.flatten(1), self.head.weight, self.head.bias), labels)


def train(f, device, steps):
    network = nn.parallel.DistributedDataParallel(Network(f).to(device, torch.float64))
    optimiser = torch.optim.SGD(network.parameters(), 0.2)
    torch.manual_seed(1 + distributed.get_rank())
    for _ in range(steps):
        optimiser.zero_grad()
        network(
            torch.randn(8, 2, 6, 6).to(device, torch.float64), torch.randint(3, (8,)).to(device)
        ).backward()
        optimiser.step()
    return nn.utils.parameters_to_vector(network.parameters()).tolist()


class Wide(nn.Sequential):
    def forward(self, x):  # Dynamo starts only at code that is not PyTorch's own.
        return self[1](self[0](x).tanh())


def compare_compiled(device):
    """Each layer fills a bucket, at which Dynamo cuts its graph. Gives the programs that cobia ran."""
    torch.manual_seed(0)
    models = [Wide(nn.Linear(600, 600), nn.Linear(600, 600, bias=False)).to(device)]
    models.append(copy.deepcopy(models[0]))
    compiled, eager = (nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1) for model in models)
    compiled = strict(compiled, fullgraph=False)
    torch.manual_seed(1 + distributed.get_rank())
    for x in torch.randn(3, 4, 600, device=device):
        _, programs = programs_run(lambda x=x: compiled(x).square().sum().backward())
        eager(x).square().sum().backward()
    assert_same_state(*models)
    return programs


def fill_the_caches():
    """Both processes compile and tune the same problem at the same moment."""
    if not emulator.has_real_gpu():
        emulator.install()
    x = cb.ones(1, 8, 3, 3, 3, device="cuda")
    distributed.barrier()
    with cb.options(tune=True):
        return cb.conv3d(x, x).item()


if __name__ == "__main__":
    device, folder = sys.argv[1:]
    distributed.init_process_group("gloo")
    runs = {"start": (cb, 0), "cobia": (cb, 5), "torch": (nn.functional, 5)}
    results = {name: train(f, device, steps) for name, (f, steps) in runs.items()}
    results["compiled"] = compare_compiled(device)
    Path(folder, f"{distributed.get_rank()}.json").write_text(
        json.dumps(results | {"shared": fill_the_caches()})
    )
    distributed.destroy_process_group()
