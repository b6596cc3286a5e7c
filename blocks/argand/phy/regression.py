"""Kernel regression of the channel over time and frequency.

On a pilot element, y(t, f) = sum_s h_s(t, f) x_s(t, f) + n. Each h_s is a Gaussian process whose
kernel is the Fourier transform of a delay spectrum times that of a Doppler spectrum. The fit is
done on coefficients of a small fixed basis that spans all such kernels, so its size does not
depend on the number of pilots. Streams that share pilots form a group and are fitted jointly.
Wide bands are cut into overlapping tiles, which keeps the cost per element constant.

The algebra runs in double precision: its condition number is the SNR times the pilot count.
"""

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn

from argand.nn import power
from argand.phy.noise import noise_covariance, scatter_matrix
from argand.waveform import FrameLayout

TIME_ORDERS = 4
DOPPLER_CYCLES = np.sinh(np.linspace(-3, 3, 13)) * 0.08
"""Where Doppler spectra are sampled, in cycles per frame: densely near zero, out to 0.8."""

_TILE_TAPS = 28  # resolvable delays in one tile
_TILE_OVERLAP = 1 / 8
_BASIS_CUTOFF = 1e-6
_NOMINAL_SNR = 1e3  # regularises the fit that measures the noise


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


def _stream_groups(training: np.ndarray) -> np.ndarray:
    """[group, member]: streams that are coupled by shared pilots. Unequal groups merge into one."""
    active = (training != 0).reshape(len(training), -1)
    count, labels = connected_components(active @ active.T)
    equal = np.ptp(np.bincount(labels)) == 0
    return np.argsort(labels, kind="stable").reshape(count if equal else 1, -1)


def _time_basis(layout: FrameLayout) -> tuple[np.ndarray, np.ndarray]:
    """Polynomials [symbol, order] of unit power, and each Doppler shift on them [order, shift].

    Pilots that all lie close together say nothing of the rest of the frame. The channel is then
    held, and following it is left to phase tracking.
    """
    time = (layout.body_starts + layout.fft_size / 2) / layout.frame_samples - 0.5
    if min(np.ptp(time[own.any(1)]) for own in layout.training) < 0.25:
        return np.ones((layout.symbols, 1)), np.ones((1, DOPPLER_CYCLES.size), complex)
    q, r = np.linalg.qr(np.vander(time, TIME_ORDERS, increasing=True))
    basis = q * np.sign(r.diagonal()) * layout.symbols**0.5
    return basis, basis.T @ np.exp(2j * np.pi * time[:, None] * DOPPLER_CYCLES) / layout.symbols


