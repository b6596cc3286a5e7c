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

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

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
    training = layout.training[..., layout.band]
    for sends in training != 0:
        bins = np.flatnonzero(sends.any(0))
        spacing = np.ptp(bins) / (bins.size - 1) if bins.size > 1 else layout.fft_size
        # Streams that only a cover code across frequency separates share the delay axis.
        sample = bins[bins.size // 2]
        sharing = training[:, sends[:, sample], sample]
        cover = sharing.any(1).sum() / np.linalg.matrix_rank(sharing)
        reach = min(reach, 0.48 * layout.fft_size / (spacing * cover))
    return float(reach)


def eigh(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rising eigenvalues and the eigenvectors of a Hermitian matrix.

    From 26 rows up, NumPy's would wait for BLAS's threads, which takes up to tens of milliseconds
    while the cores are busy.
    """
    values, vectors = torch.linalg.eigh(torch.from_numpy(matrix))
    return values.numpy(), vectors.numpy()


def polynomials(layout: FrameLayout, weight: np.ndarray) -> np.ndarray:
    """[symbol, order]: of rising degree and unit power, and orthogonal under `weight` [symbol]."""
    relative = weight.astype(float) / weight.max()
    return _polynomials(layout.symbol_times.tobytes(), relative.tobytes()).copy()


@lru_cache(256)
def _polynomials(times: bytes, weight: bytes) -> np.ndarray:
    """Allocations with the same pilot symbols share these, whatever their width."""
    symbol_times = np.frombuffer(times)
    powers = np.vander(symbol_times, min(TIME_ORDERS, len(symbol_times)), increasing=True)
    r = np.linalg.qr(powers * np.sqrt(np.frombuffer(weight) + 1e-12)[:, None]).R
    basis = powers @ np.linalg.inv(r) * np.sign(r.diagonal())
    basis /= np.sqrt(np.mean(basis**2, 0))
    return np.pad(basis, [(0, 0), (0, TIME_ORDERS - basis.shape[1])])


@dataclass(frozen=True, eq=False)
class TileShapes:
    """The functions of frequency that span every modelled channel over one tile.

    Attributes:
        shapes: [bin of a tile, shape]; real, orthogonal and of unit power. The first `even` are
            symmetric about the tile's centre, and the rest antisymmetric.
        strength: [shape]; each one's variance under `broad`, under which they are independent.
        delays: [delay]; in samples, symmetric about zero.
        echoes: [shape, delay]; pure delays on those shapes. Real on the even, imaginary on the odd.
        broad: [delay]; a spectrum that admits every modelled delay, and adds up to one.
    """

    shapes: np.ndarray
    even: int
    strength: np.ndarray
    delays: np.ndarray
    echoes: np.ndarray
    broad: np.ndarray


@lru_cache(256)
def tile_shapes(width: int, fft_size: int, reach_samples: float) -> TileShapes:
    """The leading eigenvectors of the broad spectrum's kernel over `width` bins."""
    step = fft_size / (2 * width)  # twice a tile's resolution
    count = max(2, round(reach_samples / step))
    delays = step * np.arange(-count, count + 1)
    broad = np.exp(-3 * (delays / delays[-1]) ** 4)
    broad /= broad.sum()
    angles = -2 * np.pi / fft_size * np.outer(np.arange(width) - (width - 1) / 2, delays)
    cosines, sines = np.cos(angles), np.sin(angles)
    # The kernel is C C^T + S S^T, so the small matrices C^T C and S^T S give its eigenvectors.
    roots = [
        part[:, count:] * np.sqrt(broad * (1 + (delays > 0)))[count:] for part in (cosines, sines)
    ]
    spectra = [eigh(root.T @ root) for root in roots]
    cutoff = _SHAPE_CUTOFF * max(values[-1] for values, _ in spectra)
    strengths = [values[values > cutoff] / width for values, _ in spectra]
    even, odd = (
        root @ vectors[:, values > cutoff] / np.sqrt(strength)
        for root, (values, vectors), strength in zip(roots, spectra, strengths, strict=True)
    )
    echoes = np.vstack([even.T @ cosines, 1j * (odd.T @ sines)]) / width
    return TileShapes(
        np.hstack([even, odd]), even.shape[1], np.concatenate(strengths), delays, echoes, broad
    )


class Tiling:
    """How a layout's band is cut into tiles.

    Attributes:
        starts: [tile]; each one's first bin in the band.
        bins: [tile, bin of a tile]; indices into the band.
        owner: [bin]; the tile whose centre is nearest, and which gives the channel there.
    """

    def __init__(self, layout: FrameLayout) -> None:
        bins, reach = layout.subcarriers.size, delay_reach_samples(layout)
        widest = int(_TILE_TAPS * layout.fft_size / (2 * reach))
        tiles = max(1, int(np.ceil((bins / widest - _TILE_OVERLAP) / (1 - _TILE_OVERLAP))))
        self.width = int(np.ceil(bins / (tiles - (tiles - 1) * _TILE_OVERLAP)))
        self.starts = np.linspace(0, bins - self.width, tiles).round().astype(int)
        self.bins = self.starts[:, None] + np.arange(self.width)
        borders = (self.starts[1:] + self.starts[:-1] + self.width - 1) / 2
        self.owner = np.searchsorted(borders, np.arange(bins))
        self.tile = tile_shapes(self.width, layout.fft_size, reach)


class DelayBasis(Tables):
    """The frequency side of the basis: a `Tiling` as tensors, and the maps that use it."""

    shapes: Tensor
    echoes: Tensor
    tile_bins: Tensor
    stitch: Tensor
    shape_pairs: Tensor
    echo_pairs: Tensor

    def __init__(self, tiling: Tiling) -> None:
        super().__init__()
        shapes, echoes, owner = tiling.tile.shapes, tiling.tile.echoes, tiling.owner
        self.keep(
            shapes=shapes,
            echoes=echoes,
            tile_bins=tiling.bins,
            stitch=owner * tiling.width + np.arange(len(owner)) - tiling.starts[owner],
            shape_pairs=np.einsum("bk,bl->bkl", shapes, shapes).reshape(tiling.width, -1),
            echo_pairs=np.einsum("kd,ld->dkl", echoes, echoes.conj()).reshape(echoes.shape[1], -1),
        )

    def prior(self, spectra: Tensor) -> Tensor:
        """[..., delay] -> the covariance of the coefficients [..., shape, shape]."""
        parts = spectra.double() @ torch.view_as_real(self.echo_pairs).flatten(1)
        return torch.view_as_complex(parts.unflatten(-1, (len(self.echoes), -1, 2)))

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
