"""A small fixed basis for channels over a frame, and Gaussian-process algebra on it.

A stream's channel is modelled as a Gaussian process whose kernel is the Fourier transform of a
delay spectrum times that of a Doppler spectrum. Polynomials in time and prolate shapes in frequency
span all such kernels, so a fit has the same size however many elements it uses. Wide bands are cut
into overlapping tiles, which keeps the cost per element constant.

Coefficients are [frame, tile, stream, order * shape, rx]. They are fitted in double precision, as
the condition number is the SNR times the number of elements.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from argand.phy.tables import Tables
from argand.waveform import FrameLayout

TIME_ORDERS = 4
DOPPLER_CYCLES = np.sinh(np.linspace(-3, 3, 13)) * 0.08
"""Where Doppler spectra are sampled, in cycles per frame: densely near zero, out to 0.8."""

_TILE_TAPS = 28  # resolvable delays in one tile
_TILE_OVERLAP = 1 / 8
_SHAPE_CUTOFF = 1e-6


class Spectra(NamedTuple):
    """A kernel for each stream.

    Attributes:
        delay: [frame, tile, stream, delay]; channel power at each delay, over the noise.
        doppler: [frame, tile, stream, shift]; shares that add up to one.
    """

    delay: Tensor
    doppler: Tensor


def delay_reach_samples(layout: FrameLayout) -> float:
    """How far either side of the frame's timing an echo is modelled.

    A little over half a prefix, unless the pilots are too far apart to tell such delays apart.
    """
    reach = 0.6 * layout.guard_samples + 1
    for own in layout.training != 0:
        bins = np.flatnonzero(own.any(0))
        spacing = np.median(np.diff(bins)) if bins.size > 1 else layout.fft_size
        # Streams that only a cover code across frequency separates share the delay axis.
        sample = bins[bins.size // 2]
        sharing = layout.training[:, own[:, sample], sample]
        cover = sharing.any(1).sum() / np.linalg.matrix_rank(sharing)
        reach = min(reach, 0.48 * layout.fft_size / (spacing * cover))
    return float(reach)


class ChannelBasis(Tables):
    """The basis for one layout. Unless `moving`, the channel is constant over the frame.

    Attributes:
        in_time, in_frequency: [symbol, order] and [bin of a tile, shape], real and of unit power.
        shifts, echoes: [order, shift] and [shape, delay]; pure Doppler shifts and delays on them.
        broad_doppler, broad_delay: spectra that admit everything that is modelled.
        tile_bins: [tile, bin of a tile]; indices into the band.
    """

    in_time: Tensor
    in_frequency: Tensor
    shifts: Tensor
    echoes: Tensor
    broad_doppler: Tensor
    broad_delay: Tensor
    tile_bins: Tensor
    stitch: Tensor
    time_pairs: Tensor
    frequency_pairs: Tensor

    def __init__(self, layout: FrameLayout, moving: bool = True) -> None:
        super().__init__()
        bins, reach = layout.subcarriers.size, delay_reach_samples(layout)
        width = min(bins, int(_TILE_TAPS * layout.fft_size / (2 * reach)))
        tiles = 1 + int(np.ceil((bins - width) / (width * (1 - _TILE_OVERLAP))))
        starts = np.linspace(0, bins - width, tiles).round().astype(int)
        owner = abs(np.arange(bins)[:, None] - starts - (width - 1) / 2).argmin(1)

        step = layout.fft_size / (2 * width)  # twice a tile's resolution
        count = max(2, round(reach / step))
        delays = step * np.arange(-count, count + 1)
        offsets = np.arange(width) - (width - 1) / 2
        echoes = np.exp(-2j * np.pi * offsets[:, None] * delays / layout.fft_size)
        broad_delay = np.exp(-3 * (delays / delays[-1]) ** 4)
        strength, shapes = np.linalg.eigh(((echoes * broad_delay) @ echoes.conj().T).real)
        in_frequency = shapes[:, strength > _SHAPE_CUTOFF * strength[-1]] * width**0.5

        time = layout.symbol_times * moving
        self.orders = min(TIME_ORDERS, layout.symbols) if moving else 1
        q, r = np.linalg.qr(np.vander(time, self.orders, increasing=True))
        in_time = q * np.sign(r.diagonal()) * layout.symbols**0.5
        shifts = np.exp(2j * np.pi * time[:, None] * DOPPLER_CYCLES)
        broad_doppler = np.exp(-4 * abs(DOPPLER_CYCLES))
        self.keep(
            in_time=in_time,
            in_frequency=in_frequency,
            shifts=in_time.T @ shifts / layout.symbols,
            echoes=in_frequency.T @ echoes / width,
            broad_doppler=broad_doppler / broad_doppler.sum(),
            broad_delay=broad_delay / broad_delay.sum(),
            tile_bins=starts[:, None] + np.arange(width),
            stitch=owner * width + np.arange(bins) - starts[owner],
            time_pairs=(in_time[:, :, None] * in_time[:, None]).reshape(layout.symbols, -1),
            frequency_pairs=(in_frequency[:, :, None] * in_frequency[:, None]).reshape(width, -1),
        )

    def prior(self, spectra: Spectra) -> Tensor:
        """The covariance of the coefficients: [frame, tile, stream, coefficient, coefficient]."""
        in_time = (self.shifts * spectra.doppler[..., None, :]) @ self.shifts.mH
        in_frequency = (self.echoes * spectra.delay[..., None, :]) @ self.echoes.mH
        product = in_time[..., :, None, :, None] * in_frequency[..., None, :, None, :]
        return product.flatten(-4, -3).flatten(-2)

    def normal_equations(self, matched: Tensor, energy: Tensor) -> tuple[Tensor, Tensor]:
        """Each stream's least-squares problem, from values on the whole grid.

        Args:
            matched: [frame, rx, stream, symbol, bin]; conj(x) y.
            energy: [frame, stream, symbol, bin]; |x|^2.
        Returns:
            The Gram matrix, shaped like `prior`, and the right-hand side, like coefficients.
        """
        by_pair = (self.time_pairs.T @ energy.double())[..., self.tile_bins].movedim(-2, 1)
        gram = (by_pair @ self.frequency_pairs).unflatten(-2, (self.orders, -1))
        gram = gram.unflatten(-1, (len(self.echoes), -1)).transpose(-3, -2)
        by_order = (self.in_time.T.cfloat() @ matched)[..., self.tile_bins].cdouble()
        right = torch.einsum("frsvtb,bk->ftsvkr", by_order, self.in_frequency.cdouble())
        return gram.flatten(-4, -3).flatten(-2).cdouble(), right.flatten(3, 4)

    def response(self, coefficients: Tensor) -> Tensor:
        """Coefficients -> the channel [frame, rx, stream, symbol, bin]."""
        shaped = coefficients.cfloat().unflatten(3, (self.orders, -1))
        tiled = torch.einsum("ftsvkr,bk->frsvtb", shaped, self.in_frequency.cfloat())
        by_order = torch.view_as_real(tiled.flatten(-2)[..., self.stitch]).flatten(-2)
        return torch.view_as_complex((self.in_time.float() @ by_order).unflatten(-1, (-1, 2)))

    def variance(self, covariance: Tensor) -> Tensor:
        """Covariance of the coefficients -> error variance [frame, stream, symbol, bin]."""
        shaped = covariance.real.unflatten(4, (self.orders, -1)).unflatten(3, (self.orders, -1))
        by_pair = shaped.transpose(4, 5).flatten(3, 4).flatten(4) @ self.frequency_pairs.T
        by_pair = by_pair.movedim(1, -2).flatten(-2)[..., self.stitch]
        return (self.time_pairs @ by_pair).float().clamp(min=0)


def posterior(prior: Tensor, gram: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and covariance of coefficients in unit noise. The prior may be singular."""
    system = prior @ gram + torch.eye(prior.shape[-1], device=prior.device)
    covariance = torch.linalg.solve_ex(system, prior).result
    return covariance @ right, covariance
