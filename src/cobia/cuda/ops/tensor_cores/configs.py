"""The kernels' configurations, and a model of their times by which a few are picked for each problem."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import NamedTuple

from cobia.cuda.ops.tensor_cores.gemm import TILE_K, Gemm, is_along_k
from cobia.cuda.plan.kernel import ceil_div
from cobia.cuda.tuning.candidates import Refused
from cobia.driver.context import Context
from cobia.ops.program import PREDICATES

_MOST_STAGES = 12
_BARRIER_BYTES = 256
_CHEAP = frozenset(
    {"add", "sub", "mul", "neg", "relu", "where", "maximum", "minimum", "clamp_min", "clamp_max", *PREDICATES}
)


class Config(NamedTuple):
    m: int
    n: int
    warps: int  # That share a tile.
    teams: int = 0  # Of so many warps, which take turns. 0 is for the main loop on mma.
    cluster_m: int = 1
    cluster_n: int = 1
    splits: int = 1
    ring: int = 1

    @property
    def wgmma(self) -> bool:
        return self.teams > 0

    @property
    def share(self) -> tuple[int, int]:
        """A warp's rows and columns."""
        return (self.m // self.warps, self.n) if self.wgmma else (32, self.m * self.n // (32 * self.warps))

    def __str__(self) -> str:
        words = [f"{'wgmma' if self.wgmma else 'mma'} {self.m}x{self.n}"]
        words += [f"{self.teams} teams"] * (self.teams > 1)
        words += [f"cluster {self.cluster_m}x{self.cluster_n}"] * (self.cluster_m * self.cluster_n > 1)
        words += [f"r{self.ring}"] * (self.ring > 1)
        return ", ".join(words + [f"split-K {self.splits}"] * (self.splits > 1))


WGMMA = [
    *(Config(64, n, 4, 1) for n in (32, 48, 64, 96, 128)),
    *(Config(128, n, 8, 1) for n in (64, 80, 96, 112, 128, 144, 160, 176, 192, 256)),
    *(Config(192, n, 12, 1) for n in (128, 192)),
    Config(256, 128, 8, 1),
    *(Config(m, n, 4, 2) for m, n in [(128, 96), (128, 128), (128, 160), (128, 192), (192, 128), (256, 64)]),
    *(Config(m, n, 4, 3) for m, n in [(64, 128), (64, 192), (128, 64)]),
]
MMA = [Config(128, 128, 8), Config(128, 64, 4), Config(64, 64, 4)]


def stages_within(context: Context, stage_bytes: int, fixed: int) -> tuple[int, int]:
    """How many stages fit beside `fixed` bytes, and the bytes of them all."""
    fixed += _BARRIER_BYTES
    stages = min((context.max_shared - fixed) // stage_bytes, _MOST_STAGES)
    if stages < 2:
        raise Refused("two stages do not fit in shared memory")
    return stages, fixed + stages * stage_bytes


def fits(config: Config, gemm: Gemm) -> bool:
    parts = 1 + gemm.epilogue.halves
    narrowest = 32 if gemm.epilogue.sums or gemm.epilogue.halves else 16  # Of chunks.
    return not (config.share[1] % (narrowest * parts) or (config.n % (64 * parts) and not is_along_k(gemm.b)))


def ranked(gemm: Gemm, context: Context, tiles: list[Config]) -> list[Config]:
    """The best variant of each tile, the likely fastest first."""
    cycles = partial(_cycles, gemm, context.sm_count)
    return sorted(
        (min(_variants(tile, gemm, context.sm_count), key=cycles) for tile in tiles if fits(tile, gemm)),
        key=cycles,
    )


def _variants(tile: Config, gemm: Gemm, sms: int) -> Iterator[Config]:
    down, across = ceil_div(gemm.rows, tile.m), ceil_div(gemm.columns * (1 + gemm.epilogue.halves), tile.n)
    most_splits = max(min(sms // (down * across * gemm.batch), prod(gemm.steps) // 2), 1)
    clusters = [(1, 1), *[(2, 1)] * (down > 1), *[(1, 2)] * (across > 1)] if tile.wgmma else [(1, 1)]
    for splits in sorted({1, most_splits}):
        yield from (tile._replace(cluster_m=m, cluster_n=n, splits=splits) for m, n in clusters)


K = [
    180.0,
    86.0,
    12000.0,
    0.067,
    0.0026,
    0.29,
    1.3,
    740.0,
    5500.0,
    0.0024,
    2.2,
    0.29,
    490.0,
    1.1,
    1.3,
    0.14,
    0.73,
]


def _cycles(gemm: Gemm, sms: int, config: Config) -> float:
    m, n, _, teams, cluster_m, cluster_n, splits = config[:7]
    blocks, columns = cluster_m * cluster_n, gemm.columns * (1 + gemm.epilogue.halves)
    tiles = (
        ceil_div(gemm.rows, m * cluster_m) * ceil_div(columns, n * cluster_n) * gemm.batch * splits * blocks
    )
    waves, busy = ceil_div(tiles, sms), min(tiles, sms)
    loaded = (
        TILE_K
        * 2
        * (min(m, gemm.rows) * (K[14] if gemm.windows else 1) / cluster_n ** K[15] + n / cluster_m ** K[15])
    )
    limits = (
        m * n / 32 * gemm.step_depth / 64,
        m * (64 + n) / 64 * K[16] * gemm.step_depth / 64,
        K[0],
        loaded / K[1],
        loaded * busy / K[2],
    )
    main = ceil_div(prod(gemm.steps), splits) * sum(each**6 for each in limits) ** (1 / 6)
    program = gemm.epilogue.program
    work = sum(
        1 if node.function in _CHEAP else 8 for node in program.nodes if node.args and node.function != "cast"
    )
    matrices = sum(any(view.spec.strides[:-1]) for view in gemm.epilogue.operands)
    epilogue = K[7] + m * n * ((K[3] * matrices + K[4] * work) if splits == 1 else K[5]) * (
        K[13] if config.n % 64 else 1
    )
    total = (
        waves * (main + epilogue)
        if teams < 2
        else max(
            waves * (main + K[11] * epilogue) + K[10] * epilogue,
            ceil_div(waves, teams) * (main + K[10] * K[6] * epilogue),
        )
    )
    return (
        total
        + (splits > 1) * (K[8] + K[9] * gemm.rows * columns * gemm.batch * splits)
        + (blocks > 1) * K[12]
    )
