"""Phase noise within a symbol, which all antennas share.

    y(n) = exp(j phase(n)) signal(n) + noise

The phase is measured at a few points of every FFT window, and smoothed as a random walk.
"""

import numpy as np
import torch
from torch import Tensor

from argand.phy.estimation.phase import PhaseTracker
from argand.phy.tables import Tables

POINTS = 8  # in each symbol


class Oscillator(Tables):
    """For frames of so many symbols and samples. Phases are [symbol, POINTS], in radians."""

    shares: Tensor

    def __init__(self, symbols: int, samples: int) -> None:
        super().__init__()
        self.tracker = PhaseTracker(symbols * POINTS)
        places = (np.arange(samples) + 0.5) * POINTS / samples - 0.5
        shares = [np.interp(places, range(POINTS), point) for point in np.eye(POINTS)]
        self.keep(shares=np.array(shares, np.float32))  # [point, sample], for linear interpolation

    def added(self, samples: Tensor, phase: Tensor) -> Tensor:
        """What the phase adds to samples [rx, symbol, sample].

        The bilinear form of exp(j phase) is close at these angles, and needs no sine.
        """
        half = 0.5j * (phase @ self.shares)
        return samples * (2 * half / (1 - half))

    def fit(self, samples: Tensor, matched: Tensor, information: Tensor, phase: Tensor) -> Tensor:
        """One Newton step from `phase`.

        Args:
            samples, matched: [rx, symbol, sample]; the signal s, and C^-1 times the residual.
            information: [symbol]; the sum of s^H C^-1 s, as far as decisions leave it.
        """
        slope = POINTS * (samples.conj() * matched).imag.sum(0) @ self.shares.T
        usual = information.mean() + 1e-9
        measured = phase + slope / information.maximum(usual / 2)[:, None]
        smooth = self.tracker.smooth(measured.flatten().to(torch.cfloat), POINTS / (2 * usual))
        return smooth.real.view_as(phase)
