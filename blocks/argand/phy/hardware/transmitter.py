"""Each stream's transmitter: an I/Q image, carrier leakage, and then an amplifier.

    u = x + image conj(x) + leakage        sent = u + amplifier's distortion of u

All of it acts on the time signal, which is rebuilt from pilots and soft decisions. What it adds is
linear in a few coefficients, [stream, TERMS]: the image, the leakage, and the amplifier's shapes.
"""

import numpy as np
import torch
from torch import Tensor, nn

from argand.nn import power
from argand.phy.estimation.beams import fast_size
from argand.phy.hardware.amplifier import SHAPES
from argand.phy.hardware.regression import less_gain, weighed_sum
from argand.phy.tables import Tables

AMPLIFIER = slice(2, None)
TERMS = 2 + SHAPES
USUAL_AMPLITUDE = 0.05
"""Of an image or leakage whose coefficient is one, relative to the signal."""
CURVE_AMPLITUDES = np.linspace(0.05, 3, 60)
"""Over the RMS. A signal is seldom higher, so a fit says little there."""


class TransmitterShapes(Tables):
    """What each coefficient adds to a grid.

    Args:
        subcarriers: the frequency of each bin, in spacings from the carrier.
        used_bins: how many of them carry unit power.
        amplifier: see `argand.phy.hardware.amplifier`.
    """

    mirror: Tensor
    has_mirror: Tensor
    carrier: Tensor
    to_envelope: Tensor

    def __init__(self, subcarriers: np.ndarray, used_bins: int, amplifier: nn.Module) -> None:
        super().__init__()
        self.amplifier = amplifier
        self.used_bins = used_bins
        # At about twice the band's width, no third-order product folds back into it.
        self.samples = fast_size(1.85 * len(subcarriers))
        mirror = -subcarriers - subcarriers[0]
        has_mirror = (mirror >= 0) & (mirror < len(mirror))
        slope = np.linspace(-1, 1, len(subcarriers)) * 3**0.5
        self.keep(
            mirror=mirror * has_mirror,
            has_mirror=(USUAL_AMPLITUDE * has_mirror).astype(np.complex64),
            carrier=(USUAL_AMPLITUDE * used_bins**0.5 * (subcarriers == 0)).astype(np.complex64),
            to_envelope=(np.stack([slope**0, slope])[:, None, None] / used_bins**0.5).astype(
                np.complex64
            ),
        )

    def forward(
        self, x: Tensor, x_var: Tensor, coefficients: Tensor | np.ndarray, fitted: Tensor
    ) -> Tensor:
        """
        Args:
            x, x_var: [stream, symbol, bin]; the mean and variance of what the modulator was given.
            coefficients: [stream, TERMS]; as known so far, since the amplifier sees the first two.
            fitted: as `less_gain` takes it.
        Returns:
            [stream, TERMS, symbol, bin].
        """
        image = x.index_select(2, self.mirror).conj() * self.has_mirror
        linear = torch.stack([image, self.carrier.expand_as(x)], 1)
        u = x + weighed_sum(linear, coefficients[:, : AMPLIFIER.start])
        s, slope = torch.fft.ifft(u * self.to_envelope, self.samples, norm="forward")
        doubt = (x_var.sum(-1, keepdim=True) / self.used_bins).clamp(max=1)
        spectra = torch.fft.fft(self.amplifier(s, slope, doubt), norm="ortho")
        in_band = spectra[..., : x.shape[-1]] * (self.used_bins / self.samples) ** 0.5
        return less_gain(torch.cat([linear, in_band], 1), u, fitted)


def less_tilt(shapes: Tensor, x: Tensor, coefficients: np.ndarray, fitted: Tensor) -> Tensor:
    """Shapes less their gain's slope across the band, which the channel has, as it has the gain.

    A network's shapes may have any slope, since its training fits a filter beside them. The other
    arguments are those that made the shapes.
    """
    u = x + weighed_sum(shapes[:, : AMPLIFIER.start], coefficients[:, : AMPLIFIER.start])
    frequencies = torch.linspace(-1, 1, x.shape[-1], device=x.device)
    tilt = less_gain((u * frequencies)[:, None], u, fitted)[:, 0]
    return less_gain(shapes, tilt, fitted * frequencies)


def amplifier_gains(amplifier: nn.Module, coefficients: Tensor) -> Tensor:
    """The complex gain [stream, amplitude] at each of CURVE_AMPLITUDES, over the mean gain."""
    s = coefficients.new_tensor(CURVE_AMPLITUDES)
    shapes = amplifier(s[None, None], 0 * s[None, None], s.real.new_zeros(1, 1, 1))[0, :, 0]
    added = coefficients[:, AMPLIFIER] @ shapes / s
    weight = s.real**3 * (-power(s)).exp()  # each amplitude's share of a Gaussian signal's power
    return 1 + added - (added * weight).sum(1, keepdim=True) / weight.sum()
