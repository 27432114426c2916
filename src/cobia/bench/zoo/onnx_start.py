"""A script: from the start of a process to an ONNX file's first result, with no PyTorch."""

from __future__ import annotations

import json
import sys
import time

import numpy as np

import cobia as cb


def _main(model: str, feed: str, device: str, dtype: str) -> None:
    cb.onnx.load(model, device, dtype).run(None, dict(np.load(feed)))
    print(json.dumps([time.time(), None]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
