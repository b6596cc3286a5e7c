"""What each network is asked to learn: fresh random problems, and a loss on them.

Only random delay profiles and flat fading appear here. The TDL models are kept for scoring.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Generator, Tensor

from argand.nn import power
from argand.phy.detection import LearnedEpDetector
from argand.phy.estimation import KernelEstimator, SpectrumNetwork
from argand.waveform import Constellation, FrameLayout
from argand_sim.channels import ChannelModel, receive_grid
from argand_sim.training.layouts import random_layout

_LAYOUTS = 150
_FRAMES = 8
_VECTORS = 1536
_RATE_HZ = 1e6  # any rate will do, as delays and shifts are drawn relative to the layout


def _between(low: float, high: float, rng: Generator, *shape: int) -> Tensor:
    return low + (high - low) * torch.rand(shape, generator=rng)


def _pick(options: list[int], rng: Generator) -> int:
    return options[int(torch.randint(len(options), (), generator=rng))]


class EstimatorTask:
    """The Gaussian log-likelihood of the true channel, which scores the estimate and its variance."""

    learning_rate = 4e-3

    def __init__(self, network: SpectrumNetwork, seed: int) -> None:
        self.network = network
        rng = np.random.default_rng(seed)
        layouts = [random_layout(rng) for _ in range(_LAYOUTS)]
        self._cases = [(layout, KernelEstimator(layout, network)) for layout in layouts]

    def loss(self, rng: Generator) -> Tensor:
        layout, estimator = self._cases[_pick(list(range(_LAYOUTS)), rng)]
        antennas = max(layout.streams, _pick([1, 2, 2, 2, 4, 4, 8], rng))
        users = layout.streams if _pick([0, 0, 1], rng) else 1
        h = torch.cat(
            [_channels(layout, antennas, layout.streams // users, rng) for _ in range(users)], 2
        )
        snr_db = -8 + 50 * torch.rand(_FRAMES, 1, 1, 1, 1, generator=rng) ** 1.4
        h = h * 10 ** (snr_db / 20)
        pilots = torch.from_numpy(layout.known[None, :, :, layout.band]).cfloat()
        estimate = estimator(receive_grid(h, pilots, 1.0, rng))
        # Errors far below the noise cost a detector nothing, so they are not worth effort.
        error = power(estimate.h - h).mean(1) + 0.01
        noise = estimate.noise_cov.diagonal(dim1=1, dim2=2).real.mean(1)
        variance = estimate.error_var * noise[:, None, None, None] + 0.01
        # The inner logarithm keeps a channel outside the model from swamping the batch.
        misfit = (error / variance).mean((2, 3))
        return (variance.log().mean((2, 3)) + 4 * (misfit / 3).log1p()).mean()


def _channels(layout: FrameLayout, antennas: int, streams: int, rng: Generator) -> Tensor:
    """One transmitter's channels, centred in time and frequency as well as a synchroniser would."""
    correlation = float(_between(-0.9, 0.95, rng).clamp(min=0))
    model = ChannelModel(name="random", delay_spread_s=1e-3, doppler_hz=1, correlation=correlation)
    paths = model.draw(_FRAMES, antennas, streams, rng)
    guard_s, frame_s = layout.guard_samples / _RATE_HZ, layout.frame_samples / _RATE_HZ

    length_s = guard_s * 10 ** _between(-1.7, 0.15, rng, _FRAMES, 1).clamp(max=0)
    delay_s = paths.delay_s / paths.delay_s.amax(1, keepdim=True) * length_s
    centre_s = length_s * _between(0.1, 0.5, rng, _FRAMES, 1)
    jitter_s = guard_s * _between(-1, 1, rng, _FRAMES, 1) ** 3 * 0.25
    delay_s = (delay_s - centre_s + jitter_s).clamp(-0.6 * guard_s, 0.6 * guard_s)

    cycles = 10 ** _between(-2.5, -0.3, rng, _FRAMES, 1, 1)
    offset = 0.05 * _between(-1, 1, rng, _FRAMES, 1, 1) ** 3
    doppler_hz = (paths.doppler_hz * cycles + offset) / frame_s
    if np.ptp(np.flatnonzero(layout.pilots.any(1))) < layout.symbols / 3:
        doppler_hz = 0.1 * doppler_hz  # pilots in one place are for channels that barely move
    h = replace(paths, delay_s=delay_s, doppler_hz=doppler_hz).on_grid(layout, _RATE_HZ)
    return h * 10 ** (_between(-5, 5, rng, _FRAMES, 1, 1, 1, 1) / 20)


class DetectorTask:
    """The cross-entropy of the amplitudes sent, under the detector's Gaussian beliefs."""

    learning_rate = 1e-2

    def __init__(self, network: LearnedEpDetector) -> None:
        self.network = network

    def loss(self, rng: Generator) -> Tensor:
        return (self._loss(rng) + self._loss(rng)) / 2

    def _loss(self, rng: Generator) -> Tensor:
        streams = _pick([2, 2, 2, 3, 4, 4, 4, 6, 8], rng)
        antennas = min(16, streams + _pick([0, 0, 0, 0, 1, streams], rng))
        constellation = Constellation(_pick([2, 4, 4, 6, 6, 8], rng))
        count = _VECTORS // streams
        correlation = float(_between(-0.8, 0.8, rng).clamp(min=0))
        model = ChannelModel(
            name="rician", k_factor_db=float(_between(-30, 3, rng)), correlation=correlation
        )
        h = (
            model.draw(count, antennas, streams, rng)
            .gains(torch.zeros(1))
            .sum(-1)
            .permute(3, 1, 2, 0)
        )
        h = h * 10 ** (_between(-3, 3, rng, streams, count) / 20)
        # From where a strong code just works to where uncoded symbols mostly arrive.
        snr_db = (
            3 * constellation.bits - 10 * math.log10(antennas) + _between(-5, 16, rng, 1, count)
        )
        noise_var = 10 ** (-snr_db / 10)

        sent = torch.randint(constellation.levels, (1, count, streams, 2), generator=rng)
        levels = torch.arange(1 - constellation.levels, constellation.levels, 2)
        x = torch.view_as_complex(constellation.unit * levels[sent]).mT
        y = receive_grid(h, x, noise_var[:, None], rng)
        mean, precision = self.network.beliefs(y, h, noise_var, [constellation] * streams)
        log_p = (-0.5 * precision[..., None] * (mean[..., None] - levels) ** 2).log_softmax(-1)
        surprise = -log_p.gather(-1, sent[..., None])
        return (20 * (surprise / 20).log1p()).mean()
