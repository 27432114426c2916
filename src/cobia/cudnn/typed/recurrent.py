"""Recurrent networks, on padded batches of sequences."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_double, c_int, c_size_t, c_uint32, c_void_p
from typing import Any

from cobia.core.arguments import as_float
from cobia.core.arrays import Array, T
from cobia.core.dtypes import DType, float32, uint8
from cobia.core.errors import ArgumentError, ArgumentTypeError
from cobia.core.layout import MAX_ALIGN, Shape
from cobia.core.tensor import Tensor
from cobia.cudnn import raw
from cobia.cudnn.enums import MathType, RNNAlgorithm, RNNBias, RNNMode
from cobia.cudnn.typed.call import Call, Handle, Layout, address
from cobia.cudnn.typed.descriptor import (
    Descriptor,
    TensorDescriptor,
    as_floating,
    as_lengths,
    as_size,
    as_sizes,
    invoke,
)
from cobia.cudnn.typed.dropout import Dropout


class Sequences(Descriptor):
    """A padded batch. With `zero_padding`, cuDNN writes zeros after the end of each sequence of a result."""

    kind = "RNNData"

    def __init__(
        self,
        dtype: DType,
        steps: int,
        lengths: Shape,
        features: int,
        *,
        batch_first: bool = False,
        zero_padding: bool = False,
    ) -> None:
        super().__init__()
        layout = raw.CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED
        if batch_first:
            layout = raw.CUDNN_RNN_DATA_LAYOUT_BATCH_MAJOR_UNPACKED
        fill = _ZERO if zero_padding else None
        invoke(
            raw.cudnnSetRNNDataDescriptor, self, dtype, layout, steps, len(lengths), features, lengths, fill
        )

    __repr__ = object.__repr__


_ZERO = bytes(8)  # In any dtype.


class RNN(Descriptor):
    """A stack of layers. Their weights lie in one flat array, of which `gate` gives views.

    `projection` is the width of an LSTM's h if that is less than `hidden_size`, and `clip` bounds its c.
    """

    kind = "RNN"

    def __init__(
        self,
        mode: RNNMode | str,
        input_size: int,
        hidden_size: int,
        *,
        layers: int = 1,
        bidirectional: bool = False,
        projection: int | None = None,
        bias: RNNBias | str = "double",
        dropout: Dropout | None = None,
        clip: tuple[float, float] | None = None,
        algorithm: RNNAlgorithm | str = "standard",
        dtype: Any = float32,
        math_type: MathType | str = "default",
    ) -> None:
        super().__init__()
        if dropout is not None and not isinstance(dropout, Dropout):
            raise ArgumentTypeError(f"dropout must be a cobia.cudnn.Dropout, got {type(dropout).__name__}")
        self._mode, self._dtype, self._dropout = RNNMode.of(mode), as_floating(dtype), dropout
        self._inputs, self._hidden = as_size(input_size, "input_size"), as_size(hidden_size, "hidden_size")
        self._width = self._hidden if projection is None else as_size(projection, "projection")
        self._layers, self._directions = as_size(layers, "layers"), 2 if bidirectional else 1
        if self._mode is not RNNMode.LSTM and (self._width != self._hidden or clip is not None):
            raise ArgumentError(f"only an LSTM has a projection or a clip, not {self._mode}")
        invoke(
            raw.cudnnSetRNNDescriptor_v8, self, RNNAlgorithm.of(algorithm), self._mode, RNNBias.of(bias),
            bool(bidirectional), raw.CUDNN_LINEAR_INPUT, self._dtype, self._dtype.accumulator,
            MathType.of(math_type), self._inputs, self._hidden, self._width, self._layers, dropout,
            raw.CUDNN_RNN_PADDED_IO_ENABLED,
        )  # fmt: skip
        if clip is not None:
            if not isinstance(clip, tuple | list) or len(clip) != 2:
                raise ArgumentTypeError(f"clip must be a lower and an upper bound, got {clip!r}")
            bounds = (as_float(bound, "each bound of clip") for bound in clip)
            invoke(raw.cudnnRNNSetClip_v9, self, raw.CUDNN_RNN_CLIP_MINMAX, *bounds)

    def settings(self) -> dict[str, Any]:
        algorithm, mode, bias, both, _, dtype, _, math_type, inputs, hidden, width, layers, _, _ = invoke(
            raw.cudnnGetRNNDescriptor_v8, self, RNNAlgorithm, RNNMode, RNNBias, bool, c_int, DType, DType,
            MathType, c_int, c_int, c_int, c_int, c_void_p, c_uint32,
        )  # fmt: skip
        clips, *bounds = invoke(raw.cudnnRNNGetClip_v9, self, bool, c_double, c_double)
        return {
            "mode": mode, "input_size": inputs, "hidden_size": hidden, "layers": layers,
            "bidirectional": both, "projection": None if width == hidden else width, "bias": bias,
            "dropout": self._dropout, "clip": tuple(bounds) if clips else None, "algorithm": algorithm,
            "dtype": dtype, "math_type": math_type,
        }  # fmt: skip

    def weight_count(self, handle: Handle) -> int:
        """The length of the flat array of weights."""
        with Call(handle, "RNN.weight_count") as call:
            return self._weight_shape(call)[0]

    def gate(self, handle: Handle, weights: Array[T], layer: int, index: int) -> tuple[T | None, T | None]:
        """Views of one gate's matrix and bias, or None for what it lacks.

        If the network is bidirectional, each direction counts as a `layer`. `index` runs through the gates on
        the input, then those on h, then the projection.
        """
        with _call(handle, "gate") as call:
            weights = call.input("weights", weights, self._weight_shape(call), self._dtype)
            layouts = TensorDescriptor._blank(), TensorDescriptor._blank()
            starts = call.query(
                raw.cudnnGetRNNWeightParams, self, as_size(layer, "layer", 0), weights.spec.nbytes,
                weights.address, as_size(index, "index", 0), layouts[0], c_void_p, layouts[1], c_void_p,
            )  # fmt: skip

            def view(start: int | None, layout: TensorDescriptor, ndim: int) -> T | None:
                if start is None:
                    return None
                spec = weights.spec.fresh(
                    layout.settings()["shape"][1 : 1 + ndim]
                )  # From (1, rows, columns).
                return call.leave(weights.view_as(spec, (start - weights.address) // self._dtype.itemsize))

            return view(starts[0], layouts[0], 2), view(starts[1], layouts[1], 1)

    def build_dynamic(self, handle: Handle, batch: int) -> None:
        """Compile the kernels of the algorithm "persist_dynamic" for one batch size."""
        with Call(handle, "RNN.build_dynamic") as call:
            call.query(raw.cudnnBuildRNNDynamic, self, as_size(batch, "batch"))

    def forward(
        self,
        handle: Handle,
        x: Array[T],
        weights: Array[T],
        *,
        hx: Array[T] | None = None,
        cx: Array[T] | None = None,
        lengths: Sequence[int] | None = None,
        batch_first: bool = False,
        training: bool = False,
    ) -> tuple[T, T, T | None, T | None]:
        """y, the last h, an LSTM's last c, and in training the reserve. Absent states are zeros."""
        with _call(handle, "forward") as call:
            x = call.input("x", x, dtype=self._dtype)
            batch = _Batch(self, call, "x", x, lengths, batch_first, training)
            weights = call.input("weights", weights, self._weight_shape(call))
            hx, cx = batch.states(hx=hx, cx=cx)
            y, (hy, cy) = call.result(batch.shapes["y"]), batch.new_states()
            reserve = call.result((batch.reserve,), uint8) if training else None
            if self._dropout is not None and training:
                self._dropout._advance_in(call)
            call.launch(
                raw.cudnnRNNForward, self, bool(training), None, batch.x, x.address, batch.y, y.address,
                batch.h, address(hx), hy.address, batch.c, address(cx), address(cy),
                *batch.spaces(weights, reserve),
            )  # fmt: skip
            return call.leave(y), call.leave(hy), call.leave(cy), call.leave(reserve)

    def backward_data(
        self,
        handle: Handle,
        y: Array[T],
        dy: Array[T],
        weights: Array[T],
        reserve: Array[T],
        *,
        hx: Array[T] | None = None,
        cx: Array[T] | None = None,
        dhy: Array[T] | None = None,
        dcy: Array[T] | None = None,
        lengths: Sequence[int] | None = None,
        batch_first: bool = False,
    ) -> tuple[T, T, T | None]:
        """The gradients of x, hx and cx. It overwrites `reserve` with what `backward_weights` needs."""
        with _call(handle, "backward_data") as call:
            y = call.input("y", y, dtype=self._dtype)
            batch = _Batch(self, call, "y", y, lengths, batch_first)
            dy = call.input("dy", dy, y.shape)
            weights = call.input("weights", weights, self._weight_shape(call))
            reserve = call.input("reserve", reserve, (batch.reserve,), uint8, written=True)
            (hx, cx), (dhy, dcy) = batch.states(hx=hx, cx=cx), batch.states(dhy=dhy, dcy=dcy)
            dx, (dhx, dcx) = call.zeroed(call.result(batch.shapes["x"])), batch.new_states()
            call.launch(
                raw.cudnnRNNBackwardData_v8, self, None, batch.y, y.address, dy.address, batch.x, dx.address,
                batch.h, *map(address, (hx, dhy, dhx)), batch.c, *map(address, (cx, dcy, dcx)),
                *batch.spaces(weights, reserve),
            )  # fmt: skip
            return call.leave(dx), call.leave(dhx), call.leave(dcx)

    def backward_weights(
        self,
        handle: Handle,
        x: Array[T],
        y: Array[T],
        reserve: Array[T],
        *,
        hx: Array[T] | None = None,
        lengths: Sequence[int] | None = None,
        batch_first: bool = False,
        add_to: Array[T] | None = None,
    ) -> T:
        """The gradient of the weights, after `backward_data`."""
        with _call(handle, "backward_weights") as call:
            x = call.input("x", x, dtype=self._dtype)
            batch = _Batch(self, call, "x", x, lengths, batch_first)
            y, (hx, _) = call.input("y", y, batch.shapes["y"]), batch.states(hx=hx, cx=None)
            reserve = call.input("reserve", reserve, (batch.reserve,), uint8, written=True)
            shape = self._weight_shape(call)
            if (sums := call.optional("add_to", add_to, shape, written=True)) is None:
                sums = call.zeroed(call.result(shape))
            call.launch(
                raw.cudnnRNNBackwardWeights_v8, self, raw.CUDNN_WGRAD_MODE_ADD, None, batch.x, x.address,
                batch.h, address(hx), batch.y, y.address, *batch.spaces(sums, reserve),
            )  # fmt: skip
            return call.leave(sums)

    def _weight_shape(self, call: Call) -> Shape:
        return (-(-call.size(raw.cudnnGetRNNWeightSpaceSize, self) // self._dtype.itemsize),)


def _call(handle: Handle, method: str) -> Call:
    return Call(handle, f"RNN.{method}", Layout.CONTIGUOUS, MAX_ALIGN)


class _Batch:
    """The descriptors and sizes that follow from the x or the y of one call."""

    def __init__(
        self,
        rnn: RNN,
        call: Call,
        name: str,
        given: Tensor,
        lengths: Any,
        batch_first: bool,
        training: bool = True,
    ) -> None:
        features = {"x": rnn._inputs, "y": rnn._directions * rnn._width}
        if given.ndim != 3 or given.shape[2] != features[name]:
            leading = "batch, steps" if batch_first else "steps, batch"
            raise ArgumentError(
                f"{name} must have shape ({leading}, {features[name]}), but has {given.shape}"
            )
        steps, batch = as_sizes(given.shape[1::-1] if batch_first else given.shape[:2], "each size")
        lengths = as_lengths(lengths, steps, batch)
        self._call, self._has_cell = call, rnn._mode is RNNMode.LSTM
        self.shapes = {each: (*given.shape[:2], size) for each, size in features.items()}
        self.x, self.y = (
            Sequences(rnn._dtype, steps, lengths, size, batch_first=batch_first, zero_padding=True)
            for size in features.values()
        )
        self._h, self._c = ((rnn._layers * rnn._directions, batch, n) for n in (rnn._width, rnn._hidden))
        self.h, self.c = TensorDescriptor(self._h, rnn._dtype), TensorDescriptor(self._c, rnn._dtype)
        self._workspace, self.reserve = call.query(
            raw.cudnnGetRNNTempSpaceSizes, rnn, bool(training), self.x, c_size_t, c_size_t
        )

    def states(self, **arrays: Array[Any] | None) -> tuple[Tensor | None, Tensor | None]:
        """Validate an h and a c, by their names."""
        (h_name, h), (c_name, c) = arrays.items()
        if c is not None and not self._has_cell:
            raise ArgumentError(f"only an LSTM takes {c_name}")
        return self._call.optional(h_name, h, self._h), self._call.optional(c_name, c, self._c)

    def new_states(self) -> tuple[Tensor, Tensor | None]:
        return self._call.result(self._h), self._call.result(self._c) if self._has_cell else None

    def spaces(self, weights: Tensor, reserve: Tensor | None) -> list[int | None]:
        """The last six arguments of each pass."""
        work = self._workspace, self._call.scratch(self._workspace).address
        kept = (0, None) if reserve is None else (self.reserve, reserve.address)
        return [weights.spec.nbytes, weights.address, *work, *kept]
