"""Fitting y = H x + n to a frame: first on its pilots, and then on soft decisions too."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from argand.nn import power
from argand.phy.detection import Observation
from argand.phy.detection.soft_bits import soft_symbols
from argand.phy.estimation.impulses import find_impulses
from argand.phy.estimation.kernel_estimator import ChannelEstimate
from argand.phy.estimation.narrowband import Narrowband, measure_narrowband, quiet_bins
from argand.phy.estimation.noise import mix_antennas, noise_covariance, scatter_matrix, whitener
from argand.phy.estimation.phase import PhaseTracker
from argand.phy.tables import Tables
from argand.waveform import FrameFormat

_EXACT = 1e9  # degrees of freedom


class KnownChannel(NamedTuple):
    """As in `ChannelEstimate`, on the scale of the grids that it comes with."""

    h: Tensor
    error_var: Tensor | None = None
    noise_cov: Tensor | None = None

    def take(self, frames: slice) -> "KnownChannel":
        """That of some frames."""
        return KnownChannel(
            self.h[frames], *(part if part is None else part[frames] for part in self[1:])
        )

    def within(self, window: Any) -> "KnownChannel":
        """That on some symbols and bins, which `window` indexes."""
        error_var = None if self.error_var is None else self.error_var[window]
        return KnownChannel(self.h[window], error_var, self.noise_cov)


class ChannelFit(NamedTuple):
    """All that is known of a batch but its data: y = sum of h phase x, plus impulses and noise.

    Attributes:
        y: [frame, rx, symbol, bin], scaled to unit power.
        level: [frame, rx]; each antenna's power in y.
        phase: [frame, stream, symbol, 1]; the rotation that the estimate's h still needs.
        clean: y less its impulses.
        estimated: the channel is not given, so decisions may improve it.
        narrowband: an interferer that is not part of the estimate's noise.
    """

    y: Tensor
    level: Tensor
    estimate: ChannelEstimate
    phase: Tensor
    clean: Tensor
    estimated: bool = True
    narrowband: Narrowband | None = None

    def channel(self, rms: Tensor) -> KnownChannel:
        """With its phases, for grids of the level `rms` [frame, 1, 1, 1]."""
        h, error_var, noise_cov, *_ = self.estimate
        return KnownChannel(h * (self.phase * rms)[:, None], error_var, noise_cov * rms[:, 0] ** 2)

    def snr_db(self) -> Tensor:
        """[frame]: per stream and antenna."""
        noise = self.estimate.noise_cov.diagonal(dim1=1, dim2=2).real.mean(1)
        return 10 * (power(self.estimate.h).mean((1, 2, 3, 4)) / noise + 1e-10).log10()


class ChannelFitter(Tables):
    """Adds phase tracking, and the measurement of noise and interference, to a channel estimator.

    Args:
        estimator: grids -> `ChannelEstimate`. Decisions improve the channel itself only if it
            has a `refine` method, as `KernelEstimator` does.
    """

    known: Tensor
    is_data: Tensor
    data_index: Tensor
    tracking_bins: Tensor
    tracking_rows: Tensor

    def __init__(self, frame_format: FrameFormat, estimator: nn.Module) -> None:
        super().__init__()
        layout = frame_format.layout
        self.constellations, self.runs = frame_format.constellations, frame_format.runs
        self.estimator = estimator
        self.fft_size = layout.fft_size
        self.tracker = PhaseTracker(layout.symbols)
        tracking = layout.tracking[:, layout.band]
        self.keep(
            known=layout.known[..., layout.band].astype(np.complex64),
            is_data=layout.data[:, layout.band].astype(np.float32),
            data_index=np.flatnonzero(layout.data[:, layout.band]),
            tracking_bins=np.flatnonzero(tracking.any(0)),
            tracking_rows=np.flatnonzero(tracking.any(1)),
        )

    def forward(self, y: Tensor) -> ChannelFit:
        """y: [frame, rx, symbol, bin] complex over the layout's band, at any scale."""
        level = power(y).mean((2, 3))
        scale = level.mean(1, keepdim=True) + 1e-30
        y, level = y * scale.rsqrt()[..., None, None], level / scale
        estimate: ChannelEstimate = self.estimator(y)
        bins, rows = self.tracking_bins, self.tracking_rows
        if not len(bins):
            return ChannelFit(y, level, estimate, y.new_ones(len(y), *self.known.shape[:2], 1), y)
        # Track the phase on the pilots among the data, whose misfit also joins the noise.
        signal = estimate.h[..., bins] * self.known[..., bins]
        phase, residual = self._track(y[..., bins], signal, estimate.noise_cov)
        residual = (residual * _noise_var(estimate)[:, None][..., bins].rsqrt())[:, :, rows]
        scatter = estimate.noise_cov * estimate.noise_samples + scatter_matrix(residual)
        noise_cov = noise_covariance(scatter, estimate.noise_samples + len(rows) * len(bins), level)
        return ChannelFit(y, level, estimate._replace(noise_cov=noise_cov), phase, y)

    def given(self, y: Tensor, known: KnownChannel) -> ChannelFit:
        """Take the channel as it is. Noise that is not given is what it leaves on the pilots."""
        level = power(y).mean((2, 3))
        scale = level.mean(1, keepdim=True) + 1e-30
        root, level = scale.rsqrt()[..., None, None], level / scale
        y, h = y * root, known.h * root[..., None]
        pilots = (self.known != 0).any(0)
        if known.noise_cov is None:
            misfit = (y - (h * self.known).sum(2))[:, :, pilots]
            noise_cov = noise_covariance(scatter_matrix(misfit), misfit.shape[-1], level)
        else:
            noise_cov = noise_covariance(known.noise_cov / scale[..., None] * _EXACT, _EXACT, level)
        error_var = 0 * h[:, 0].real if known.error_var is None else known.error_var
        estimate = ChannelEstimate(h, error_var, noise_cov, int(pilots.sum()))
        phase = y.new_ones(len(y), *self.known.shape[:2], 1)
        return ChannelFit(y, level, estimate, phase, y, estimated=False)

    def export(self, y: Tensor) -> KnownChannel:
        """The channel that `forward` finds, on the scale of y."""
        return self(y).channel(power(y).mean((1, 2, 3), keepdim=True).sqrt())

    def refit(
        self,
        fit: ChannelFit,
        llr: Tensor,
        error_var: Tensor,
        interference: bool = True,
        assumed: Mapping[int, tuple[Tensor, Tensor]] | None = None,
    ) -> ChannelFit:
        """ChannelFit again, given all that is known of the bits and the detector's error variance.

        Pilots can be much cleaner than data, as when an amplifier compresses, so the noise is now
        measured on the data alone. With `interference`, impulses and a narrowband interferer are
        looked for too. `assumed` has the mean and variance [frame, element] of any stream whose
        bits do not give its symbols.
        """
        y, level, estimate, phase, *_ = fit
        by_run = (soft_symbols(run.own_bits(llr), run.constellations) for run in self.runs)
        mean, variance = (torch.cat(parts, -1) for parts in zip(*by_run, strict=True))
        for stream, moments in (assumed or {}).items():
            mean[:, stream], variance[:, stream] = moments
        # Streams that look alike are in doubt together, and their errors cancel in y. Only the
        # share of a stream's energy that sets it apart from the others leaves a trace.
        whiten = whitener(estimate.noise_cov)
        energy = power(self.data(mix_antennas(whiten, estimate.h))).sum(1)
        variance = variance / (energy * error_var).clamp(min=1)
        x, x_var = self.fill(self.known, mean) * phase, self.fill(None, variance)
        trust = fit.narrowband.trust() if fit.narrowband else y.real.new_ones(1, 1, 1, 1)
        rotation, residual = self._track(
            y * trust, estimate.h * (x * trust)[:, None], estimate.noise_cov
        )
        x, phase = x * rotation, phase * rotation
        if (refine := getattr(self.estimator, "refine", None)) and fit.estimated:
            estimate = refine(estimate, residual, x * trust, x_var * trust**2)
        residual = y - (estimate.h * x[:, None]).sum(2)
        impulses, quiet = torch.zeros_like(y), None
        if interference:
            white = mix_antennas(whiten, residual)
            impulses = find_impulses(residual * trust, white * trust, self.fft_size)
            quiet = quiet_bins(power(white).mean((1, 2)))
        residual = residual - impulses
        # A doubtful decision has absorbed noise, which its variance puts back.
        absorbed = estimate.h.mean(3) * x_var.sum(2).sqrt()[:, None]
        weight = torch.ones_like(y[:, 0, 0].real) if quiet is None else quiet
        root = (weight / weight.mean(1, keepdim=True)).sqrt()[:, None, None]
        scatter = scatter_matrix(self.data(residual * root)) + scatter_matrix(absorbed * root)
        noise_cov = noise_covariance(scatter, len(self.data_index), level)
        narrowband = None
        if quiet is not None:
            narrowband = measure_narrowband(mix_antennas(whitener(noise_cov), residual), quiet)
        estimate = estimate._replace(noise_cov=noise_cov)
        return ChannelFit(y, level, estimate, phase, y - impulses, fit.estimated, narrowband)

    def observe(self, fit: ChannelFit, prior: Tensor | None = None) -> Observation:
        """The data elements, whitened for a detector."""
        whiten = whitener(fit.estimate.noise_cov)
        y, h = (
            self.data(fit.narrowband.whiten(mix_antennas(whiten, grid)))
            if fit.narrowband
            else mix_antennas(whiten, self.data(grid))
            for grid in (fit.clean, fit.estimate.h * fit.phase[:, None])
        )
        return Observation(y, h, self.data(_noise_var(fit.estimate)), self.constellations, prior)

    def data(self, grid: Tensor) -> Tensor:
        """[..., symbol, bin] -> [..., element]"""
        return grid.flatten(-2).index_select(-1, self.data_index)

    def fill(self, known: Tensor | None, data: Tensor) -> Tensor:
        """The reverse of `data` on [frame, stream, element], with `known` or zeros elsewhere."""
        shape = len(data), *self.known.shape
        grid = data.new_zeros(shape) if known is None else known.expand(shape)
        return grid.flatten(2).index_copy(2, self.data_index, data).view(shape)

    def _track(self, y: Tensor, signal: Tensor, noise_cov: Tensor) -> tuple[Tensor, Tensor]:
        """The rotation [frame, stream, symbol, 1] that each h x needs, and the residual then."""
        whiten = whitener(noise_cov)
        white = (mix_antennas(whiten, part) for part in (y - signal.sum(2), signal))
        phase = self.tracker(*white)[..., None]
        return phase, y - (signal * phase[:, None]).sum(2)


def _noise_var(estimate: ChannelEstimate) -> Tensor:
    """[frame, symbol, bin], in units of `noise_cov`: errors in the channel act as more noise."""
    return 1 + estimate.error_var.sum(1)
