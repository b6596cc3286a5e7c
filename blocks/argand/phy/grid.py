"""What a user's network is given, if it looks at whole frames."""

import inspect
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from argand.phy.detection import Detection, LinearDetector, Observation
from argand.waveform import Constellation


class Grid(NamedTuple):
    """Synchronised frames after the FFT: y = H x + n on every resource element.

    Attributes:
        y: [frame, rx, symbol, bin] complex, scaled to unit power in each frame.
        pilots: [stream, symbol, bin] complex; the known values of x, and zero elsewhere.
        data_mask: [symbol, bin] bool; true where every stream sends data.
        h: [frame, rx, stream, symbol, bin] complex; least squares at the pilots, interpolated.
        noise_power: [frame]; an estimate of E|n|^2 on one antenna.
        constellations: one for each stream. An estimator is given none.
    """

    y: Tensor
    pilots: Tensor
    data_mask: Tensor
    h: Tensor
    noise_power: Tensor
    constellations: Sequence[Constellation] = ()

    def lmmse(self, h: Tensor, noise_power: Tensor | None = None) -> Detection:
        """Equalise and demap the data with this channel, differentiably.

        `noise_power` is [frame], and by default the grid's. The results have the grid's last two
        axes in place of `element`, and are zero off the data.
        """
        y, h = self.on_data(self.y), self.on_data(h)
        noise_power = self.noise_power if noise_power is None else noise_power
        noise_var = noise_power[:, None].expand(-1, y.shape[-1])
        found = LinearDetector()(Observation(y, h, noise_var, self.constellations))
        return Detection(*map(self.on_grid, found))

    def on_data(self, values: Tensor) -> Tensor:
        """[..., symbol, bin] -> [..., element]"""
        return values.flatten(-2).index_select(-1, self._data_index())

    def on_grid(self, values: Tensor) -> Tensor:
        """[..., element] -> [..., symbol, bin], with zeros off the data."""
        empty = values.new_zeros(*values.shape[:-1], self.data_mask.numel())
        return empty.index_copy(-1, self._data_index(), values).unflatten(-1, self.data_mask.shape)

    def _data_index(self) -> Tensor:
        return self.data_mask.flatten().nonzero()[:, 0]


def takes_two_inputs(network: nn.Module) -> bool:
    """Whether its `forward` can be called with two arguments."""
    try:
        inspect.signature(network.forward).bind(None, None)
    except TypeError:
        return False
    return True
