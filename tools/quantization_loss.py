"""A language model's loss on a fixed text, in nats a token, with each scheme of quantisation.

python tools/quantization_loss.py [MODEL [DEVICE [DTYPE]]]
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

import cobia as cb

TEXT = Path(__file__).with_suffix(".txt")


def loss(name: str, device: str, dtype: str, scheme: str | None) -> float:
    model = cb.models.load(name, device, dtype, quantize=scheme)
    ids = np.array(model.tokenizer.encode(TEXT.read_text()))
    return float(cb.cross_entropy(model(ids[None])[0, :-1], ids[1:]))


def main(
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", device: str = "cpu", dtype: str = "float32"
) -> None:
    plain = loss(name, device, dtype, None)
    print(f"{dtype:8} {plain:.3f}")
    for scheme in ("int8", "fp8", "int4"):
        found = loss(name, device, dtype, scheme)
        print(f"{scheme:8} {found:.3f} {found - plain:+.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
