"""Teaching the beam network, on clusters of rays that reach an array from a few directions."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from argand.nn import power
from argand.phy.estimation.beams import BeamRefiner, LinkProfile, least_squares_step
from argand.phy.estimation.kernel_estimator import ChannelEstimate, KernelEstimator
from argand.phy.estimation.noise import mix_antennas, whitener
from argand.phy.ofdm.demodulator import spin
from argand.waveform import FrameLayout

_CLUSTERS, _RAYS = 14, 6
_NEGLIGIBLE = 0.1  # of the noise


class Site(NamedTuple):
    """Each stream's clusters. Frames at one site differ in their rays' phases.

    Attributes:
        steering: [stream, cluster, ray, rx] complex, with each ray's amplitude.
        delay_samples: [stream, cluster].
    """

    steering: Tensor
    delay_samples: Tensor

    def channel(self, layout: FrameLayout, rng: Generator) -> Tensor:
        """One frame's [rx, stream, symbol, bin]."""
        phase, heading = torch.rand(2, *self.steering.shape[:3], 1, generator=rng)
        cycles = (
            0.2 * torch.rand(len(phase), 1, 1, 1, generator=rng) ** 3 * (torch.pi * heading).cos()
        )
        rays = spin(phase + cycles * torch.as_tensor(layout.symbol_times))
        bins = torch.as_tensor(layout.subcarriers) / layout.fft_size
        by_cluster = torch.einsum("scmr,scmt->rstc", self.steering, rays)
        return by_cluster @ spin(-self.delay_samples[..., None] * bins)


def random_site(layout: FrameLayout, antennas: int, rng: Generator) -> Site:
    """From one narrow beam to independent antennas, with echoes of up to several prefixes."""
    spread, centre, width, direct, start = torch.rand(5, layout.streams, 1, generator=rng)
    delay = -torch.rand(layout.streams, _CLUSTERS, generator=rng).clamp(min=1e-4).log()
    delay[:, 0] = 0
    shadow, bearing = torch.randn(2, *delay.shape, generator=rng)
    share = (-0.6 * delay + 0.8 * shadow).exp()
    share[:, :1] *= 1 + 100 * (direct - 0.6).relu()
    share = share / share.sum(1, keepdim=True) / _RAYS
    delay = layout.guard_samples * (0.03 * 60**spread * delay - 0.4 * start)

    rays = 0.15 * torch.randn(*delay.shape, _RAYS, generator=rng)
    angle = 3 * centre[..., None] + (0.05 * 40**width)[..., None] * (bearing[..., None] + rays)
    is_crossed, is_scattered = (torch.rand(2, generator=rng) < torch.tensor([0.5, 0.2])).tolist()
    element = torch.arange(antennas) // (1 + is_crossed)
    cycles = angle.cos()[..., None] * element / 2
    own = torch.rand(cycles.shape, generator=rng)
    cycles = (
        own if is_scattered else cycles + own[..., :1] * (torch.arange(antennas) % 2 * is_crossed)
    )
    return Site(spin(cycles) * share.sqrt()[..., None, None], delay)


@torch.no_grad()
def fit_to_decisions(
    estimator: nn.Module, y: Tensor, prior: Tensor, prior_var: Tensor
) -> tuple[ChannelEstimate, Tensor, Tensor]:
    """One turbo iteration on grids [frame, ...] of Gaussian symbols, with a decoder's prior.

    Returns the fit, and the mean and variance of the decisions that it was fitted to. As in a
    receiver, those have seen y, and so have absorbed part of the first fit's errors.
    """
    estimate: ChannelEstimate = estimator(y)
    whiten = whitener(estimate.noise_cov)
    h, left = (mix_antennas(whiten, each) for each in (estimate.h, y - _signal(estimate, prior)))
    energy = power(h).sum(1)
    others = (energy * prior_var).sum(1, keepdim=True) - energy * prior_var
    noise_var = 1 + others / y.shape[1]
    x_var = prior_var / (1 + prior_var * energy / noise_var)
    x = prior + x_var / noise_var * (h.conj() * left[:, :, None]).sum(1)
    if isinstance(estimator, KernelEstimator):
        estimate = estimator.refine(estimate, y - _signal(estimate, x), x, x_var)
    return estimate, x, x_var


def _signal(estimate: ChannelEstimate, x: Tensor) -> Tensor:
    return (estimate.h * x[:, None]).sum(2)


def correction(
    refiner: BeamRefiner,
    y: Tensor,
    h: Tensor,
    x: Tensor,
    x_var: Tensor,
    noise_cov: Tensor,
    usual: LinkProfile | None = None,
) -> Tensor:
    """What the refiner adds to one frame's h: [rx, stream, 1, bin]."""
    whiten = whitener(noise_cov)[None]
    h, residual = (mix_antennas(whiten, part[None])[0] for part in (h, y - (h * x).sum(1)))
    steps = least_squares_step(h, residual, x, x_var)
    return refiner(*steps, torch.linalg.inv(whiten[0]), usual).transpose(0, 1)[:, :, None]


def error_loss(error: Tensor) -> Tensor:
    """The log of the power of each stream's error [rx, stream, ...], in units of the noise."""
    return (power(error).mean((0, 2, 3)) + _NEGLIGIBLE).log().mean()