class KernelRegression(nn.Module):
    """Everything about the fit that the layout fixes.

    Grids are [frame, rx, symbol, bin] over the layout's band. Coefficients are
    [frame, tile, stream, order * shape, rx], for polynomial orders in time and shapes in frequency.
    """

    time_basis: Tensor
    frequency_basis: Tensor
    doppler_vectors: Tensor
    delay_vectors: Tensor
    broad_delay: Tensor
    broad_doppler: Tensor
    pilot_index: Tensor
    pilot_mask: Tensor
    matched: Tensor
    gram: Tensor
    modes: Tensor
    mode_gain: Tensor
    mode_coefficients: Tensor
    order_energy: Tensor
    pilot_energy: Tensor
    grouped: Tensor
    ungrouped: Tensor
    stitch: Tensor

    def __init__(self, layout: FrameLayout) -> None:
        super().__init__()
        training = layout.training[..., layout.band].astype(complex)
        bins, reach = training.shape[-1], delay_reach_samples(layout)
        width = min(bins, int(_TILE_TAPS * layout.fft_size / (2 * reach)))
        tiles = 1 + int(np.ceil((bins - width) / (width * (1 - _TILE_OVERLAP))))
        starts = np.linspace(0, bins - width, tiles).round().astype(int)
        owner = abs(np.arange(bins)[:, None] - starts - (width - 1) / 2).argmin(1)

        # Delays are sampled at twice the tile's resolution.
        step = layout.fft_size / (2 * width)
        count = max(2, round(reach / step))
        delays = step * np.arange(-count, count + 1)
        offsets = np.arange(width) - (width - 1) / 2
        echoes = np.exp(-2j * np.pi * offsets[:, None] * delays / layout.fft_size)
        broad_delay = np.exp(-3 * (delays / delays[-1]) ** 4)
        broad_delay /= broad_delay.sum()
        broad_doppler = np.exp(-4 * abs(DOPPLER_CYCLES))
        broad_doppler /= broad_doppler.sum()
        strength, shapes = np.linalg.eigh(((echoes * broad_delay) @ echoes.conj().T).real)
        frequency_basis = shapes[:, strength > _BASIS_CUTOFF * strength[-1]] * width**0.5
        delay_vectors = frequency_basis.T @ echoes / width
        time_basis, doppler_vectors = _time_basis(layout)

        groups = _stream_groups(training)
        tiled = np.stack([training[..., start : start + width] for start in starts])
        present = tiled[:, groups].any(2).reshape(tiles, len(groups), -1)
        # Each (tile, group) lists its pilots first; rows of zeros pad the lists to one length.
        listed = np.argsort(~present, kind="stable")[..., : present.sum(-1).max()]
        symbol, offset = np.divmod(listed, width)
        mask = np.take_along_axis(present, listed, -1)
        x = np.take_along_axis(
            tiled[:, groups].reshape(tiles, *groups.shape, -1), listed[:, :, None], -1
        )
        design = np.einsum("tgmp,tgpv,tgpk->tgpmvk", x, time_basis[symbol], frequency_basis[offset])
        design = design.reshape(*listed.shape, -1)

        # Under the broad kernel, a fit at any SNR only scales the modes of this decomposition.
        broad_root = np.kron(
            np.eye(groups.shape[1]),
            np.kron(_root(doppler_vectors, broad_doppler), _root(delay_vectors, broad_delay)),
        )
        modes, singular, right = np.linalg.svd(design @ broad_root, full_matrices=False)
        unexplained = mask.sum() - (1 - 1 / (1 + _NOMINAL_SNR * singular**2)).sum()
        self.noise_samples = float(unexplained)

        energy = (abs(tiled) ** 2).sum(-1)
        order_gram = np.einsum("tsn,nv,nw->tsvw", energy, time_basis, time_basis)
        order_energy = np.linalg.eigvalsh(order_gram)[..., ::-1].clip(0)
        missing_orders = TIME_ORDERS - time_basis.shape[1]
        tables = {
            "time_basis": time_basis.astype(np.float32),
            "frequency_basis": frequency_basis.astype(np.float32),
            "doppler_vectors": doppler_vectors,
            "delay_vectors": delay_vectors,
            "broad_delay": broad_delay,
            "broad_doppler": broad_doppler,
            "pilot_index": symbol * bins + offset + starts[:, None, None],
            "pilot_mask": mask,
            "matched": design.conj().swapaxes(-1, -2),
            "gram": design.conj().swapaxes(-1, -2) @ design,
            "modes": modes,
            "mode_gain": singular**2,
            "mode_coefficients": broad_root
            @ right.conj().swapaxes(-1, -2)
            * singular[..., None, :],
            "order_energy": np.pad(order_energy, [(0, 0), (0, 0), (0, missing_orders)]),
            "pilot_energy": energy.sum(-1) + 1e-6,
            "grouped": groups,
            "ungrouped": np.argsort(groups.ravel()),
            "stitch": owner * width + np.arange(bins) - starts[owner],
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table.copy()), persistent=False)

    def gather(self, y: Tensor) -> Tensor:
        """Grids -> received pilots [frame, rx, tile, group, pilot]."""
        return y.flatten(2)[..., self.pilot_index].cdouble() * self.pilot_mask

    def noise(self, pilots: Tensor) -> Tensor:
        """The noise covariance [frame, rx, rx], from what no plausible channel explains."""
        explained = 1 - 1 / (1 + _NOMINAL_SNR * self.mode_gain)
        fit = torch.einsum("tgpm,frtgm->frtgp", self.modes, explained * self._project(pilots))
        received = power(pilots).flatten(2).sum(-1) / self.pilot_mask.sum()
        return noise_covariance(scatter_matrix(pilots - fit), self.noise_samples, received)

    def broad_fit(self, pilots: Tensor) -> tuple[Tensor, Tensor]:
        """Fit whitened pilots under a kernel that admits every modelled delay and Doppler shift.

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
        """Impulse responses [frame, tile, stream, rx, TIME_ORDERS, delay], noise near unit power."""
        shaped = coefficients.unflatten(3, (self.time_basis.shape[1], -1))
        taps = torch.einsum("ftsvkr,kd->ftsrvd", shaped, self.delay_vectors.conj())
        taps = taps * self.pilot_energy.sqrt()[..., None, None, None]
        return nn.functional.pad(taps.cfloat(), (0, 0, 0, TIME_ORDERS - taps.shape[-2]))

    def fit(self, pilots: Tensor, delay: Tensor, doppler: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior of the coefficients, given whitened pilots and each stream's kernel.

        Args:
            delay: [frame, tile, stream, delay]; channel power at each delay, over the noise.
            doppler: [frame, tile, stream, shift]; shares that add up to one.
        Returns:
            Coefficients, and their covariance [frame, tile, stream, coefficient, coefficient].
        """
        in_time = (self.doppler_vectors * doppler[..., None, :]) @ self.doppler_vectors.mH
        in_frequency = (self.delay_vectors * delay[..., None, :]) @ self.delay_vectors.mH
        members = self.grouped.shape[1]
        own = torch.eye(members, device=pilots.device)[:, None, :, None]
        blocks = in_time[:, :, self.grouped][..., None, :] * own
        prior = (
            blocks[..., None, :, :, None]
            * in_frequency[:, :, self.grouped][..., None, :, None, None, :]
        )
        prior = prior.flatten(3, 5).flatten(4)
        system = prior @ self.gram + torch.eye(prior.shape[-1], device=pilots.device)
        posterior = torch.linalg.solve_ex(system, prior).result
        coefficients = posterior @ torch.einsum("tgcp,frtgp->ftgcr", self.matched, pilots)
        by_member = posterior.unflatten(4, (members, -1)).unflatten(3, (members, -1))
        covariance = by_member.diagonal(dim1=3, dim2=5).movedim(-1, 3).flatten(3, 4)
        return self._ungroup(coefficients), self._ungroup(covariance)

    def response(self, coefficients: Tensor) -> Tensor:
        """Coefficients -> the channel [frame, rx, stream, symbol, bin]."""
        shaped = coefficients.cfloat().unflatten(3, (self.time_basis.shape[1], -1))
        tiled = torch.einsum("ftsvkr,bk->frsvtb", shaped, self.frequency_basis.cfloat())
        by_order = torch.view_as_real(tiled.flatten(-2)[..., self.stitch]).flatten(-2)
        return torch.view_as_complex((self.time_basis @ by_order).unflatten(-1, (-1, 2)))

    def variance(self, covariance: Tensor) -> Tensor:
        """Covariance of the coefficients -> error variance [frame, stream, symbol, bin]."""
        orders = self.time_basis.shape[1]
        shaped = covariance.real.unflatten(4, (orders, -1)).unflatten(3, (orders, -1))
        in_frequency, in_time = self.frequency_basis.double(), self.time_basis.double()
        pairs = in_frequency[:, :, None] * in_frequency[:, None]
        by_order = torch.einsum("ftsvkwl,bkl->fsvwtb", shaped, pairs).flatten(-2)[..., self.stitch]
        pairs = in_time[:, :, None] * in_time[:, None]
        return (pairs.flatten(1) @ by_order.flatten(2, 3)).float().clamp(min=0)

    def _project(self, pilots: Tensor) -> Tensor:
        return torch.einsum("tgpm,frtgp->frtgm", self.modes.conj(), pilots)

    def _ungroup(self, values: Tensor) -> Tensor:
        """[frame, tile, group, member * row, column] -> [frame, tile, stream, row, column]"""
        return values.unflatten(3, (self.grouped.shape[1], -1)).flatten(2, 3)[:, :, self.ungrouped]


def _root(vectors: np.ndarray, spectrum: np.ndarray) -> np.ndarray:
    """R with R R^H equal to the kernel that the spectrum makes of the vectors."""
    values, axes = np.linalg.eigh((vectors * spectrum) @ vectors.conj().T)
    return axes * values.clip(0) ** 0.5
