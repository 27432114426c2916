"""The Mimi audio codec, as `cobia.models.load` gives it, and its streams."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import cobia as cb
from cobia.core.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from cobia.models.checks import as_integer
from cobia.models.io.checkpoint import Checkpoint
from cobia.models.io.config import Config
from cobia.models.io.weights import Weights, widened
from cobia.models.mimi.config import Architecture, read_architecture
from cobia.models.mimi.layers import Conv, Layer, Residual, Transformer, load_decoder, load_encoder
from cobia.models.mimi.quantizer import Quantizer


class _Codec:
    """NumPy arrays are moved to the codec's device, and give NumPy arrays. A tensor must be there."""

    def __init__(
        self,
        architecture: Architecture,
        encoder: list[Layer],
        quantizer: Quantizer,
        decoder: list[Layer],
        device: str,
        dtype: Any,
    ) -> None:
        self._architecture = a = architecture
        self._encoder, self._quantizer, self._decoder = encoder, quantizer, decoder
        self.device, self.dtype = device, dtype
        self.sampling_rate, self.frame_size, self.codebooks = a.sampling_rate, a.frame_size, a.codebooks

    def encode(self, audio: Any, codebooks: int | None = None) -> Any:
        """The codes `(B, K, T)` of audio `(B, 1, L)`, from the first `codebooks`: by default, from all."""
        if isinstance(audio, np.ndarray):
            return self.encode(cb.asarray(audio, device=self.device), codebooks).numpy()
        channels = self._architecture.channels
        self._check("audio", audio, f"(B, {channels}, L)", range(channels, channels + 1))
        if not audio.dtype.is_floating_point:
            raise ArgumentTypeError(f"the audio must be floats from -1 to 1, got {audio.dtype}")
        count = self.codebooks if codebooks is None else as_integer(codebooks, "codebooks", least=1)
        if count > self.codebooks:
            raise ArgumentError(f"the model has {self.codebooks} codebooks, so it cannot give {count}")
        frames = self._frames(audio.shape[2])
        if not audio.numel():
            return cb.empty((len(audio), count, frames), dtype=cb.int64, device=self.device)
        return self._quantizer.encode(_run(self._encoder, audio.to(self.dtype)), count)

    def decode(self, codes: Any) -> Any:
        """The audio `(B, 1, T * frame_size)` of codes `(B, K, T)` from the first K codebooks."""
        if isinstance(codes, np.ndarray):
            audio = self.decode(cb.asarray(self._in_range(codes), device=self.device))
            return audio.to(widened(self.dtype)).numpy()
        self._check("codes", codes, f"(B, 1 to {self.codebooks}, T)", range(1, self.codebooks + 1))
        if codes.dtype not in (cb.int32, cb.int64):
            raise ArgumentTypeError(f"the codes must be int32 or int64, got {codes.dtype}")
        if not codes.numel():
            shape = len(codes), self._architecture.channels, codes.shape[2] * self.frame_size
            return cb.empty(shape, dtype=self.dtype, device=self.device)
        return _run(self._decoder, self._quantizer.decode(codes))

    def _frames(self, samples: int) -> int:
        return -(-samples // self.frame_size)

    def _check(self, name: str, x: Any, shape: str, rows: range) -> None:
        if not isinstance(x, cb.Tensor):
            raise ArgumentTypeError(f"the {name} must be a NumPy array or a Tensor, got {type(x).__name__}")
        if x.ndim != 3 or x.shape[1] not in rows:
            raise ArgumentError(f"the {name} must have shape {shape}, got {x.shape}")
        if x.device != self.device:
            raise ArgumentError(f"the model is on {self.device}, but got {name} on {x.device}; use .to()")

    def _in_range(self, codes: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        if codes.dtype.kind not in "iu":
            raise ArgumentTypeError(f"the codes must be integers, got {codes.dtype}")
        size = self._architecture.codebook_size
        if (out_of_range := codes[(codes < 0) | (codes >= size)]).size:
            raise OutOfRangeError(f"code {out_of_range[0]} is outside a codebook of {size}")
        return codes.astype(np.int64)


class Mimi(_Codec):
    """Encodes and decodes whole recordings, and makes streams."""

    def __init__(self, checkpoint: Checkpoint, config: Config, device: str, dtype: Any) -> None:
        a, weights = read_architecture(config), Weights(checkpoint, device, config)
        dtype = dtype or weights.dtype("decoder.layers.0.conv.weight")
        parameter = partial(weights.parameter, dtype=dtype)
        encoder, decoder = load_encoder(a, parameter), load_decoder(a, parameter)
        quantizer = Quantizer(a, partial(weights.parameter, dtype=widened(dtype)), dtype)
        for suffix in (".weight", ".bias", ".embed_sum"):
            weights.refuse_unused(suffix)
        super().__init__(a, encoder, quantizer, decoder, device, dtype)

    def __call__(self, audio: Any, codebooks: int | None = None) -> Any:
        """The audio as it comes out of the codec again."""
        return self.decode(self.encode(audio, codebooks))[..., : audio.shape[2]]

    def stream(self, batch: int = 1, frames: int = 1) -> Stream:
        """`batch` new streams. Chunks may have any number of frames, and those of `frames` cost least."""
        return Stream(self, as_integer(batch, "batch", least=1), as_integer(frames, "frames", least=1))

    def export(
        self,
        path: Any,
        *,
        batch: int = 1,
        frames: int = 1,
        codebooks: int | None = None,
        libraries: bool = True,
    ) -> None:
        """Write a program with a stream's `encode` and `decode` as entry points. Their audio is float32."""
        stream = self.stream(batch, frames)
        audio = cb.zeros((batch, self._architecture.channels, frames * self.frame_size), device=self.device)
        functions = {
            "encode": lambda audio: {"codes": stream.encode(audio, codebooks)},
            "decode": lambda codes: {"audio": stream.decode(codes).to(cb.float32)},
        }
        count = self.codebooks if codebooks is None else as_integer(codebooks, "codebooks", least=1)
        calls = {
            "encode": audio,
            "decode": cb.zeros((batch, count, frames), dtype=cb.int64, device=self.device),
        }
        cb.export(
            functions, calls, path, libraries=libraries, metadata={"sampling_rate": str(self.sampling_rate)}
        )


class Stream(_Codec):
    """The same layers, with a memory: each `encode` goes on from the last, and so does each `decode`."""

    def __init__(self, model: Mimi, batch: int, frames: int) -> None:
        self._batch = batch
        self._states: list[Any] = []
        encoder = self._streamed(model._encoder, frames * model.frame_size)
        decoder = self._streamed(model._decoder, frames)
        super().__init__(model._architecture, encoder, model._quantizer, decoder, model.device, model.dtype)

    def reset(self, stream: int | None = None) -> None:
        """Start one stream of the batch again, or all of them, in both directions."""
        for state in self._states:
            state.reset(stream)

    def _streamed(self, layers: list[Layer], length: int) -> list[Layer]:
        """`length` is that of the usual chunk, as it enters."""
        streamed: list[Layer] = []
        for layer in layers:
            if isinstance(layer, Residual):
                layer = Residual(*self._streamed([layer.first, layer.second], length))
            elif isinstance(layer, Transformer):
                self._states.append(layer.new_cache(self._batch, length))
                layer = replace(layer, cache=self._states[-1])
            elif isinstance(layer, Conv):
                self._states.append(layer.streamed(self._batch, length))
                length = length * layer.stride if layer.transposed else length // layer.stride
                layer = self._states[-1]
            streamed.append(layer)
        return streamed

    def _frames(self, samples: int) -> int:
        if samples % self.frame_size:
            raise ArgumentError(
                f"a stream takes whole frames of {self.frame_size} samples, got {samples}; pad the last one"
            )
        return super()._frames(samples)

    def _check(self, name: str, x: Any, shape: str, rows: range) -> None:
        super()._check(name, x, shape, rows)
        if len(x) != self._batch:
            raise ArgumentError(f"the stream has a batch of {self._batch}, but got {name} of shape {x.shape}")


def _run(layers: list[Layer], x: cb.Tensor) -> cb.Tensor:
    for layer in layers:
        x = layer(x)
    return x
