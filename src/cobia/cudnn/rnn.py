"""One layer of a recurrent network, for sequences of equal length that lie densely, time first."""

from __future__ import annotations

from ctypes import byref, c_size_t, c_void_p
from typing import NamedTuple

from cobia.core.dtypes import DType
from cobia.cudnn import raw
from cobia.cudnn.enums import MathType
from cobia.cudnn.handle import Handle
from cobia.cudnn.typed.descriptor import TensorDescriptor
from cobia.cudnn.typed.dropout import Dropout
from cobia.cudnn.typed.recurrent import RNN, Sequences

States = tuple[int, int]  # The addresses of h and c. Only an LSTM has the latter.


class Sizes(NamedTuple):
    steps: int
    batch: int
    inputs: int
    hidden: int
    width: int  # Of h: less than `hidden` with a projection.
    directions: int


class Network:
    """A layer's descriptors. `weight_space`, `workspace` and `reserve` are the bytes that its calls need."""

    def __init__(
        self,
        handle: Handle,
        cell: str,
        sizes: Sizes,
        dtype: DType,
        algorithm: str,
        *,
        tf32: bool,
        training: bool,
    ) -> None:
        self.dtype, self.algorithm, self.has_cell = dtype, algorithm, cell == "lstm"
        self._handle = handle
        self._mode = raw.CUDNN_FWD_MODE_TRAINING if training else raw.CUDNN_FWD_MODE_INFERENCE
        lengths = (sizes.steps,) * sizes.batch
        self._x, self._y = (
            Sequences(dtype, sizes.steps, lengths, features).pointer
            for features in (sizes.inputs, sizes.directions * sizes.width)
        )
        self._h, self._c = (
            TensorDescriptor((sizes.directions, sizes.batch, features), dtype).pointer
            for features in (sizes.width, sizes.hidden)
        )
        self._dropout = Dropout._blank()
        # cuDNN's default lets float32 be rounded to TF32.
        exact = MathType.DEFAULT if tf32 else MathType.FMA
        weight_space, workspace, reserve = c_size_t(), c_size_t(), c_size_t()
        with handle.lock:
            raw.cudnnSetDropoutDescriptor(self._dropout.pointer, handle.pointer, 0.0, None, 0, 0)
            self._rnn = RNN(
                cell,
                sizes.inputs,
                sizes.hidden,
                bidirectional=sizes.directions == 2,
                projection=sizes.width,
                dropout=self._dropout,
                algorithm=algorithm,
                dtype=dtype,
                math_type=MathType.TENSOR_OP if dtype.is_half else exact,
            ).pointer
            raw.cudnnGetRNNWeightSpaceSize(handle.pointer, self._rnn, byref(weight_space))
            raw.cudnnGetRNNTempSpaceSizes(
                handle.pointer, self._rnn, self._mode, self._x, byref(workspace), byref(reserve)
            )
        self.weight_space, self.workspace = weight_space.value, workspace.value
        self.reserve = reserve.value if training else 0

    def offset(self, direction: int, gate: int, *, bias: bool) -> int:
        """In bytes, within the weight space. The input's gates come first, then h's, then the projection."""
        base, found = 1 << 20, c_void_p()  # cuDNN only adds to the address.
        asked, ignored = (TensorDescriptor._blank().pointer, byref(found)), (None, None)
        with self._handle.lock:
            raw.cudnnGetRNNWeightParams(
                self._handle.pointer, self._rnn, direction, self.weight_space, base, gate,
                *(ignored if bias else asked), *(asked if bias else ignored),
            )  # fmt: skip
        assert found.value is not None
        return found.value - base

    # No call passes lengths on the device: cuDNN takes them from the descriptors.

    def forward(
        self,
        stream: int,
        x: int,
        weights: int,
        first: States,
        y: int,
        last: States,
        workspace: int,
        reserve: int = 0,
    ) -> None:
        with self._handle.lock:
            self._handle.use(stream)
            raw.cudnnRNNForward(
                self._handle.pointer, self._rnn, self._mode, None, self._x, x, self._y, y,
                self._h, first[0], last[0], self._c, first[1], last[1],
                self.weight_space, weights, self.workspace, workspace, self.reserve, reserve,
            )  # fmt: skip

    def backward_data(
        self,
        stream: int,
        weights: int,
        first: States,
        y: int,
        d_y: int,
        d_last: States,
        d_x: int,
        d_first: States,
        workspace: int,
        reserve: int,
    ) -> None:
        """It overwrites the reserve with what `add_weight_gradients` needs."""
        with self._handle.lock:
            self._handle.use(stream)
            raw.cudnnRNNBackwardData_v8(
                self._handle.pointer, self._rnn, None, self._y, y, d_y, self._x, d_x,
                self._h, first[0], d_last[0], d_first[0], self._c, first[1], d_last[1], d_first[1],
                self.weight_space, weights, self.workspace, workspace, self.reserve, reserve,
            )  # fmt: skip

    def add_weight_gradients(
        self, stream: int, x: int, h0: int, y: int, d_weights: int, workspace: int, reserve: int
    ) -> None:
        with self._handle.lock:
            self._handle.use(stream)
            raw.cudnnRNNBackwardWeights_v8(
                self._handle.pointer, self._rnn, raw.CUDNN_WGRAD_MODE_ADD, None,
                self._x, x, self._h, h0, self._y, y,
                self.weight_space, d_weights, self.workspace, workspace, self.reserve, reserve,
            )  # fmt: skip
