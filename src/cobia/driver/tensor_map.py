"""Tensor maps: the descriptors through which Hopper's tensor memory accelerator (TMA) moves an array."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cobia.driver import api
from cobia.driver.api import check

NBYTES, ALIGNMENT = 128, 64
_SOME_ADDRESS = 1 << 32  # Encoding reads nothing there.


class TensorMap(NamedTuple):
    """All of a CUtensorMap but its address: 16-bit elements, with zeros around, swizzled as wide as the box.

    Dimensions go from the innermost outwards, as the driver has them.
    """

    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes, from the second dimension on.
    box: tuple[int, ...]  # In im2col mode, its channels and its pixels.
    # For im2col mode, in each spatial dimension: how far from the image's first and last pixels the corners
    # of the windows start and end, and their stride.
    lower: tuple[int, ...] = ()
    upper: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()

    @lru_cache(1024)  # noqa: B019  # Layers share their arrays' layouts, and sizes share their weights.
    def encode(self) -> bytes:
        driver = api.load()
        sizes, strides = ([driver.cuuint64_t(n) for n in each] for each in (self.sizes, self.strides))
        array = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16, len(sizes), _SOME_ADDRESS
        steps = [driver.cuuint32_t(n) for n in ((1, *self.steps, 1) if self.steps else [1] * len(sizes))]
        modes = (
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * self.box[0]}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if self.steps:
            box = list(self.lower), list(self.upper), *self.box
            result = driver.cuTensorMapEncodeIm2col(*array, sizes, strides, *box, steps, *modes)
        else:
            tile = [driver.cuuint32_t(n) for n in self.box]
            result = driver.cuTensorMapEncodeTiled(*array, sizes, strides, tile, steps, *modes)
        return ctypes.string_at(check(result).getPtr(), NBYTES)


class MovableMaps:
    """Encoded maps, one after another in a launch's parameters, whose addresses are replaced in place."""

    __slots__ = ("_addresses", "_maps", "_positions")

    def __init__(self, start: int, positions: Sequence[int]) -> None:
        """`start` must be aligned. `positions` are those of the maps' arrays among a launch's addresses."""
        self._maps = [api.load().CUtensorMap(_ptr=start + NBYTES * at) for at in range(len(positions))]
        self._positions = positions
        self._addresses: tuple[int, ...] = ()

    def move(self, addresses: tuple[int, ...]) -> None:
        if addresses != self._addresses:
            self._addresses = ()  # Ctrl-C may come midway.
            replace = api.load().cuTensorMapReplaceAddress
            for each, position in zip(self._maps, self._positions, strict=True):
                check(replace(each, addresses[position]))
            self._addresses = addresses
