"""A receiver's own faults, which act on each antenna's samples: clipping, and an I/Q image.

A converter clips I and Q apart, on axes that turn with the carrier offset. So the signal is taken
back to the very samples of its FFT windows. There, what clipping takes away at any level is close
to a sum of a few hinges, each of them rounded by the doubt about the sample.
"""

import numpy as np
import torch
from torch import Tensor

from argand.phy.hardware.transmitter import USUAL_AMPLITUDE
from argand.phy.ofdm.demodulator import fft_windows, spin
from argand.phy.tables import Tables
from argand.waveform import FrameLayout

HINGES = 1.2, 1.7, 2.2, 2.8  # in standard deviations of I or Q
TERMS = len(HINGES) + 1
LEAST_ROUNDING = 0.04  # a variance, which lets neighbouring hinges stand in for one between them
DOUBT_ROUNDING = 0.7  # makes a hyperbola as round as a hinge's mean under Gaussian doubt


class WindowTables(Tables):
    """Where a layout's FFT windows and bins lie."""

    times: Tensor
    ramp: Tensor
    lowest_bin: Tensor

    def __init__(self, layout: FrameLayout) -> None:
        super().__init__()
        windows, ramp = fft_windows(layout)
        cycles = layout.subcarriers[0] * np.arange(layout.fft_size) / layout.fft_size
        self.keep(
            times=windows / layout.fft_size,
            ramp=ramp[:, layout.band],
            lowest_bin=np.exp(2j * np.pi * cycles).astype(np.complex64),
        )


class Windows:
    """Undoes and redoes the demodulation of a frame whose carrier was `cfo` subcarriers off."""

    def __init__(self, tables: WindowTables, cfo: float) -> None:
        starts, within = tables.times[:, :1], tables.times[0] - tables.times[0, 0]
        self.ramp = tables.ramp
        self.carrier = spin(cfo * starts) * (spin(cfo * within) * tables.lowest_bin)

    def samples(self, grid: Tensor) -> Tensor:
        """[..., symbol, bin] -> [..., symbol, sample]"""
        size = self.carrier.shape[-1]
        return torch.fft.ifft(grid * self.ramp.conj(), size, norm="ortho") * self.carrier

    def grid(self, samples: Tensor) -> Tensor:
        """The reverse, which drops what lies outside the band."""
        spectrum = torch.fft.fft(samples * self.carrier.conj(), norm="ortho")
        return spectrum[..., : self.ramp.shape[-1]] * self.ramp


def converter_shapes(samples: Tensor, level: Tensor, doubt: Tensor) -> Tensor:
    """[rx, TERMS, symbol, sample]

    Args:
        samples: [rx, symbol, sample].
        level: [rx]; their mean power.
        doubt: [rx, symbol]; the variance of their errors.
    """
    parts = torch.view_as_real(samples)[:, None]
    rounding = (DOUBT_ROUNDING * doubt + LEAST_ROUNDING * level[:, None])[
        :, None, :, None, None
    ] / 2
    knees = ((level[:, None] / 2).sqrt() * level.new_tensor(HINGES))[..., None, None, None]
    above, below = (((parts + side * knees).square() + rounding).sqrt() for side in (-1, 1))
    hinges = torch.view_as_complex(parts / 2 + (above - below) / 4)
    return torch.cat([hinges, USUAL_AMPLITUDE * samples.conj()[:, None]], 1)
