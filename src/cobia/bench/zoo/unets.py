"""The two U-Nets of the zoo, which transformers does not have."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional


class _Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, width: int, time: int, groups: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(groups, channels), nn.SiLU(), nn.Conv2d(channels, width, 3, padding=1))
            for channels in (inputs, width)
        )
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(time, width))
        self.shortcut = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)

    def forward(self, x: Any, time: Any) -> Any:
        return self.shortcut(x) + self.second(self.first(x) + self.time(time)[..., None, None])


class _Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, source: int, heads: int) -> None:
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(width), heads
        self.query, self.key, self.value = (nn.Linear(n, width, bias=False) for n in (width, source, source))
        self.output = nn.Linear(width, width)

    def forward(self, x: Any, text: Any = None) -> Any:
        normed = self.norm(x)
        source = normed if text is None else text
        projected = self.query(normed), self.key(source), self.value(source)
        heads = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in projected)
        return x + self.output(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class _Transformer(nn.Module):  # type: ignore[misc]
    """Over the pixels: self-attention, attention to the text, and a GEGLU layer."""

    def __init__(self, width: int, text: int, head: int, groups: int) -> None:
        super().__init__()
        self.norm, self.enter, self.leave = (
            nn.GroupNorm(groups, width),
            *(nn.Linear(width, width) for _ in "ab"),
        )
        self.pixels, self.text = (_Attention(width, source, width // head) for source in (width, text))
        self.widen = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8 * width))
        self.narrow = nn.Linear(4 * width, width)

    def forward(self, x: Any, text: Any) -> Any:
        tokens = self.text(self.pixels(self.enter(self.norm(x).flatten(2).mT)), text)
        value, gate = self.widen(tokens).chunk(2, -1)
        return x + self.leave(tokens + self.narrow(value * functional.gelu(gate))).mT.unflatten(
            2, x.shape[2:]
        )


class _Block(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, width: int, time: int, text: int, head: int, groups: int) -> None:
        super().__init__()
        self.residual = _Residual(inputs, width, time, groups)
        self.transformer = _Transformer(width, text, head, groups)

    def forward(self, x: Any, time: Any, text: Any) -> Any:
        return self.transformer(self.residual(x, time), text)


class DiffusionUNet(nn.Module):  # type: ignore[misc]
    """The denoiser of latent diffusion (Rombach and others, 2022), with one block a level each way."""

    def __init__(self, widths: Sequence[int], text: int, head: int = 64, groups: int = 32) -> None:
        super().__init__()
        first, time = widths[0], 4 * widths[0]
        shared = time, text, head, groups
        self.register_buffer("frequencies", torch.logspace(0, -4, first // 2))
        self.time = nn.Sequential(nn.Linear(first, time), nn.SiLU(), nn.Linear(time, time))
        self.enter = nn.Conv2d(4, first, 3, padding=1)
        self.down = nn.ModuleList(_Block(a, b, *shared) for a, b in itertools.pairwise([first, *widths]))
        self.shrink = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for width in widths[:-1])
        self.middle = _Block(widths[-1], widths[-1], *shared)
        below = [*widths[1:], widths[-1]]
        self.up = nn.ModuleList(_Block(a + b, a, *shared) for a, b in zip(widths, below, strict=True))
        self.grow = nn.ModuleList(
            nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(n, n, 3, padding=1)) for n in widths[1:]
        )
        self.leave = nn.Sequential(nn.GroupNorm(groups, first), nn.SiLU(), nn.Conv2d(first, 4, 3, padding=1))

    def forward(self, latents: Any, steps: Any, text: Any) -> Any:
        angles = steps[:, None] * self.frequencies
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1))
        x, skips = self.enter(latents), []
        for level, block in enumerate(self.down):
            skips.append(x := block(self.shrink[level - 1](x) if level else x, time, text))
        x = self.middle(x, time, text)
        for level in reversed(range(len(skips))):
            x = self.up[level](torch.cat([x, skips[level]], 1), time, text)
            x = self.grow[level - 1](x) if level else x
        return self.leave(x)


def _two_convolutions(inputs: int, width: int) -> Any:
    layers = (
        (
            nn.Conv3d(channels, width, 3, padding=1, bias=False),
            nn.InstanceNorm3d(width, affine=True),
            nn.LeakyReLU(),
        )
        for channels in (inputs, width)
    )
    return nn.Sequential(*itertools.chain.from_iterable(layers))


class VolumeUNet(nn.Module):  # type: ignore[misc]
    """The 3-D U-Net (Çiçek and others, 2016) with instance norm, and its cross-entropy for each voxel."""

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(itertools.starmap(_two_convolutions, itertools.pairwise([1, *widths])))
        self.grow = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in itertools.pairwise(widths))
        self.up = nn.ModuleList(_two_convolutions(2 * width, width) for width in widths[:-1])
        self.classify = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Any, labels: Any) -> Any:
        skips = []
        for level, block in enumerate(self.down):
            skips.append(x := block(functional.max_pool3d(x, 2) if level else x))
        for level in reversed(range(len(self.up))):
            x = self.up[level](torch.cat([self.grow[level](x), skips[level]], 1))
        return functional.cross_entropy(self.classify(x), labels)
