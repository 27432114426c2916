"""The kernels' configurations, and what fits in them."""

from __future__ import annotations

from typing import NamedTuple

from cobia.cuda.ops.tensor_cores.gemm import TILE_K, Gemm, is_along_k
from cobia.cuda.tuning.candidates import Refused
from cobia.driver.context import Context

_MOST_STAGES = 12
_BARRIER_BYTES = 512


class Config(NamedTuple):
    m: int
    n: int
    warps: int  # That share a tile.
    teams: int = 0  # Of so many warps, which take turns. 0 is for the main loop on mma.
    cluster_m: int = 1
    cluster_n: int = 1
    splits: int = 1

    @property
    def wgmma(self) -> bool:
        return self.teams > 0

    @property
    def compiled(self) -> Config:
        """What its kernels depend on. They are given the number of splits at run time."""
        return self._replace(splits=2) if self.splits > 2 else self

    @property
    def stage_bytes(self) -> int:
        return (self.m + self.n) * TILE_K * 2

    @property
    def share(self) -> tuple[int, int]:
        """A warp's rows and columns."""
        return (self.m // self.warps, self.n) if self.wgmma else (32, self.m * self.n // (32 * self.warps))

    def __str__(self) -> str:
        words = [f"{'wgmma' if self.wgmma else 'mma'} {self.m}x{self.n}"]
        words += [f"{self.teams} teams"] * (self.teams > 1)
        words += [f"cluster {self.cluster_m}x{self.cluster_n}"] * (self.cluster_m * self.cluster_n > 1)
        return ", ".join(words + [f"split-K {self.splits}"] * (self.splits > 1))


WGMMA = [
    *(Config(64, n, 4, 1) for n in (32, 48, 64, 96, 128)),
    *(Config(128, n, 8, 1) for n in (64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)),
    *(Config(192, n, 12, 1) for n in (128, 192)),
    Config(256, 128, 8, 1),
    *(Config(m, n, 4, 2) for m, n in [(128, 128), (128, 160), (128, 192), (192, 128), (256, 64)]),
    *(Config(m, n, 4, 3) for m, n in [(64, 128), (64, 192), (128, 64)]),
]
MMA = [Config(128, 128, 8), Config(128, 64, 4), Config(64, 64, 4)]


def shared_room(context: Context, taken: int) -> int:
    return context.max_shared - _BARRIER_BYTES - taken


def stages_within(context: Context, stage_bytes: int, fixed: int) -> tuple[int, int]:
    """How many stages fit beside `fixed` bytes, and the bytes of them all."""
    stages = min(shared_room(context, fixed) // stage_bytes, _MOST_STAGES)
    if stages < 2:
        raise Refused("two stages do not fit in shared memory")
    return stages, _BARRIER_BYTES + fixed + stages * stage_bytes


def fits(config: Config, gemm: Gemm) -> bool:
    parts = 1 + gemm.epilogue.halves
    narrowest = 32 if gemm.epilogue.sums or gemm.epilogue.halves else 16  # Of chunks.
    return not (config.share[1] % (narrowest * parts) or (config.n % (64 * parts) and not is_along_k(gemm.b)))
