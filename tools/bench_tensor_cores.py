"""Time cobia's products and convolutions on tensor cores beside cuBLASLt's and cuDNN's."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import cobia as cb

OURS = ["wgmma", "mma", "back_to_back"]
THEIRS = ["cuBLASLt", "cuDNN", "unfused", "apart", "im2col"]
TRANSFORMER = [(768, 768), (768, 3072), (3072, 768)]
PRODUCTS = [
    *((size, size, size) for size in (1024, 1280, 1536, 1792, 2048, 2560, 3072, 4096, 8192)),
    *((rows, *layer) for rows in (12608, 4096, 197, 128) for layer in TRANSFORMER),  # ViT-B and BERT-base.
]
IMAGES = [(64, 64, 56), (64, 128, 28), (64, 256, 14), (64, 512, 7), (2, 320, 64), (2, 640, 32), (2, 1280, 16)]


def random(*shape: int) -> cb.Tensor:
    """Channels-last, if it is an image."""
    if len(shape) == 4:
        return (
            random(shape[0], shape[2] * shape[3], shape[1])
            .reshape(shape[0], *shape[2:], -1)
            .permute(0, 3, 1, 2)
        )
    return cb.randn(*shape, dtype=cb.bfloat16, device="cuda")


def compare(
    title: str, ours: Callable[..., Any], theirs: Callable[..., Any], arguments: Sequence[cb.Tensor]
) -> None:
    """The sides take turns, since a GPU's clock follows its recent load."""
    sides = [(cb.compile(ours), THEIRS), (cb.compile(theirs), [*OURS, "im2col"])]
    steps: list[list[Any]] = [[], []]
    for _ in range(5):
        for found, (function, excluded) in zip(steps, sides, strict=True):
            with cb.options(exclude=excluded):
                (step,) = function.explain(*arguments).steps
            found.append(step)
    mine, other = (sorted(step.seconds * 1e6 for step in found)[2] for found in steps)
    print(f"{title:34} {mine:8.1f} us {other:8.1f} us {other / mine:5.2f}  {steps[0][0].kernel}", flush=True)


def linear_gelu(x: cb.Tensor, w: cb.Tensor, b: cb.Tensor) -> cb.Tensor:
    return cb.gelu(cb.linear(x, w, b))


def conv_silu(x: cb.Tensor, w: cb.Tensor, b: cb.Tensor) -> tuple[cb.Tensor, cb.Tensor]:
    """Where the convolution's own result is returned too, cuDNN fuses nothing."""
    y = cb.conv2d(x, w, padding=1)
    return y, cb.silu(y + b)


def main() -> None:
    print(f"{'':34} {'cobia':>11} {'library':>11} ratio")
    for m, k, n in PRODUCTS:
        compare(f"({m}, {k}) by ({k}, {n})", cb.linear, cb.linear, [random(m, k), random(n, k)])
    for m, k, n in [(12608, 768, 3072), (200704, 96, 384)]:
        compare(
            f"({m}, {k}) by ({k}, {n}), GELU",
            linear_gelu,
            linear_gelu,
            [random(m, k), random(n, k), random(n)],
        )
    for n, c, size in IMAGES:
        arguments = [random(n, c, size, size), random(c, c, 3, 3), random(c, 1, 1)]
        compare(
            f"3x3 on ({n}, {c}, {size}, {size}), SiLU", lambda *xs: conv_silu(*xs)[1], conv_silu, arguments
        )


if __name__ == "__main__":
    main()
