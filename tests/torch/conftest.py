import pytest
import torch

from cobia.compiler import tracer
from tests.conftest import REAL_GPU


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """PyTorch has no tensors on the emulator."""
    return request.param


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)
    if not REAL_GPU:
        yield
        return
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # So that float32 can be compared.
        yield


@pytest.fixture
def traces(monkeypatch):
    log, trace = [], tracer.trace
    monkeypatch.setattr(tracer, "trace", lambda *args: (log.append(None), trace(*args))[1])
    return log
