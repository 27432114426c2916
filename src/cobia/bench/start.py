"""The time from the start of a process to a model's first result. Run as a script, it is that process."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

_CACHES = ("COBIA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_TIMEOUT = 900  # Seconds. A process that hangs must not hold up the cases after it.
PIXELS = "pixels.npy"


def caches_in(folder: Path) -> dict[str, str]:
    """The environment variables that put every compiler's cache there."""
    caches = {name: str(folder / name.lower()) for name in _CACHES}
    for cache in caches.values():
        os.makedirs(cache, exist_ok=True)
    return caches


def first_result(side: str, variant: str, device: str, dtype: str, folder: Path) -> tuple[float, Any]:
    """Seconds and logits, for the checkpoint and the pixels in `folder`. It keeps each variant's caches."""
    caches = caches_in(folder / f"{side}-{variant}")
    seconds, logits = time_script(__file__, [side, variant, device, dtype, str(folder)], caches)
    return seconds, np.array(logits)


def time_script(script: str, arguments: list[str], variables: dict[str, str]) -> tuple[float, Any]:
    """Seconds and result, of a new process whose last line is the JSON of `[time.time(), result]`."""
    # An installed package comes with bytecode. A clone must get it too, or each start would compile cobia.
    environment = os.environ | variables | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-P", script, *arguments]
    started = time.time()  # The one clock that two processes are sure to share.
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=False, timeout=_TIMEOUT
    )
    if done.returncode:
        raise RuntimeError(f"the process ended with status {done.returncode}: {done.stderr[-400:]}")
    finished, result = json.loads(done.stdout.splitlines()[-1])
    return finished - started, result


def _cobia(compiled: bool, device: str, dtype: str, folder: Path) -> Any:
    import cobia as cb

    model = cb.models.load(folder, device, dtype)
    run = cb.compile(model, freeze=True) if compiled else model
    return run(cb.asarray(np.load(folder / PIXELS), device=device)).to(cb.float32).tolist()


def _torch(compiled: bool, device: str, dtype: str, folder: Path) -> Any:
    """Eager, it goes without `cudnn.benchmark`, which would only delay the first result."""
    import torch

    # An empty stub of the package, so that PyTorch is not charged for importing cobia.
    sys.modules["cobia"] = ModuleType("cobia")
    sys.modules["cobia"].__path__ = [str(Path(__file__).parents[1])]
    from cobia.bench.resnet import torch_module

    model = torch_module(folder).to(device, getattr(torch, dtype))
    if compiled:
        from torch._inductor import config

        config.freezing = torch.backends.cudnn.benchmark = True
        model = torch.compile(model, mode="reduce-overhead", fullgraph=True, dynamic=False)
    pixels = torch.from_numpy(np.load(folder / PIXELS))
    with torch.no_grad():
        return model(pixels.to(device, getattr(torch, dtype), memory_format=torch.channels_last)).tolist()


def _main(side: str, variant: str, device: str, dtype: str, folder: str) -> None:
    logits = {"cobia": _cobia, "torch": _torch}[side](variant == "compiled", device, dtype, Path(folder))
    print(json.dumps([time.time(), logits]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
