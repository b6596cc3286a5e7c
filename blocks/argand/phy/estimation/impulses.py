"""Impulsive noise: clipped peaks, sample glitches, switching spikes.

An impulse spreads over every bin of its symbol, where it looks like ordinary noise. Once the
decided signal is subtracted, it stands out in time and can be taken away.
"""

import torch
from scipy import special
from torch import Tensor

from argand.nn import power

_FALSE_ALARM = 1e-4  # per sample of Gaussian noise


def impulse_threshold(antennas: int) -> float:
    """The energy of a sample, summed over antennas, that is no chance; over the usual energy."""
    return float(special.gammainccinv(antennas, _FALSE_ALARM)) / antennas


def find_impulses(residual: Tensor, white: Tensor, fft_size: int) -> Tensor:
    """The part of `residual` [frame, rx, symbol, bin] that is impulses; `white` is it whitened."""
    antennas = residual.shape[1]
    energy = power(torch.fft.ifft(white, fft_size)).sum(1, keepdim=True)
    # Against the frame's own level, as decisions may have absorbed noise or added to it.
    typical = energy.mean((2, 3), keepdim=True).clamp(
        min=antennas * residual.shape[-1] / fft_size**2
    )
    threshold = typical * impulse_threshold(antennas)
    share = (1 - (threshold / energy.clamp(min=1e-30)) ** 2).relu()

    def in_band(samples: Tensor) -> Tensor:
        return torch.fft.fft(samples)[..., : residual.shape[-1]]

    # The band shows only part of an impulse's height, and a second step finds most of the rest.
    first = torch.fft.ifft(residual, fft_size) * share
    return in_band((first + torch.fft.ifft(residual - in_band(first), fft_size)) * share)
