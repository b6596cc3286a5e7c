"""What a MIMO detector takes and gives, and the linear detectors.

A detector is a module that maps an `Observation` to a `Detection`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from argand.phy.detection.soft_bits import max_log_llr
from argand.phy.transfers import constant
from argand.waveform import Constellation

MIN_INFORMATION = 1e-4
"""The least SINR that a stream is given, so that a dead one has finite outputs."""
MIN_SHARPNESS = 1e-2
"""A prior is never narrower than this share of what y leaves open: float32 would cancel."""


class Observation(NamedTuple):
    """y = H x + n, with unit-power symbols and noise that is white across antennas.

    Attributes:
        y: [frame, rx, element] complex.
        h: [frame, rx, stream, element] complex.
        noise_var: [frame, element], positive; E|n|^2 on one antenna.
        constellations: one for each stream.
        prior: [frame, stream, bit, element]; the decoder's LLRs, or None in the first pass. A
            detector may ignore them, and must not add them to its own.
    """

    y: Tensor
    h: Tensor
    noise_var: Tensor
    constellations: Sequence[Constellation]
    prior: Tensor | None = None


class Detection(NamedTuple):
    """A detector's estimates of the symbols and bits.

    Attributes:
        symbols: [frame, stream, element] complex, unbiased; 0 for a stream whose channel is zero.
        error_var: [frame, stream, element]; E|symbols - x|^2, limited to 10,000.
        llr: [frame, stream, bit, element]; zero past the number of bits that a stream has.
    """

    symbols: Tensor
    error_var: Tensor
    llr: Tensor

    @classmethod
    def of(
        cls, symbols: Tensor, error_var: Tensor, constellations: Sequence[Constellation]
    ) -> "Detection":
        """Add max-log soft bits to symbols whose errors are circular and Gaussian."""
        unit = units(constellations, symbols)
        amplitude = torch.stack([symbols.real / unit, symbols.imag / unit], 2)
        precision = (2 * unit**2 / error_var)[:, :, None]
        return cls(symbols, error_var, max_log_llr(amplitude, precision, constellations))


def units(constellations: Sequence[Constellation], like: Tensor) -> Tensor:
    """[stream, 1]: the amplitude of which each stream's I and Q are odd multiples."""
    return constant(tuple((each.unit,) for each in constellations), like.real.dtype, like.device)


def normal_equations(seen: Observation) -> tuple[Tensor, Tensor]:
    """H^H H [frame, element, stream, stream] and H^H y [frame, element, stream], over the noise."""
    h = seen.h.movedim(-1, 1)
    adjoint = h.mH / seen.noise_var[..., None, None]
    return adjoint @ h, (adjoint @ seen.y.mT[..., None])[..., 0]


def real_normal_equations(seen: Observation) -> tuple[Tensor, Tensor]:
    """G and b, such that odd integers a have log-likelihood b . a - a . G a / 2.

    Stream s has amplitudes 2s and 2s + 1. The shapes are [frame, element, amplitude, amplitude]
    and [frame, element, amplitude].
    """
    gram, matched = normal_equations(seen)
    unit = units(seen.constellations, gram)
    gram = (2 * unit * unit.T * gram).conj().resolve_conj()
    rows = [torch.view_as_real(gram * axis).flatten(-2) for axis in (1, 1j)]
    matched = 2 * unit * torch.view_as_real(matched)
    return torch.stack(rows, -2).flatten(-3, -2), matched.flatten(-2)


class LinearDetector(nn.Module):
    """Unbiased LMMSE, or zero forcing, with max-log soft bits.

    x = (H^H H / noise + ridge)^-1 H^H y / noise, and then each stream is divided by its gain.
    """

    def __init__(self, zero_forcing: bool = False) -> None:
        super().__init__()
        self.zero_forcing = zero_forcing
        self.ridge = 1e-6 if zero_forcing else 1.0  # a trace keeps a dead channel finite

    def forward(self, seen: Observation) -> Detection:
        gram, matched = normal_equations(seen)
        eye = torch.eye(gram.shape[-1], device=gram.device)
        covariance = torch.linalg.inv_ex(gram + self.ridge * eye).inverse
        information = 1 / covariance.diagonal(dim1=-2, dim2=-1).real
        sinr = (information - self.ridge).clamp(min=MIN_INFORMATION)
        symbols = (covariance @ matched[..., None])[..., 0] * (information / sinr)
        return Detection.of(symbols.mT, 1 / sinr.mT, seen.constellations)
