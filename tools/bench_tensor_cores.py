"""Time cobia's products and convolutions on tensor cores beside cuBLASLt's and cuDNN's."""

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import cobia as cb

OURS = ["wgmma", "mma", "back_to_back", "im2col"]
THEIRS = ["cuBLASLt", "cuDNN", "unfused", "im2col"]
TRANSFORMER = [(768, 768), (768, 3072), (3072, 768)]
PRODUCTS = [
    *((size, size, size) for size in (1024, 1280, 1536, 1792, 2048, 2560, 3072, 4096, 8192)),
    *((rows, *layer) for rows in (12608, 4096, 197, 128) for layer in TRANSFORMER),  # ViT-B and BERT-base.
]
WITH_GELU = [(12608, 768, 3072), (200704, 96, 384)]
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


class Side:
    """A function of one step, without some candidates."""

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[cb.Tensor], excluded: Sequence[str]
    ) -> None:
        self._compiled, self._arguments, self._excluded = cb.compile(function), arguments, excluded
        self.kernel = ""

    def microseconds(self) -> float:
        with cb.options(exclude=self._excluded):
            (step,) = self._compiled.explain(*self._arguments).steps
        self.kernel = step.kernel
        return step.seconds * 1e6


def linear_gelu(x: cb.Tensor, w: cb.Tensor, b: cb.Tensor) -> cb.Tensor:
    return cb.gelu(cb.linear(x, w, b))


def conv_silu(x: cb.Tensor, w: cb.Tensor, b: cb.Tensor) -> tuple[cb.Tensor, cb.Tensor]:
    """Where the convolution's own result is returned too, cuDNN fuses nothing."""
    y = cb.conv2d(x, w, padding=1)
    return y, cb.silu(y + b)


def cases() -> Iterator[tuple[str, Side, Side]]:
    for function, sizes, note in [(cb.linear, PRODUCTS, ""), (linear_gelu, WITH_GELU, ", GELU")]:
        for m, k, n in sizes:
            arguments = [random(m, k), random(n, k), *[random(n)] * bool(note)]
            sides = Side(function, arguments, THEIRS), Side(function, arguments, OURS)
            yield f"({m}, {k}) by ({k}, {n}){note}", *sides
    for n, c, size in IMAGES:
        arguments = [random(n, c, size, size), random(c, c, 3, 3), random(c, 1, 1)]
        ours = Side(lambda *xs: conv_silu(*xs)[1], arguments, THEIRS)
        yield f"3x3 on ({n}, {c}, {size}, {size}), SiLU", ours, Side(conv_silu, arguments, OURS)


def main() -> None:
    rows = list(cases())
    with ThreadPoolExecutor(4) as pool:  # Compiles and races.
        list(pool.map(Side.microseconds, [side for _, *sides in rows for side in sides]))
    print(f"{'':36} {'cobia':>11} {'library':>11} ratio")
    for title, ours, theirs in rows:
        # The sides take turns, since a GPU's clock follows its recent load.
        turns = [(ours.microseconds(), theirs.microseconds()) for _ in range(5)]
        mine, other = map(statistics.median, zip(*turns, strict=True))
        print(f"{title:36} {mine:8.1f} us {other:8.1f} us {other / mine:5.2f}  {ours.kernel}", flush=True)


if __name__ == "__main__":
    main()
