"""Connectionist temporal classification."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_int
from itertools import chain
from typing import Any

from cobia.core.arrays import Array, T
from cobia.core.dtypes import DType, float32
from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.cudnn import raw
from cobia.cudnn.enums import CTCAlgorithm, LossNormalization
from cobia.cudnn.typed.call import Call, Handle, Layout, require_ndim
from cobia.cudnn.typed.descriptor import (
    Descriptor,
    TensorDescriptor,
    as_floating,
    as_lengths,
    as_size,
    as_sizes,
    invoke,
)


class CTCLoss(Descriptor):
    """The blank is class 0. With the normalization "softmax" it takes logits, and else probabilities."""

    kind = "CTCLoss"

    def __init__(
        self,
        *,
        dtype: Any = float32,
        normalization: LossNormalization | str = "softmax",
        max_label_length: int = 255,
    ) -> None:
        super().__init__()
        self._dtype, self._longest = as_floating(dtype), as_size(max_label_length, "max_label_length")
        invoke(
            raw.cudnnSetCTCLossDescriptor_v9, self, self._dtype, LossNormalization.of(normalization),
            raw.CUDNN_CTC_ZERO_OOB_GRADIENTS, self._longest,
        )  # fmt: skip

    def settings(self) -> dict[str, Any]:
        dtype, normalization, _, longest = invoke(
            raw.cudnnGetCTCLossDescriptor_v9, self, DType, LossNormalization, c_int, c_int
        )
        return {"dtype": dtype, "normalization": normalization, "max_label_length": longest}

    def apply(
        self,
        handle: Handle,
        x: Array[T],
        labels: Sequence[Sequence[int]],
        *,
        lengths: Sequence[int] | None = None,
        algorithm: CTCAlgorithm | str = "deterministic",
    ) -> tuple[T, T]:
        """The loss of each sequence of `x` (steps, batch, classes), and the gradient of their sum.

        The labels and the lengths are lists, so that they can be checked before a kernel indexes by them.
        """
        with Call(handle, "CTCLoss.apply", Layout.CONTIGUOUS) as call:
            algorithm, x = CTCAlgorithm.of(algorithm), call.input("x", x, dtype=self._dtype)
            require_ndim("x", x, 3, 3)
            steps, batch, classes = x.shape
            if not isinstance(labels, list | tuple):
                raise ArgumentTypeError(f"labels must be a list of lists, got {type(labels).__name__}")
            labels = [as_sizes(each, "each label") for each in labels]
            flat, counts = tuple(chain(*labels)), tuple(map(len, labels))
            if len(labels) != batch or max(counts) > self._longest:
                raise ArgumentError(
                    f"labels must be {batch} lists of at most {self._longest}, not of {counts}"
                )
            if max(flat, default=0) >= classes:
                raise ArgumentError(f"x has {classes} classes, but a label is {max(flat)}")
            on_host = flat, counts, as_lengths(lengths, steps, batch)
            layout = TensorDescriptor(x.shape, x.dtype)
            size = call.size(raw.cudnnGetCTCLossWorkspaceSize, layout, layout, *on_host, algorithm, self)
            losses, dx = call.result((batch,)), call.zeroed(call.result(x.shape))
            call.launch(
                raw.cudnnCTCLoss, layout, x.address, *on_host, losses.address, layout, dx.address,
                algorithm, self, call.scratch(size).address, size,
            )  # fmt: skip
            return call.leave(losses), call.leave(dx)
