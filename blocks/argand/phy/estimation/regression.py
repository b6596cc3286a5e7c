"""Kernel regression of the channel on the pilots: y = sum over streams of h x, plus noise.

For one group of unknowns in one tile, the whitened pilots are y = X c + n. The spectra s give c the
prior covariance P = E diag(s) E^H, where E holds pure echoes. Then

    covariance = (P X^H X + I)^-1 P        mean = covariance X^H y

as in Rasmussen and Williams, "Gaussian processes for machine learning", section 2.1.
`argand.phy.estimation.design` says what groups and modes are.
"""

import numpy as np
import torch
from torch import Tensor, nn

from argand.field import posterior
from argand.nn import power
from argand.phy.estimation.basis import TIME_ORDERS, DelayBasis
from argand.phy.estimation.design import BROAD_ORDERS, pilot_design
from argand.phy.estimation.noise import noise_covariance, scatter_matrix
from argand.phy.tables import Tables
from argand.waveform import FrameLayout


class PilotRegression(Tables):
    """A `PilotDesign` as tensors, and the fits that use it.

    `matched` is always X^H y, as `match` gives it, or that with its antennas mixed.

    Attributes:
        broad: [order, delay]; spectra that admit everything that is modelled.
    """

    in_time: Tensor
    order_energy: Tensor
    broad: Tensor
    rows: Tensor
    despread: Tensor
    root_uses: Tensor
    gram: Tensor
    modes: Tensor
    mode_gain: Tensor
    explained: Tensor
    grouped: Tensor
    ungrouped: Tensor

    def __init__(self, layout: FrameLayout) -> None:
        super().__init__()
        design = pilot_design(layout)
        self.basis = DelayBasis(design.tiling)
        self.orders = design.orders
        self.noise_samples = design.noise_samples
        self._elements = int(design.uses.sum())
        gram = np.array([[each.gram for each in row] for row in design.patterns], complex)
        modes = np.array([[each.modes for each in row] for row in design.patterns], complex)
        self.keep(
            in_time=design.in_time,
            order_energy=design.order_energy,
            broad=np.outer(BROAD_ORDERS, design.tiling.tile.broad),
            rows=design.rows,
            despread=design.regressors.conj(),
            root_uses=np.sqrt(design.uses),
            gram=gram * design.pilot_scale[:, None, None],
            modes=modes * np.sqrt(design.prior_scale)[:, None, None],
            mode_gain=design.gain,
            explained=design.explained,
            grouped=design.groups,
            ungrouped=np.argsort(design.groups.ravel()),
        )

    def match(self, y: Tensor) -> Tensor:
        """Correlate grids [frame, rx, symbol, bin] with every unknown's pilots; as coefficients."""
        despread = torch.einsum(
            "frnb,svnb->frsvb", y[:, :, self.rows].to(torch.cdouble), self.despread
        )
        return self.basis.analyse(despread)

    def noise(self, y: Tensor, matched: Tensor) -> Tensor:
        """The noise covariance [frame, rx, rx], from what no plausible channel explains."""
        received = scatter_matrix(y[:, :, self.rows].to(torch.cdouble) * self.root_uses)
        removed = (self.explained / (self.mode_gain + 1e-300)).sqrt()[..., None]
        explained = scatter_matrix(
            (removed * (self.modes.mH @ self._group(matched))).movedim(-1, 1)
        )
        level = received.diagonal(dim1=1, dim2=2).real / self._elements
        return noise_covariance(received - explained, self.noise_samples, level)

    def broad_fit(self, matched: Tensor) -> tuple[Tensor, Tensor]:
        """Fit whitened pilots under the broad kernel.

        Returns:
            Impulse responses [frame, tile, stream, rx, order, delay] with noise near unit power,
            and the channel's power over the noise [frame, tile].
        """
        projected = self.modes.mH @ self._group(matched)
        # A mode's power is its gain for the noise, plus the SNR times that gain squared.
        excess = power(projected).mean(-1) / (self.mode_gain + 1e-9) - 1
        counts = self.mode_gain > 1e-4 * self.mode_gain.amax((1, 2), keepdim=True)
        snr = ((excess * counts).sum((2, 3)) / (self.mode_gain.sum((1, 2)) + 1e-9)).clamp(min=0.03)
        weight = 1 / (1 / snr[..., None, None] + self.mode_gain)
        coefficients = self._ungroup(self.modes @ (weight[..., None] * projected))
        taps = coefficients.to(torch.cfloat).movedim(-1, 3) @ self.basis.echoes.conj().to(
            torch.cfloat
        )
        taps = taps * self.order_energy[:, :, None, : self.orders, None].sqrt().float()
        return nn.functional.pad(taps, (0, 0, 0, TIME_ORDERS - self.orders)), snr

    def fit(self, matched: Tensor, spectra: Tensor) -> tuple[Tensor, Tensor]:
        """From whitened pilots: coefficients, and error variance [frame, stream, symbol, bin]."""
        mean, covariance = self._posterior(matched, spectra)
        covariance = self._diagonal_blocks(covariance)
        fitted = self.basis.variance(covariance)
        # What the pilots do not show is all error.
        unseen = spectra[..., self.orders :, :].sum(-1).mean(1).float()
        by_order = torch.cat([fitted, unseen[..., None].expand(-1, -1, -1, fitted.shape[-1])], 2)
        return self._ungroup(mean), self.in_time.float().square() @ by_order

    def improve(self, matched: Tensor, spectra: Tensor) -> Tensor:
        """One fixed-point step towards the spectra under which the pilots are likeliest.

        At each delay, it compares the power left unexplained with what the spectra expect.
        """
        mean, covariance = self._posterior(matched, spectra)
        left = self._ungroup(self._group(matched) - self.gram @ mean)
        found = power(left.mT @ self.basis.echoes.conj()).mean(-2)
        precision = self._diagonal_blocks(self.gram - self.gram @ covariance @ self.gram)
        expected = (precision.flatten(-2) @ self.basis.echo_pairs.mH).real.clamp(min=1e-30)
        # Few antennas make a noisy ratio, so it is pooled with the other streams' and damped.
        ratio = found / expected
        seen = (
            spectra[..., : self.orders, :]
            * ((ratio + ratio.mean(2, keepdim=True)) / 2).clamp(0.05, 20) ** 0.7
        )
        return torch.cat(
            [seen, 1e-4 * seen[..., :1, :].expand(-1, -1, -1, TIME_ORDERS - self.orders, -1)], -2
        )

    def _posterior(self, matched: Tensor, spectra: Tensor) -> tuple[Tensor, Tensor]:
        block_diagonal = torch.eye(self.grouped.shape[1], device=matched.device)[:, None, :, None]
        priors = self.basis.prior(spectra[..., : self.orders, :]).flatten(2, 3)[:, :, self.grouped]
        return posterior(
            (priors[..., None, :] * block_diagonal).flatten(3, 4).flatten(4),
            self.gram,
            self._group(matched),
        )

    def _diagonal_blocks(self, matrices: Tensor) -> Tensor:
        """Each group's matrix -> its diagonal blocks [frame, tile, stream, order, shape, shape]."""
        members = self.grouped.shape[1]
        by_member = matrices.unflatten(4, (members, -1)).unflatten(3, (members, -1))
        return self._ungroup(by_member.diagonal(dim1=3, dim2=5).movedim(-1, 3).flatten(3, 4))

    def _group(self, values: Tensor) -> Tensor:
        """[frame, tile, stream, order, shape, n] -> [frame, tile, group, member * shape, n]"""
        return values.flatten(2, 3)[:, :, self.grouped].flatten(3, 4)

    def _ungroup(self, values: Tensor) -> Tensor:
        by_member = values.unflatten(3, (self.grouped.shape[1], -1)).flatten(2, 3)
        return by_member[:, :, self.ungrouped].unflatten(2, (-1, self.orders))
