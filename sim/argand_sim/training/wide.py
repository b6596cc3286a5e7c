"""The material that the shipped weights learn from: fresh random problems of every kind.

Only random delay profiles and flat fading appear here. 3GPP's models are kept for scoring.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Generator, Tensor, nn

from argand.models.networks import Networks
from argand.nn import power
from argand.phy.detection import Observation
from argand.phy.estimation.beams import BeamRefiner
from argand.phy.estimation.noise import noise_covariance, scatter_matrix
from argand.waveform import Constellation, FrameLayout
from argand_sim.channels import ChannelModel, receive_grid
from argand_sim.radio.grids import fault_channels, fault_grids
from argand_sim.training.arrays import correction, error_loss, fit_to_decisions, random_site
from argand_sim.training.layouts import random_layout
from argand_sim.training.losses import channel_loss, detector_loss
from argand_sim.training.material import Material
from argand_sim.training.transmitters import random_amplifiers_loss, soften

_LAYOUTS = 200
_FRAMES = 8
_SYMBOLS = 2048
_RATE_HZ = 1e6  # any rate will do, as delays and shifts are drawn relative to the layout


def _between(low: float, high: float, rng: Generator, *shape: int) -> Tensor:
    return low + (high - low) * torch.rand(shape, generator=rng)


def _pick(options: list[int], rng: Generator) -> int:
    return options[int(torch.randint(len(options), (), generator=rng))]


class WideMaterial(Material):
    """Random layouts, channels and SNRs. Every batch is fresh, so validation differs by seed."""

    def __init__(self, networks: Networks, device: torch.device) -> None:
        self.networks = networks
        self.device = device
        self._cases: dict[int, tuple[FrameLayout, nn.Module]] = {}

    def estimator_loss(self, rng: Generator, held_out: bool) -> Tensor:
        layout, estimator = self._case(rng)
        antennas = max(layout.streams, _pick([1, 2, 2, 2, 2, 4, 4, 4, 8], rng))
        users = layout.streams if _pick([0, 0, 1], rng) else 1
        h = torch.cat(
            [_channels(layout, antennas, layout.streams // users, rng) for _ in range(users)], 2
        )
        snr_db = -8 + 58 * torch.rand(_FRAMES, 1, 1, 1, 1, generator=rng) ** 1.6
        h = fault_channels(h, layout, rng) * 10 ** (snr_db / 20)
        pilots = torch.as_tensor(layout.known[None, :, :, layout.band]).to(torch.cfloat)
        data = torch.randn(pilots.shape, dtype=torch.cfloat, generator=rng)
        y = receive_grid(h, pilots + data * torch.as_tensor(layout.data[:, layout.band]), 1.0, rng)
        return channel_loss(estimator(fault_grids(y, layout, rng)), h, torch.ones(_FRAMES))

    def detector_loss(self, rng: Generator, held_out: bool) -> Tensor:
        streams = _pick([2, 2, 2, 3, 4, 4, 4, 6, 8], rng)
        antennas = min(16, streams + _pick([0, 0, 0, 0, 1, streams], rng))
        constellation = Constellation(_pick([2, 4, 4, 6, 6, 8], rng))
        count = _SYMBOLS // streams
        correlation = float(_between(-0.8, 0.8, rng).clamp(min=0))
        k_factor_db = float(_between(-30, 3, rng))
        model = ChannelModel(name="rician", k_factor_db=k_factor_db, correlation=correlation)
        h = model.draw(count, antennas, streams, rng).gains(torch.zeros(1)).sum(-1)
        h = h.permute(3, 1, 2, 0) * 10 ** (_between(-3, 3, rng, streams, count) / 20)
        # From where a strong code just works to where uncoded symbols mostly arrive.
        snr_db = 3 * constellation.bits - 10 * math.log10(antennas)
        noise_var = 10 ** (-(snr_db + _between(-6, 14, rng, 1, count)) / 10)
        labels = torch.randint(2**constellation.bits, (1, streams, count), generator=rng)
        x = torch.as_tensor(constellation.points)[labels]
        y = receive_grid(h, x, noise_var[:, None], rng)
        seen = Observation(y, h, noise_var, [constellation] * streams)
        return detector_loss(self.networks.detector, seen, x, rng)

    def amplifier_loss(self, rng: Generator, held_out: bool) -> Tensor:
        return random_amplifiers_loss(self.networks.amplifier, rng)

    def beams_loss(self, rng: Generator, held_out: bool) -> Tensor:
        layout, estimator = self._case(rng)
        antennas = max(layout.streams, _pick([1, 2, 2, 4, 4, 8, 8, 16], rng))
        refiner = BeamRefiner(layout, self.networks.beams).to(self.device)
        site, other = (random_site(layout, antennas, rng) for _ in range(2))
        snr_db = float(_between(-4, 24, rng)) - 8 * math.log10(antennas)
        h = site.channel(layout, rng) * 10 ** (snr_db / 20)
        is_data = torch.as_tensor(layout.data[:, layout.band])
        x = torch.randn(h.shape[1:], dtype=torch.cfloat, generator=rng) * is_data
        x = x + torch.as_tensor(layout.known[..., layout.band]).to(torch.cfloat)
        y = receive_grid(h[None], x[None], 1.0, rng)
        # A decoder is in doubt only where the noise can explain that.
        doubt = _between(0, 1, rng) / (1 + antennas * 10 ** (snr_db / 10)) ** 0.5
        prior_var = (doubt * is_data).expand(x.shape)
        prior = soften(x, prior_var, rng)
        fit, (x,), (x_var,) = fit_to_decisions(estimator, y, prior[None], prior_var[None])
        scatter = scatter_matrix(y - (fit.h * x).sum(2))
        noise_cov = noise_covariance(scatter, y[0, 0].numel(), power(y).mean((2, 3)))
        # Earlier frames may be none, or from this site, or from before the transmitter moved.
        earlier = [None, None, site, site, other][_pick([0, 1, 2, 3, 4], rng)]
        usual = earlier and refiner.profile(earlier.channel(layout, rng).mean(2).transpose(0, 1))
        added = correction(refiner, y[0], fit.h[0], x, x_var, noise_cov[0], usual)
        return error_loss(fit.h[0] + added - h)

    def _case(self, rng: Generator) -> tuple[FrameLayout, nn.Module]:
        """A random layout, and the estimator for it."""
        number = _pick(list(range(_LAYOUTS)), rng)
        if number not in self._cases:
            layout = random_layout(np.random.default_rng(number))
            self._cases[number] = layout, self.networks.estimator_for(layout).to(self.device)
        return self._cases[number]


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

    cycles = 10 ** _between(-2.4, -0.2, rng, _FRAMES, 1, 1)
    offset = 0.05 * _between(-1, 1, rng, _FRAMES, 1, 1) ** 3
    doppler_hz = (paths.doppler_hz * cycles + offset) / frame_s
    if np.ptp(np.flatnonzero(layout.pilots.any(1))) < layout.symbols / 3:
        doppler_hz = 0.1 * doppler_hz  # pilots in one place are for channels that barely move
    h = replace(paths, delay_s=delay_s, doppler_hz=doppler_hz).on_grid(layout, _RATE_HZ)
    return h * 10 ** (_between(-5, 5, rng, _FRAMES, 1, 1, 1, 1) / 20)
