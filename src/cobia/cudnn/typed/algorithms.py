"""What the three directions of a convolution share: the search for an algorithm, and the launch."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from ctypes import c_int
from typing import Any, NamedTuple

from cobia.core.cache import BoundedCache
from cobia.core.errors import ArgumentError
from cobia.core.layout import Shape
from cobia.core.tensor import Tensor
from cobia.cudnn import raw
from cobia.cudnn.enums import BackwardDataAlgorithm, BackwardFilterAlgorithm, ForwardAlgorithm, MathType
from cobia.cudnn.typed.call import Call
from cobia.cudnn.typed.descriptor import Descriptor

Algorithm = ForwardAlgorithm | BackwardDataAlgorithm | BackwardFilterAlgorithm
Choices = BoundedCache[tuple[Any, ...], tuple[Algorithm, int]]  # With the sizes of their workspaces.


class Performance(NamedTuple):
    """One row of cuDNN's ranking of the algorithms. The rest means nothing unless `status` is 0."""

    algorithm: Algorithm
    status: int
    seconds: float | None  # None if it was not timed.
    workspace: int
    deterministic: bool
    math_type: MathType


class Direction(NamedTuple):
    name: str  # As in the C functions.
    operands: str  # Its two inputs and its output.
    algorithms: type[Algorithm]
    row: Any


_DIRECTIONS = {
    "forward": Direction("Forward", "xwy", ForwardAlgorithm, raw.cudnnConvolutionFwdAlgoPerf_t),
    "backward_data": Direction(
        "BackwardData", "wyx", BackwardDataAlgorithm, raw.cudnnConvolutionBwdDataAlgoPerf_t
    ),
    "backward_filter": Direction(
        "BackwardFilter", "xyw", BackwardFilterAlgorithm, raw.cudnnConvolutionBwdFilterAlgoPerf_t
    ),
}


def as_direction(name: str) -> Direction:
    if name not in _DIRECTIONS:
        raise ArgumentError(f"the direction must be one of {', '.join(_DIRECTIONS)}, got {name!r}")
    return _DIRECTIONS[name]


class Problem:
    """One direction of a convolution, on the layouts of a call whose arrays are all in."""

    def __init__(
        self,
        call: Call,
        convolution: Descriptor,
        direction: Direction,
        shapes: Mapping[str, Shape],
        choices: Choices,
    ) -> None:
        """`shapes` are those of "x", "w" and "y". `choices` caches the heuristics' for this descriptor."""
        self._call, self._direction, self._choices = call, direction, choices
        first, second, result = (
            call.describe_filter(shapes[name]) if name == "w" else call.describe(call.image(shapes[name]))
            for name in self._direction.operands
        )
        self.descriptors = first, second, convolution, result

    def rows(self, timed: bool) -> list[Performance]:
        (most,) = self._call.query(self._function("GetConvolution{}AlgorithmMaxCount"), c_int)
        arguments = *self.descriptors, most, c_int, self._direction.row * most
        if timed:
            count, rows = self._call.launch(self._function("FindConvolution{}Algorithm"), *arguments)
        else:
            count, rows = self._call.query(self._function("GetConvolution{}Algorithm_v7"), *arguments)
        return [
            Performance(
                self._direction.algorithms(row.algo),
                row.status,
                row.time / 1000 if timed and not row.status else None,
                row.memory,
                bool(row.determinism),
                MathType(row.mathType),
            )
            for row in rows[:count]
            if 0 <= row.algo <= max(self._direction.algorithms)
        ]

    def choice(self, algorithm: Algorithm | str | None) -> tuple[Algorithm, int]:
        """An algorithm and the size of its workspace. With None, the heuristics' first that can run."""
        if algorithm is not None:
            chosen, query = self._direction.algorithms.of(algorithm), "GetConvolution{}WorkspaceSize"
            return chosen, self._call.size(self._function(query), *self.descriptors, chosen)
        first, second, _, result = self.descriptors
        key = self._call.handle.device, self._direction.name, first, second, result
        if known := self._choices.get(key):
            return known
        for row in self.rows(timed=False):
            if not row.status:
                with suppress(raw.CudnnError):  # The row may be for another math type.
                    return self._choices.put(key, self.choice(row.algorithm))
        raise raw.CudnnError("cuDNN has no algorithm for this convolution", raw.CUDNN_STATUS_NOT_SUPPORTED)

    def arguments(self, first: Tensor, second: Tensor, algorithm: Algorithm | str | None) -> list[Any]:
        """Those that come between alpha and beta."""
        chosen, size = self.choice(algorithm)
        a, b, convolution, _ = self.descriptors
        return [
            a,
            first.address,
            b,
            second.address,
            convolution,
            chosen,
            self._call.scratch(size).address,
            size,
        ]

    def run(
        self,
        first: Tensor,
        second: Tensor,
        out: Tensor,
        algorithm: Algorithm | str | None,
        alpha: float,
        beta: float,
    ) -> Tensor | Any:
        call = self._call
        call.launch(
            self._function("Convolution{}"), call.factor(alpha), *self.arguments(first, second, algorithm),
            call.factor(beta), self.descriptors[-1], out.address,
        )  # fmt: skip
        return call.leave(out)

    def _function(self, pattern: str) -> Any:
        return getattr(raw, "cudnn" + pattern.format(self._direction.name))
