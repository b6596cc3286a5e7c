"""From synchronised grids to soft symbols and bits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from argand.nn import power
from argand.phy.detection import Detection
from argand.phy.estimation import ChannelEstimate
from argand.phy.impulses import find_impulses
from argand.phy.noise import mix_antennas, noise_covariance, scatter_matrix, whitener
from argand.phy.soft_bits import soft_symbols
from argand.phy.tables import Tables
from argand.phy.tracking import PhaseTracker
from argand.waveform import Constellation, FrameLayout


class Reception(NamedTuple):
    """Data elements run symbol after symbol, and by rising frequency within each.

    Attributes:
        symbols: [frame, element, stream] complex; soft and unbiased.
        error_var: [frame, element, stream].
        llr: [frame, element, stream, bit].
        snr_db: [frame]; per stream and antenna.
    """

    symbols: Tensor
    error_var: Tensor
    llr: Tensor
    snr_db: Tensor


class Receiver(Tables):
    """Estimate the channel, track the phase, whiten the noise and detect.

    Args:
        estimator: grids -> `ChannelEstimate`.
        detector: see `argand.phy.detection`.
        rounds: how often to measure phase, noise and channel again, with the detector's soft
            decisions as pilots. The channel only if the estimator has a `refine` method.
    """

    known: Tensor
    data_index: Tensor
    tracking_bins: Tensor
    tracking_rows: Tensor

    def __init__(
        self,
        layout: FrameLayout,
        constellations: Sequence[Constellation],
        estimator: nn.Module,
        detector: nn.Module,
        rounds: int = 0,
    ) -> None:
        super().__init__()
        self.constellations, self.rounds, self.fft_size = constellations, rounds, layout.fft_size
        self.estimator, self.detector = estimator, detector
        self.tracker = PhaseTracker(layout.symbols)
        tracking = layout.tracking[:, layout.band]
        self.keep(
            known=layout.known[..., layout.band].astype(np.complex64),
            data_index=np.flatnonzero(layout.data[:, layout.band]),
            tracking_bins=np.flatnonzero(tracking.any(0)),
            tracking_rows=np.flatnonzero(tracking.any(1)),
        )

    def forward(self, y: Tensor) -> Reception:
        """y: [frame, rx, symbol, bin] complex over the layout's band, at any scale."""
        level = power(y).mean((2, 3))
        scale = level.mean(1, keepdim=True) + 1e-30
        y, level = y * scale.rsqrt()[..., None, None], level / scale
        estimate: ChannelEstimate = self.estimator(y)
        phase = y.new_ones(len(y), *self.known.shape[:2], 1)
        if len(self.tracking_bins):
            estimate, phase = self._follow_pilots(y, estimate, level)
        detection = self._detect(y, estimate, phase)
        for _ in range(self.rounds):
            estimate, phase, impulses = self._follow_decisions(y, estimate, phase, detection, level)
            detection = self._detect(y - impulses, estimate, phase)

        noise = estimate.noise_cov.diagonal(dim1=1, dim2=2).real.mean(1)
        signal = power(estimate.h[..., ::4, :]).mean((1, 2, 3, 4))
        symbols, error_var, llr = (part.movedim(-1, 1) for part in detection)
        return Reception(symbols, error_var, llr, 10 * (signal / noise + 1e-10).log10())

    def _follow_pilots(
        self, y: Tensor, estimate: ChannelEstimate, level: Tensor
    ) -> tuple[ChannelEstimate, Tensor]:
        """Track the phase on the pilots among the data, whose misfit also joins the noise."""
        bins, rows = self.tracking_bins, self.tracking_rows
        signal = estimate.h[..., bins] * self.known[..., bins]
        phase, residual = self._track(y[..., bins], signal, estimate.noise_cov)
        residual = (residual * _noise_var(estimate)[:, None][..., bins].rsqrt())[:, :, rows]
        scatter = estimate.noise_cov * estimate.noise_samples + scatter_matrix(residual)
        count = estimate.noise_samples + len(rows) * len(bins)
        return estimate._replace(noise_cov=noise_covariance(scatter, count, level)), phase

    def _follow_decisions(
        self,
        y: Tensor,
        estimate: ChannelEstimate,
        phase: Tensor,
        detection: Detection,
        level: Tensor,
    ) -> tuple[ChannelEstimate, Tensor, Tensor]:
        """Pilots can be much cleaner than data, as when an amplifier compresses: trust the data."""
        mean, variance = soft_symbols(detection.llr, self.constellations)
        # Streams that look alike are in doubt together, and their errors cancel in y. Only the
        # share of a stream's energy that sets it apart from the others leaves a trace.
        whiten = whitener(estimate.noise_cov)
        energy = power(self._data(mix_antennas(whiten, estimate.h))).sum(1)
        variance = variance / (energy * detection.error_var).clamp(min=1)
        known = self.known.expand(len(y), -1, -1, -1)
        x = known.flatten(2).index_copy(2, self.data_index, mean).view_as(known) * phase
        x_var = (
            variance.new_zeros(known.shape)
            .flatten(2)
            .index_copy(2, self.data_index, variance)
            .view_as(known)
        )
        turn, residual = self._track(y, estimate.h * x[:, None], estimate.noise_cov)
        x, phase = x * turn, phase * turn
        if refine := getattr(self.estimator, "refine", None):
            estimate = refine(estimate, residual, x, x_var)
            residual = y - (estimate.h * x[:, None]).sum(2)
        impulses = find_impulses(residual, mix_antennas(whiten, residual), self.fft_size)
        residual = residual - impulses
        # A doubtful decision has absorbed noise, which its variance puts back.
        scatter = scatter_matrix(self._data(residual)) + scatter_matrix(
            estimate.h * x_var.sqrt()[:, None]
        )
        noise_cov = noise_covariance(scatter, len(self.data_index), level)
        return estimate._replace(noise_cov=noise_cov), phase, impulses

    def _track(self, y: Tensor, signal: Tensor, noise_cov: Tensor) -> tuple[Tensor, Tensor]:
        """The turn [frame, stream, symbol, 1] that each h x needs, and what then remains of y."""
        whiten = whitener(noise_cov)
        phase = self.tracker(mix_antennas(whiten, y - signal.sum(2)), mix_antennas(whiten, signal))[
            ..., None
        ]
        return phase, y - (signal * phase[:, None]).sum(2)

    def _detect(self, y: Tensor, estimate: ChannelEstimate, phase: Tensor) -> Detection:
        whiten = whitener(estimate.noise_cov)
        y, h = (mix_antennas(whiten, self._data(part)) for part in (y, estimate.h * phase[:, None]))
        return self.detector(y, h, self._data(_noise_var(estimate)), self.constellations)

    def _data(self, grid: Tensor) -> Tensor:
        return grid.flatten(-2).index_select(-1, self.data_index)


def _noise_var(estimate: ChannelEstimate) -> Tensor:
    """[frame, symbol, bin], in units of `noise_cov`: errors in the channel act as more noise."""
    return 1 + estimate.error_var.sum(1)
