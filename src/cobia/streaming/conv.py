"""Causal convolutions. Each remembers the end of its input, and puts that before the next chunk."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import cobia as cb
from cobia.core.arrays import Array, Stateful, T, public
from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.streaming.checks import as_count, require_chunk, rows_of


class _Causal(Stateful, ABC):
    def __init__(
        self,
        weight: Array[Any],
        bias: Array[Any] | None = None,
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        batch: int = 1,
        chunk: int | None = None,
    ) -> None:
        """
        padding_mode: what comes before the start of a stream: "zeros", or "replicate" for its first sample.
        batch: how many streams there are.
        chunk: the usual length of a chunk. Any length works, and those up to this one save a copy.
        """
        self._weight = cb.asarray(weight)
        self._bias = None if bias is None else cb.asarray(bias)
        self._stride, self._dilation = as_count(stride, "stride"), as_count(dilation, "dilation")
        self._groups, batch = as_count(groups, "groups"), as_count(batch, "batch")
        shape, dtype = self._weight.shape, self._weight.dtype
        if len(shape) != 3 or 0 in shape or shape[0] % self._groups:
            raise ArgumentError(f"a weight of shape {shape} is not a 1-D filter with groups={groups}")
        if not dtype.is_floating_point:
            raise ArgumentTypeError(f"weight must be floating point, got {dtype}")
        if padding_mode not in ("zeros", "replicate"):
            raise ArgumentError(f'padding_mode must be "zeros" or "replicate", got {padding_mode!r}')
        self._span = self._dilation * (shape[2] - 1) + 1
        inputs, self._outputs, self._context = self._sizes()
        if self._bias is not None:
            require_chunk("bias", self._bias, (self._outputs,), self._weight)

        # The latest samples, channels-last. With room for a chunk too, the convolution reads them here.
        room = as_count(chunk, "chunk") if chunk is not None and self._context else 0
        zeros = partial(cb.zeros, device=self._weight.device)
        self._samples = zeros((batch, self._context + room, inputs), dtype=dtype).transpose(1, 2)
        # A flag on the device and not a branch, so that the first chunk needs no graph of its own.
        self._started = zeros((batch, 1, 1), dtype=cb.bool) if padding_mode == "replicate" else None

    def _take(self, input: Array[T]) -> T:
        """The outputs that the next chunk `(batch, channels, T)` completes."""
        require_chunk("input", input, (*self._samples.shape[:2], "T"), self._samples)
        length, context = input.shape[2], self._context
        self._check_length(length)
        if not length:
            return cb.empty((len(input), self._outputs, 0), dtype=input.dtype, device=input.device)
        if not context:
            return self._convolve(input)

        # All writes come before the convolution. One after it would stand in the way of its epilogue.
        past = self._samples[..., -context:]
        if self._started is not None:
            past = cb.where(self._started, past, input[..., :1])
            self._started.fill_(True)
        if context + length <= self._samples.shape[2]:
            samples = self._samples[..., -context - length :]
            samples[..., :context] = past
            samples[..., context:] = input
        else:
            samples = cb.cat([past.transpose(1, 2), input.transpose(1, 2)], 1).transpose(1, 2)
            self._samples[..., -context:] = samples[..., length:]
        return self._convolve(samples)

    __call__ = public(_take, "streaming convolution")

    def reset(self, stream: int | None = None) -> None:
        """Start one stream of the batch again, or all of them."""
        rows = rows_of(stream, len(self._samples))
        self._samples[rows] = 0
        if self._started is not None:
            self._started[rows] = False

    def _check_length(self, length: int) -> None:
        pass

    @abstractmethod
    def _sizes(self) -> tuple[int, int, int]:
        """The channels in, the channels out, and how many samples to remember."""

    @abstractmethod
    def _convolve(self, samples: cb.Tensor) -> cb.Tensor:
        """The outputs of a chunk, from the remembered samples and the chunk."""


class Conv1d(_Causal):
    """`cb.conv1d` of a signal padded at its start, so that each `stride` samples give one output at once."""

    def _sizes(self) -> tuple[int, int, int]:
        outputs, inputs, _ = self._weight.shape
        return inputs * self._groups, outputs, max(self._span - self._stride, 0)

    def _check_length(self, length: int) -> None:
        # Else the number of outputs would depend on the past, and differ between the streams of a batch.
        if length % self._stride:
            raise ArgumentError(
                f"the length of a chunk must be a multiple of the stride {self._stride}, got {length}"
            )

    def _convolve(self, samples: cb.Tensor) -> cb.Tensor:
        samples = samples[..., max(self._stride - self._span, 0) :]  # A window ends where its stride does.
        return cb.conv1d(samples, self._weight, self._bias, self._stride, 0, self._dilation, self._groups)


class ConvTranspose1d(_Causal):
    """`cb.conv_transpose1d` without its unfinished tail, so that each sample gives `stride` outputs."""

    def _sizes(self) -> tuple[int, int, int]:
        inputs, outputs, _ = self._weight.shape
        return inputs, outputs * self._groups, (self._span - 1) // self._stride

    def _convolve(self, samples: cb.Tensor) -> cb.Tensor:
        # Remembering inputs, and not partial sums, leaves one op that rounds once. Its padding crops the
        # outputs that are known already, and those that later samples will add to.
        crop = self._context * self._stride
        extra = crop + self._stride - self._span
        return cb.conv_transpose1d(
            samples, self._weight, self._bias, self._stride, crop, extra, self._groups, self._dilation
        )
