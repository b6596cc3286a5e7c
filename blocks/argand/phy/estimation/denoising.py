"""Channel estimators in which a plain network cleans up the least-squares estimate.

Such a network, ours or a user's, is called with
    h: [link, symbol, bin] complex; one antenna and stream each, scaled to unit power,
    noise_var: [link, 1, 1]; the variance of the errors in h,
and returns a better h. The layout is not given, so it must take any number of symbols and bins.

A network whose `forward` takes a single argument gets a `Grid` instead, with all antennas and the
received values. It returns h [frame, rx, stream, symbol, bin].
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from argand.errors import ArgandError
from argand.nn import ComplexConv1d, ComplexLinear, ModReLU, Stacked, power
from argand.phy.estimation.basis import TIME_ORDERS
from argand.phy.estimation.kernel_estimator import ChannelEstimate
from argand.phy.estimation.least_squares import LeastSquaresEstimator
from argand.phy.grid import Grid, takes_two_inputs
from argand.phy.tables import Tables
from argand.waveform import FrameLayout

_WINDOW_BINS = 48  # what `Mlp` sees at once
_KEPT_BINS = 24  # the middle of that window, which it corrects


class _PlainNetwork(nn.Module):
    """Works along frequency, on the first few cosines over time, and adds its output to h.

    A second copy of the input is scaled by the noise, so that a complex network learns the SNR
    without a bias that would break its phase equivariance.
    """

    def correction(self, z: Tensor) -> Tensor:
        """[link, 2 * order, bin] -> [link, order, bin]"""
        raise NotImplementedError

    def forward(self, h: Tensor, noise_var: Tensor) -> Tensor:
        symbols = h.shape[1]
        times = (torch.arange(symbols, device=h.device) + 0.5) / symbols
        orders = torch.arange(TIME_ORDERS, device=h.device)
        cosines = (torch.pi * times[:, None] * orders).cos().to(torch.cfloat)
        z = cosines.T @ h / symbols
        return h + cosines @ self.correction(torch.cat([z, z * noise_var.clamp(max=1).sqrt()], 1))


def _chain(layers: Sequence[nn.Module], width: int, real: bool) -> nn.Module:
    """Join the layers by activations, and start from no correction at all."""
    chain = nn.Sequential(layers[0])
    for layer in layers[1:]:
        chain.extend([nn.ReLU() if real else ModReLU(width // 2, 0.02), layer])
    for weight in layers[-1].parameters():
        nn.init.zeros_(weight)
    return Stacked(chain) if real else chain


class Mlp(_PlainNetwork):
    """Three dense layers on overlapping windows of the band.

    Args:
        width: real numbers in each hidden layer, so half as many complex units.
        real: stack real and imaginary parts, and use real layers.
    """

    def __init__(self, width: int = 128, real: bool = False) -> None:
        super().__init__()
        sizes = [4 * TIME_ORDERS * _WINDOW_BINS, width, width, 2 * TIME_ORDERS * _KEPT_BINS]
        layers = [
            nn.Linear(a, b) if real else ComplexLinear(a // 2, b // 2) for a, b in pairwise(sizes)
        ]
        self.layers = _chain(layers, width, real)

    def correction(self, z: Tensor) -> Tensor:
        bins = z.shape[-1]
        margin = (_WINDOW_BINS - _KEPT_BINS) // 2
        padded = nn.functional.pad(z, (margin, margin + -bins % _KEPT_BINS))
        windows = padded.unfold(-1, _WINDOW_BINS, _KEPT_BINS).transpose(1, 2)
        kept = self.layers(windows.flatten(2).flatten(0, 1))
        return kept.view(len(z), -1, TIME_ORDERS, _KEPT_BINS).transpose(1, 2).flatten(2)[..., :bins]


class Cnn(_PlainNetwork):
    """Four dilated convolutions along frequency. The arguments are those of `Mlp`."""

    def __init__(self, width: int = 48, real: bool = False) -> None:
        super().__init__()
        sizes = [4 * TIME_ORDERS, width, width, width, 2 * TIME_ORDERS]
        layers = [
            nn.Conv1d(a, b, 5, padding="same", dilation=step)
            if real
            else ComplexConv1d(a // 2, b // 2, 5, dilation=step)
            for (a, b), step in zip(pairwise(sizes), (1, 4, 8, 2), strict=True)
        ]
        self.layers = _chain(layers, width, real)

    def correction(self, z: Tensor) -> Tensor:
        return self.layers(z)


class Denoiser(nn.Module):
    """A network, and a small model of the share of least squares' error that it leaves."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.error = nn.Sequential(nn.Linear(2, 8), nn.SiLU(), nn.Linear(8, 1))

    def forward(self, grid: Grid, error_var: Tensor) -> tuple[Tensor, Tensor]:
        """The better h, and the share of `error_var` [frame, rx, stream] that it leaves."""
        level = power(grid.h).mean((3, 4), keepdim=True) + 1e-20
        h = (grid.h * level.rsqrt()).flatten(0, 2)
        noise_var = (error_var[..., None, None] / level).clamp(1e-9, 1e3).flatten(0, 2)
        if takes_two_inputs(self.network):
            better = self._checked(self.network(h, noise_var), h)
        else:
            better = (self._checked(self.network(grid), grid.h) * level.rsqrt()).flatten(0, 2)
        moved = power(better.detach() - h).mean((1, 2), keepdim=True) / noise_var
        share = self.error(torch.cat([noise_var, moved + 0.01], -1).log() / 4).exp()
        return better.view_as(grid.h) * level.sqrt(), share.view_as(error_var)

    def _checked(self, better: object, h: Tensor) -> Tensor:
        if not isinstance(better, Tensor) or (better.shape, better.dtype) != (h.shape, h.dtype):
            name = type(self.network).__name__
            raise ArgandError(
                f"{name} must return a complex tensor shaped as its input h, here {[*h.shape]}"
            )
        return better


class DenoisingEstimator(Tables):
    """Least squares, and then a `Denoiser`."""

    pilots: Tensor
    data_mask: Tensor

    def __init__(self, layout: FrameLayout, denoiser: nn.Module) -> None:
        super().__init__()
        self.least_squares = LeastSquaresEstimator(layout)
        self.denoiser = denoiser
        self.keep(
            pilots=layout.known[..., layout.band].astype(np.complex64),
            data_mask=layout.data[:, layout.band],
        )

    def forward(self, y: Tensor) -> ChannelEstimate:
        """Estimate the channel from grids y [frame, rx, symbol, bin]."""
        rms = (power(y).mean((1, 2, 3), keepdim=True) + 1e-30).sqrt()
        rough: ChannelEstimate = self.least_squares(y := y / rms)
        noise = rough.noise_cov.diagonal(dim1=1, dim2=2).real
        grid = Grid(y, self.pilots, self.data_mask, rough.h, noise.mean(1))
        h, share = self.denoiser(grid, noise[..., None] * rough.error_var.mean((2, 3))[:, None])
        return rough._replace(
            h=h * rms[..., None],
            error_var=rough.error_var * share.mean(1)[..., None, None],
            noise_cov=rough.noise_cov * rms[:, 0] ** 2,
        )
