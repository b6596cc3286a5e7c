"""From synchronised grids to soft symbols and bits."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from argand.nn import power
from argand.phy.detection import Detection
from argand.phy.noise import mix_antennas, noise_covariance, scatter_matrix, whitener
from argand.phy.soft_bits import soft_symbols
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


class Receiver(nn.Module):
    """Estimate the channel, track the phase, whiten the noise and detect.

    Args:
        estimator: grids -> `ChannelEstimate`.
        detector: see `argand.phy.detection`.
        rounds: how often to measure phase and noise again on the detector's own soft decisions.
            Pilots can be much cleaner than the data beside them, as when an amplifier compresses.
    """

    rows: Tensor
    data: Tensor
    known: Tensor
    data_index: Tensor
    tracking_bins: Tensor

    def __init__(
        self,
        layout: FrameLayout,
        constellation: Constellation,
        estimator: nn.Module,
        detector: nn.Module,
        rounds: int = 0,
    ) -> None:
        super().__init__()
        self.constellation, self.rounds = constellation, rounds
        self.estimator, self.detector = estimator, detector
        self.grid_shape = (layout.symbols, layout.subcarriers.size)
        # Past the estimator, only symbols that carry data matter.
        rows = np.flatnonzero(layout.data.any(1))
        self.tracker = PhaseTracker(rows.size)
        data = layout.data[rows, layout.band]
        tables = {
            "rows": rows,
            "data": data,
            "known": layout.known[:, rows, layout.band].astype(np.complex64),
            "data_index": np.flatnonzero(data),
            "tracking_bins": np.flatnonzero(layout.tracking[:, layout.band].any(0)),
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table), persistent=False)

    def forward(self, y: Tensor) -> Reception:
        """y: [frame, rx, symbol, bin] complex over the layout's band, at any scale."""
        level = power(y).mean((2, 3))
        scale = level.mean(1, keepdim=True) + 1e-30
        y, level = y * scale.rsqrt()[..., None, None], level / scale
        h, error_var, noise_cov, noise_samples = self.estimator(y)
        y, h = y.index_select(2, self.rows), h.index_select(3, self.rows)
        # Errors in the channel act as more noise, and are largest far from the pilots.
        noise_var = 1 + error_var.sum(1).index_select(1, self.rows)

        if len(bins := self.tracking_bins):
            phase, residual = self._track(
                y[..., bins], h[..., bins], self.known[..., bins], noise_cov
            )
            h = h * phase
            scatter = noise_cov * noise_samples + scatter_matrix(
                residual / noise_var[:, None][..., bins].sqrt()
            )
            noise_cov = noise_covariance(scatter, noise_samples + residual[0, 0].numel(), level)
        detection = self._detect(y, h, noise_cov, noise_var)

        for _ in range(self.rounds):
            mean, variance = soft_symbols(detection.llr, self.constellation)
            x = torch.where(self.data, mean.unflatten(-1, self.data.shape), self.known)
            phase, residual = self._track(y, h, x, noise_cov)
            h = h * phase
            # A doubtful decision has absorbed noise, which its variance puts back.
            doubt = (variance.unflatten(-1, self.data.shape) * self.data).sqrt()
            scatter = scatter_matrix(residual * self.data) + scatter_matrix(h * doubt[:, None])
            counted = (noise_var * self.data).sum((1, 2))[:, None, None] / len(self.data_index)
            noise_cov = noise_covariance(scatter / counted, len(self.data_index), level)
            detection = self._detect(y, h, noise_cov, noise_var)

        noise = noise_cov.diagonal(dim1=1, dim2=2).real.mean(1)
        signal = power(h[..., ::4, :]).mean((1, 2, 3, 4))
        symbols, error_var, llr = (
            part.index_select(-1, self.data_index).movedim(-1, 1) for part in detection
        )
        return Reception(symbols, error_var, llr, 10 * (signal / noise + 1e-10).log10())

    def _track(self, y: Tensor, h: Tensor, x: Tensor, noise_cov: Tensor) -> tuple[Tensor, Tensor]:
        """The turn that h needs on each symbol, and what remains of y after it."""
        whiten, signal = whitener(noise_cov), h * x.unsqueeze(-4)
        phase = self.tracker(mix_antennas(whiten, y - signal.sum(2)), mix_antennas(whiten, signal))
        phase = phase[:, None, :, :, None]
        return phase, y - (signal * phase).sum(2)

    def _detect(self, y: Tensor, h: Tensor, noise_cov: Tensor, noise_var: Tensor) -> Detection:
        whiten = whitener(noise_cov)
        y, h = mix_antennas(whiten, y).flatten(2), mix_antennas(whiten, h).flatten(3)
        return self.detector(y, h, noise_var.flatten(1), self.constellation)
