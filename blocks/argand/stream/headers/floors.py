"""What lies under frames of very different power: each antenna's DC, and its noise.

The front end's survey cannot see a DC beside a strong frame, and yet it can hide a weak one.
"""

from dataclasses import replace

import numpy as np

from argand.kernels.cpu.sync.floors import FLOOR, remove_dc
from argand.runtime.items import Samples

_UNEVEN = 4.0  # the ratio of two antennas' noise powers, from which they are weighted


class Floors:
    """Follows one stream."""

    def __init__(self) -> None:
        self._floors = np.zeros(0, FLOOR)

    def without_dc(self, item: Samples) -> Samples:
        """The next samples, as they come from the source."""
        if item.restarted or item.values.shape[1] != len(self._floors):
            self._floors = np.zeros(item.values.shape[1], FLOOR)
        values = np.require(item.values, np.complex64, ["C", "W", "A"])
        return replace(item, values=remove_dc(values, item.first_sample, self._floors))

    def gains(self, antennas: int) -> np.ndarray:
        """[antenna]: powers of two, after which no antenna's recent noise drowns the others."""
        weight = self._floors["weight"] / (self._floors["blocks"] + 1e-9)
        noisiest = weight[weight > 0].min(initial=np.inf)
        if len(weight) != antennas or weight.max() <= _UNEVEN * noisiest:
            return np.ones(antennas, np.float32)
        halvings = np.log2(weight.max() / np.where(weight > 0, weight, weight.max())) / 2
        return np.exp2(-halvings.round()).astype(np.float32)
