"""The passes of a recurrent layer through cuDNN, as calls."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from cobia.core import dtypes
from cobia.core.device import Device
from cobia.core.plan import Call, Launcher
from cobia.driver.context import get_context
from cobia.driver.streams import Stream

if TYPE_CHECKING:
    from cobia.cudnn.rnn import Network


class RnnLayer(NamedTuple):
    """All that cuDNN's descriptors are made from."""

    cell: str
    sizes: tuple[int, ...]  # As in `cudnn.rnn.Sizes`.
    dtype: str
    algorithm: str
    tf32: bool
    training: bool

    def network(self, device: Device) -> Network:
        from cobia.cudnn.handle import handle_for
        from cobia.cudnn.rnn import Network, Sizes

        sizes, dtype = Sizes(*self.sizes), getattr(dtypes, self.dtype)
        with get_context(device.ordinal):
            handle = handle_for(device.ordinal)
            return Network(
                handle, self.cell, sizes, dtype, self.algorithm, tf32=self.tf32, training=self.training
            )


@dataclass(frozen=True)
class CudnnRnnForward(Call[Stream]):
    """The c's are null but for an LSTM, and the reserve but in training."""

    layer: RnnLayer

    def load(self, device: Device) -> Launcher[Stream]:
        network = self.layer.network(device)

        def launch(addresses: tuple[int, ...], stream: Stream) -> None:
            x, weights, h0, c0, y, hn, cn, reserve, workspace = addresses
            network.forward(stream.handle, x, weights, (h0, c0), y, (hn, cn), workspace, reserve)

        return get_context(device.ordinal).guard(launch)


@dataclass(frozen=True)
class CudnnRnnBackward(Call[Stream]):
    """It overwrites the reserve, and adds to the weights' gradient unless that is null."""

    layer: RnnLayer

    def load(self, device: Device) -> Launcher[Stream]:
        network = self.layer.network(device)

        def launch(addresses: tuple[int, ...], stream: Stream) -> None:
            x, weights, h0, c0, y, d_y, d_hn, d_cn, d_x, d_h0, d_c0, d_weights, reserve, workspace = addresses
            network.backward_data(
                stream.handle, weights, (h0, c0), y, d_y, (d_hn, d_cn), d_x, (d_h0, d_c0), workspace, reserve
            )
            if d_weights:
                network.add_weight_gradients(stream.handle, x, h0, y, d_weights, workspace, reserve)

        return get_context(device.ordinal).guard(launch)
