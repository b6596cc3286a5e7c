"""The sums over a frame's elements that a model of its radios is fitted with.

They hold nearly all of its arithmetic, so these are what a GPU replaces with kernels. Grids are
[rx or stream, symbol, bin], a channel h is [rx, stream, symbol, bin], and matrices across the
antennas are [rx, rx, bin].
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from argand.nn import power
from argand.phy.detection.soft_bits import soft_symbols
from argand.phy.estimation.beams import least_squares_step
from argand.phy.estimation.noise import whitener
from argand.phy.hardware.converter import converter_shapes
from argand.waveform import Constellation


class Operations:
    """In PyTorch."""

    def amplifier(self, model: nn.Module) -> nn.Module:
        """The form in which a model of `argand.phy.hardware.amplifier` is run."""
        return model

    def weigh(self, whiten: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For noise of the precision P = W^H W: P, P h, and h^H P h for each stream."""
        precision = self.mix(whiten.transpose(0, 1).conj(), whiten)
        weighted_h = self.mix(precision, h)
        return precision, weighted_h, (h.conj() * weighted_h).real.sum(0)

    def soft_symbols(
        self, llr: Tensor, coupling: Tensor, constellations: Sequence[Constellation]
    ) -> tuple[Tensor, Tensor]:
        """Means [stream, element]; and [2, stream, element], variances and their part in y.

        `coupling` is the factor by which the other streams raise each one's error variance. Errors
        of coupled streams cancel in y, by that factor.
        """
        (mean,), (variance,) = soft_symbols(llr[None], constellations)
        return mean, torch.stack([variance, variance / coupling.clamp(min=1)])

    def mix(self, matrices: Tensor, values: Tensor) -> Tensor:
        """Apply each bin's matrix to values [rx, ..., bin]."""
        return (matrices[:, :, None] * values.flatten(1, -2)).sum(1).view(values.shape)

    def match(self, h: Tensor, grid: Tensor) -> Tensor:
        """h^H grid, for each stream."""
        return (h.conj() * grid[:, None]).sum(0)

    def subtract(self, y: Tensor, h: Tensor, x: Tensor) -> Tensor:
        """y - h x"""
        return y - (h * x).sum(1)

    def spread(self, h: Tensor, x_var: Tensor) -> Tensor:
        """The variance of h x on each antenna."""
        return (power(h) * x_var).sum(1)

    def normal_equations(self, shapes: Tensor, matched: Tensor, gain: Tensor) -> Tensor:
        """[path, term, term + 1]: shapes^H (gain shapes), and beside that shapes^H matched."""
        sides = torch.cat([shapes * gain[:, None], matched[:, None]], 1)
        return shapes.flatten(2).conj() @ sides.flatten(2).mT

    def scatter(self, residual: Tensor, h: Tensor, x_var: Tensor, is_data: Tensor) -> Tensor:
        """[2, rx, rx, bin]: the sum of E[n n^H] over the data, and that of h h^H over all symbols.

        A doubtful decision has absorbed noise, which its variance puts back.
        """
        products = h[:, None] * h.conj()
        noise = residual[:, None] * residual.conj() * is_data + (products * x_var).sum(2)
        return torch.stack([noise.sum(2), products.sum((2, 3))])

    def whiten(self, covariances: Tensor, scatter: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """For candidates C [candidate, rx, rx, bin]: W with W C W^H = I, and each bin's cost.

        That is the negative log-likelihood of so many samples [bin] with this scatter.
        """
        whiten = whitener(covariances.movedim(-1, 1))
        misfit = ((whiten @ scatter.movedim(-1, 0)) * whiten.conj()).real.sum((2, 3))
        log_size = -2 * whiten.diagonal(dim1=2, dim2=3).real.log().sum(-1)
        return whiten.movedim(1, -1), counts * log_size + misfit

    def least_squares_step(
        self, h: Tensor, residual: Tensor, x: Tensor, x_var: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As in `argand.phy.estimation.beams`."""
        return least_squares_step(h, residual, x, x_var)

    def converter_shapes(self, samples: Tensor, level: Tensor, doubt: Tensor) -> Tensor:
        """As in `argand.phy.hardware.converter`."""
        return converter_shapes(samples, level, doubt)
