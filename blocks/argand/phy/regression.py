"""Kernel regression of the channel on the pilots: y = sum over streams of h x, plus noise.

Streams that share pilots form a group, and are fitted jointly. Received pilots are
[frame, rx, tile, group, pilot].
"""

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn

from argand.nn import power
from argand.phy.basis import TIME_ORDERS, ChannelBasis, Spectra, posterior
from argand.phy.noise import noise_covariance, scatter_matrix
from argand.phy.tables import Tables
from argand.waveform import FrameLayout

_NOMINAL_SNR = 1e3  # regularises the fit that measures the noise


def _stream_groups(training: np.ndarray) -> np.ndarray:
    """[group, member]: streams that are coupled by shared pilots. Unequal groups merge into one."""
    active = (training != 0).reshape(len(training), -1)
    count, labels = connected_components(active @ active.T)
    equal = np.ptp(np.bincount(labels)) == 0
    return np.argsort(labels, kind="stable").reshape(count if equal else 1, -1)


class PilotRegression(Tables):
    """Everything about the fit that the layout fixes.

    Attributes:
        noise_samples: the degrees of freedom that `noise` has.
        pilot_energy: [tile, stream].
        order_energy: [tile, stream, TIME_ORDERS]; how well the pilots show each change over time.
    """

    pilot_energy: Tensor
    order_energy: Tensor
    pilot_index: Tensor
    pilot_mask: Tensor
    matched: Tensor
    gram: Tensor
    modes: Tensor
    mode_gain: Tensor
    mode_coefficients: Tensor
    grouped: Tensor
    ungrouped: Tensor

    def __init__(self, layout: FrameLayout) -> None:
        super().__init__()
        training = layout.training[..., layout.band].astype(complex)
        # Pilots that all lie close together say nothing of the rest of the frame.
        span = min(np.ptp(layout.symbol_times[own.any(1)]) for own in training)
        self.basis = basis = ChannelBasis(layout, moving=span >= 0.25)
        in_time, in_frequency = basis.in_time.numpy(), basis.in_frequency.numpy()
        tile_bins, groups = basis.tile_bins.numpy(), _stream_groups(training)

        tiled = np.moveaxis(training[..., tile_bins], 2, 0)  # [tile, stream, symbol, bin]
        sent = tiled[:, groups].reshape(len(tiled), *groups.shape, -1)
        present = sent.any(2)
        # Each tile and group lists its pilots first; rows of zeros pad the lists to one length.
        listed = np.argsort(~present, kind="stable")[..., : present.sum(-1).max()]
        symbol, offset = np.divmod(listed, tile_bins.shape[1])
        mask = np.take_along_axis(present, listed, -1)
        x = np.take_along_axis(sent, listed[:, :, None], -1)
        design = np.einsum("tgmp,tgpv,tgpk->tgpmvk", x, in_time[symbol], in_frequency[offset])
        design = design.reshape(*listed.shape, -1)
        adjoint = design.conj().swapaxes(-1, -2)

        # Under the broad kernel, a fit at any SNR only scales the modes of this decomposition.
        power_of_axis, axes = np.linalg.eigh(
            basis.prior(Spectra(basis.broad_delay, basis.broad_doppler))
        )
        root = np.kron(np.eye(groups.shape[1]), axes * power_of_axis.clip(0) ** 0.5)
        modes, singular, right = np.linalg.svd(design @ root, full_matrices=False)
        self.noise_samples = float(mask.sum() - (1 - 1 / (1 + _NOMINAL_SNR * singular**2)).sum())

        energy = (abs(tiled) ** 2).sum(-1)
        order_gram = np.einsum("tsn,nv,nw->tsvw", energy, in_time, in_time)
        order_energy = np.linalg.eigvalsh(order_gram)[..., ::-1].clip(0)
        self.keep(
            pilot_energy=energy.sum(-1) + 1e-6,
            order_energy=np.pad(order_energy, [(0, 0), (0, 0), (0, TIME_ORDERS - basis.orders)]),
            pilot_index=symbol * training.shape[2] + offset + tile_bins[:, :1, None],
            pilot_mask=mask,
            matched=adjoint,
            gram=adjoint @ design,
            modes=modes,
            mode_gain=singular**2,
            mode_coefficients=root @ right.conj().swapaxes(-1, -2) * singular[..., None, :],
            grouped=groups,
            ungrouped=np.argsort(groups.ravel()),
        )

    def gather(self, y: Tensor) -> Tensor:
        """Grids [frame, rx, symbol, bin] -> received pilots."""
        return y.flatten(2)[..., self.pilot_index].cdouble() * self.pilot_mask

    def noise(self, pilots: Tensor) -> Tensor:
        """The noise covariance [frame, rx, rx], from what no plausible channel explains."""
        explained = 1 - 1 / (1 + _NOMINAL_SNR * self.mode_gain)
        fit = torch.einsum("tgpm,frtgm->frtgp", self.modes, explained * self._project(pilots))
        received = power(pilots).flatten(2).sum(-1) / self.pilot_mask.sum()
        return noise_covariance(scatter_matrix(pilots - fit), self.noise_samples, received)

    def broad_fit(self, pilots: Tensor) -> tuple[Tensor, Tensor]:
        """Fit whitened pilots under the broad kernel.

        Returns:
            Coefficients, and the channel power [frame, tile, stream] in units of the noise.
        """
        excess = power(pilots).mean(1).sum(-1) - self.pilot_mask.sum(-1)
        snr = (excess / self.pilot_energy[:, self.grouped].sum(-1)).clamp(min=0.03)
        weight = snr[..., None] / (1 + snr[..., None] * self.mode_gain)
        scaled = weight[:, None] * self._project(pilots)
        coefficients = torch.einsum("tgcm,frtgm->ftgcr", self.mode_coefficients, scaled)
        per_stream = snr.repeat_interleave(self.grouped.shape[1], -1)[..., self.ungrouped]
        return self._ungroup(coefficients), per_stream

    def taps(self, coefficients: Tensor) -> Tensor:
        """Impulse responses [frame, tile, stream, rx, TIME_ORDERS, delay], in noise near one."""
        shaped = coefficients.unflatten(3, (self.basis.orders, -1))
        taps = torch.einsum("ftsvkr,kd->ftsrvd", shaped, self.basis.echoes.conj())
        taps = taps * self.pilot_energy.sqrt()[..., None, None, None]
        return nn.functional.pad(taps.cfloat(), (0, 0, 0, TIME_ORDERS - self.basis.orders))

    def fit(self, pilots: Tensor, spectra: Spectra) -> tuple[Tensor, Tensor]:
        """Each stream's coefficients and their covariance, given whitened pilots."""
        members = self.grouped.shape[1]
        own = torch.eye(members, device=pilots.device)[:, None, :, None]
        prior = self.basis.prior(spectra)[:, :, self.grouped][..., None, :] * own
        right = torch.einsum("tgcp,frtgp->ftgcr", self.matched, pilots)
        mean, covariance = posterior(prior.flatten(3, 4).flatten(4), self.gram, right)
        by_member = covariance.unflatten(4, (members, -1)).unflatten(3, (members, -1))
        covariance = by_member.diagonal(dim1=3, dim2=5).movedim(-1, 3).flatten(3, 4)
        return self._ungroup(mean), self._ungroup(covariance)

    def _project(self, pilots: Tensor) -> Tensor:
        return torch.einsum("tgpm,frtgp->frtgm", self.modes.conj(), pilots)

    def _ungroup(self, values: Tensor) -> Tensor:
        """[frame, tile, group, member * row, column] -> [frame, tile, stream, row, column]"""
        return values.unflatten(3, (self.grouped.shape[1], -1)).flatten(2, 3)[:, :, self.ungrouped]
