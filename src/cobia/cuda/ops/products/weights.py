"""A product's second factor in the terms of weights.cuh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cobia.core import dtypes
from cobia.core.layout import Spec
from cobia.cuda.plan.kernel import run_length
from cobia.cuda.plan.params import Constant, IsReadOnly, Params, Value, View
from cobia.ops.quantized import Format
from cobia.ops.rounding import NIBBLES

_STREAMED = 4 << 20  # Bytes, from which a model's matrices come from memory and not from L2.


class Weights(NamedTuple):
    arrays: Sequence[View]  # The data, (columns, depth), and then any scales and zero points.
    format: Format | None = None

    @property
    def data(self) -> Spec:
        return self.arrays[0].spec

    @property
    def bits(self) -> int:
        return 8 * self.data.dtype.itemsize // self._per_code

    @property
    def depth(self) -> int:
        return self.format.in_features if self.format else self.data.shape[1]

    @property
    def group(self) -> int:
        """The depth that shares a scale, or 0 for all of it."""
        return self.format.block[1] if self.format and self.format.block[1] < self.depth else 0

    @property
    def is_streamed(self) -> bool:
        """A race finds such weights in L2, and so cannot see which kernel keeps memory busiest."""
        return self.data.nbytes >= _STREAMED

    @property
    def _per_code(self) -> int:
        return NIBBLES if self.data.dtype is dtypes.int32 else 1

    def run_length(self, most: int) -> int:
        """How many weights one aligned load can take, all of one block. Codes come eight or one at a time."""
        length = min(run_length(self.data, self.data.shape, self.data.strides) * self._per_code, most)
        while self.depth % length or self.group % length:
            length //= 2
        return length if length >= 8 or not self.format else 1

    @property
    def constants(self) -> dict[str, Constant]:
        scale = self.arrays[1].spec.dtype if self.format else dtypes.float32
        return {"Code": self.data.dtype, "Scale": scale, "HAS_ZERO_POINTS": len(self.arrays) > 2}

    @property
    def pointers(self) -> Params:
        return dict(zip(("data", "scales", "zero_points"), (*self.arrays, None, None), strict=False))

    @property
    def layout(self) -> Params:
        strides = [*(view.spec.strides for view in self.arrays), (0, 0), (0, 0)]
        block = self.format.block if self.format else (1, 1)
        return {**dict(zip(self.pointers, strides, strict=False)), "block": block}

    @property
    def read_only_flags(self) -> Value:
        return [IsReadOnly(self.arrays[at]) if at < len(self.arrays) else 1 for at in range(3)]
