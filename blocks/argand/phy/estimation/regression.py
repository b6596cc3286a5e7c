"""Kernel regression of the channel on the pilots: y = sum over streams of h x, plus noise.

The unknowns are one function of frequency for each stream and order. Those that the pilots couple,
such as streams under one cover code, form a group and are fitted jointly. Polynomials that are
orthogonal on a stream's pilots keep its orders apart whenever its pilot symbols use the same bins.
"""

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn

from argand.field import posterior
from argand.nn import power
from argand.phy.estimation.basis import TIME_ORDERS, DelayBasis, polynomials
from argand.phy.estimation.noise import noise_covariance, scatter_matrix
from argand.phy.tables import Tables
from argand.waveform import FrameLayout

_BROAD_ORDERS = np.array([1, 0.1, 0.01, 0.001])  # power of each, under the broad kernel
_SEEN = 0.02  # an order with less of its power on the pilots than this is not fitted
# The fit that measures the noise assumes the first of these SNRs that leaves it a residual. Lower
# ones would take too much signal for noise, which does more harm than seeing none.
_NOMINAL_SNRS, _NOISE_SAMPLES = (1e4, 3e3, 1e3, 300, 100, 30, 10, 1e4), 0.5


def _groups(coupling: np.ndarray) -> np.ndarray:
    """[group, member], from which unknowns touch which. Unequal groups merge into one."""
    count, labels = connected_components(coupling)
    equal = np.ptp(np.bincount(labels)) == 0
    return np.argsort(labels, kind="stable").reshape(count if equal else 1, -1)


class PilotRegression(Tables):
    """Everything about the fit that the layout fixes.

    `matched` is always the result of `match`, or that with its antennas mixed.

    Attributes:
        in_time: [stream, symbol, order]; the polynomials.
        orders: how many of them the pilots show.
        order_energy: [tile, stream, order]; the pilot energy that bears on each.
        broad: [order, delay]; spectra that admit everything that is modelled.
        explained: [tile, group, mode]; the share of each mode that `noise` takes for signal.
        noise_samples: the degrees of freedom that `noise` has.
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
        self.basis = basis = DelayBasis(layout)
        training = layout.training[..., layout.band].astype(complex)
        tile_bins, shapes = basis.tile_bins.numpy(), basis.shapes.numpy()
        in_time = np.stack([polynomials(layout, (abs(own) ** 2).sum(1)) for own in training])
        order_energy = np.einsum("sntb,snv->tsv", abs(training[..., tile_bins]) ** 2, in_time**2)
        share = order_energy.sum(0) / order_energy.sum(0)[:, :1]
        self.orders = int((share.min(0) > _SEEN).cumprod().sum())

        rows = np.flatnonzero(training.any((0, 2)))
        design = training[:, None, rows] * in_time[:, rows, : self.orders].swapaxes(1, 2)[..., None]
        unknowns = design.reshape(-1, *design.shape[2:])
        by_bin = np.einsum("inb,jnb->ijb", unknowns.conj(), unknowns, optimize=True)
        size = np.sqrt(np.einsum("iib->ib", by_bin).real.max(1))
        groups = _groups(abs(by_bin).max(2) > 1e-5 * np.outer(size, size))
        within = by_bin[groups[:, :, None], groups[:, None]][..., tile_bins]
        gram = np.einsum("gijtb,bk,bl->tgikjl", within, shapes, shapes, optimize=True)
        gram = gram.reshape(*gram.shape[:2], -1, gram.shape[2] * gram.shape[3])

        # Under the broad kernel, a fit at any SNR only scales the modes of this decomposition.
        strength, axes = np.linalg.eigh(basis.prior(basis.broad).numpy())
        scales = np.sqrt(_BROAD_ORDERS[groups % self.orders])
        root = np.stack([np.kron(np.diag(own), axes * strength.clip(0) ** 0.5) for own in scales])
        gain, modes = np.linalg.eigh(root.conj().swapaxes(1, 2) @ gram @ root)
        uses = training[:, rows].any(0) * np.bincount(tile_bins.ravel())  # tiles overlap
        self._elements = int(uses.sum())
        # Where a free fit would explain every pilot, its least likely shapes must count as noise.
        gain = gain.clip(0)
        for snr in _NOMINAL_SNRS:
            explained = 1 - (1 + snr * gain) ** -2.0
            self.noise_samples = max(0.1, float(self._elements - explained.sum()))
            if self.noise_samples >= _NOISE_SAMPLES:
                break
        self.keep(
            in_time=in_time,
            order_energy=order_energy + 1e-6,
            broad=np.outer(_BROAD_ORDERS, basis.broad.numpy()),
            rows=rows,
            despread=design.conj(),
            root_uses=np.sqrt(uses),
            gram=gram,
            modes=root @ modes,
            mode_gain=gain,
            explained=explained,
            grouped=groups,
            ungrouped=np.argsort(groups.ravel()),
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
        covariance = self._own_blocks(covariance)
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
        precision = self._own_blocks(self.gram - self.gram @ covariance @ self.gram)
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
        own = torch.eye(self.grouped.shape[1], device=matched.device)[:, None, :, None]
        priors = self.basis.prior(spectra[..., : self.orders, :]).flatten(2, 3)[:, :, self.grouped]
        return posterior(
            (priors[..., None, :] * own).flatten(3, 4).flatten(4), self.gram, self._group(matched)
        )

    def _own_blocks(self, matrices: Tensor) -> Tensor:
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
