"""A small fixed basis for channels over a frame.

    h(t, f) = sum over orders v of  polynomial_v(t) g_v(f)

Each g_v is a Gaussian process whose kernel is the Fourier transform of a delay spectrum. Order 0 is
the mean channel and higher orders are ever faster changes, so the spectra together are its
delay-Doppler spectrum. A few prolate shapes span all such kernels, which makes a fit the same size
however many elements it uses. Wide bands are cut into overlapping tiles, so that the cost per
element stays constant.

Spectra are [frame, tile, stream, order, delay], in units of the noise, and coefficients are
[frame, tile, stream, order, shape, rx]. Fits run in double precision, as their condition number is
the SNR times the number of elements.
"""

import numpy as np
import torch
from torch import Tensor

from argand.field import waves
from argand.phy.tables import Tables
from argand.waveform import FrameLayout

TIME_ORDERS = 4
_TILE_TAPS = 24  # resolvable delays in one tile
_TILE_OVERLAP = 1 / 8
_SHAPE_CUTOFF = 1e-6


def delay_reach_samples(layout: FrameLayout) -> float:
    """How far either side of the frame's timing an echo is modelled.

    A little over half a prefix, unless the pilots are too far apart to tell such delays apart.
    """
    reach = 0.6 * layout.guard_samples + 1
    for own in layout.training != 0:
        bins = np.flatnonzero(own.any(0))
        spacing = np.ptp(bins) / (bins.size - 1) if bins.size > 1 else layout.fft_size
        # Streams that only a cover code across frequency separates share the delay axis.
        sample = bins[bins.size // 2]
        sharing = layout.training[:, own[:, sample], sample]
        cover = sharing.any(1).sum() / np.linalg.matrix_rank(sharing)
        reach = min(reach, 0.48 * layout.fft_size / (spacing * cover))
    return float(reach)


def polynomials(layout: FrameLayout, weight: np.ndarray) -> np.ndarray:
    """[symbol, order]: of rising degree and unit power, and orthogonal under `weight` [symbol]."""
    powers = np.vander(layout.symbol_times, min(TIME_ORDERS, layout.symbols), increasing=True)
    r = np.linalg.qr(powers * np.sqrt(weight / weight.max() + 1e-12)[:, None]).R
    basis = powers @ np.linalg.inv(r) * np.sign(r.diagonal())
    basis /= np.sqrt(np.mean(basis**2, 0))
    return np.pad(basis, [(0, 0), (0, TIME_ORDERS - basis.shape[1])])


class DelayBasis(Tables):
    """The frequency side of the basis.

    Attributes:
        shapes: [bin of a tile, shape], real and of unit power.
        echoes: [shape, delay]; pure delays on those shapes.
        frequencies: [delay, 1]; the same, as an `argand.field.SpectralKernel` over bins has them.
        broad: [delay]; a spectrum that admits every modelled delay, and adds up to one.
        tile_bins: [tile, bin of a tile]; indices into the band.
    """

    shapes: Tensor
    echoes: Tensor
    frequencies: Tensor
    broad: Tensor
    tile_bins: Tensor
    stitch: Tensor
    shape_pairs: Tensor
    echo_pairs: Tensor

    def __init__(self, layout: FrameLayout) -> None:
        super().__init__()
        bins, reach = layout.subcarriers.size, delay_reach_samples(layout)
        widest = int(_TILE_TAPS * layout.fft_size / (2 * reach))
        tiles = max(1, int(np.ceil((bins / widest - _TILE_OVERLAP) / (1 - _TILE_OVERLAP))))
        width = int(np.ceil(bins / (tiles - (tiles - 1) * _TILE_OVERLAP)))
        starts = np.linspace(0, bins - width, tiles).round().astype(int)
        owner = abs(np.arange(bins)[:, None] - starts - (width - 1) / 2).argmin(1)

        step = layout.fft_size / (2 * width)  # twice a tile's resolution
        count = max(2, round(reach / step))
        delays = step * np.arange(-count, count + 1)
        offsets = np.arange(width) - (width - 1) / 2
        frequencies = -2 * np.pi / layout.fft_size * delays[:, None]
        responses = waves(torch.from_numpy(offsets[:, None]), torch.from_numpy(frequencies)).numpy()
        broad = np.exp(-3 * (delays / delays[-1]) ** 4)
        strength, shapes = np.linalg.eigh(((responses * broad) @ responses.conj().T).real)
        shapes = shapes[:, strength > _SHAPE_CUTOFF * strength[-1]] * width**0.5
        echoes = shapes.T @ responses / width
        self.keep(
            shapes=shapes,
            echoes=echoes,
            frequencies=frequencies,
            broad=broad / broad.sum(),
            tile_bins=starts[:, None] + np.arange(width),
            stitch=owner * width + np.arange(bins) - starts[owner],
            shape_pairs=np.einsum("bk,bl->bkl", shapes, shapes).reshape(width, -1),
            echo_pairs=np.einsum("kd,ld->dkl", echoes, echoes.conj()).reshape(len(delays), -1),
        )

    def prior(self, spectra: Tensor) -> Tensor:
        """[..., delay] -> the covariance of the coefficients [..., shape, shape]."""
        parts = spectra.double() @ torch.view_as_real(self.echo_pairs).flatten(1)
        return torch.view_as_complex(parts.unflatten(-1, (len(self.echoes), -1, 2)))

    def gram(self, energy: Tensor) -> Tensor:
        """|x|^2 on each bin [..., bin] -> the Gram matrices [..., tile, shape, shape]."""
        pairs = energy[..., self.tile_bins].double() @ self.shape_pairs
        return pairs.unflatten(-1, (len(self.echoes), -1))

    def analyse(self, values: Tensor) -> Tensor:
        """Correlate [frame, rx, stream, order, bin] with each shape; arranged as coefficients."""
        projected = values[..., self.tile_bins].to(torch.cdouble) @ self.shapes.to(torch.cdouble)
        return projected.permute(0, 4, 2, 3, 5, 1)

    def response(self, coefficients: Tensor, in_time: Tensor) -> Tensor:
        """With polynomials [stream, symbol, order] -> h [frame, rx, stream, symbol, bin]."""
        tiled = coefficients.to(torch.cfloat).permute(0, 5, 2, 3, 1, 4) @ self.shapes.T.to(
            torch.cfloat
        )
        by_order = torch.view_as_real(tiled.flatten(-2)[..., self.stitch]).flatten(-2)
        return torch.view_as_complex((in_time.float() @ by_order).unflatten(-1, (-1, 2)))

    def variance(self, covariance: Tensor) -> Tensor:
        """[frame, tile, stream, order, shape, shape] -> [frame, stream, order, bin]"""
        tiled = covariance.real.flatten(-2) @ self.shape_pairs.T
        return tiled.movedim(1, -2).flatten(-2)[..., self.stitch].float().clamp(min=0)
