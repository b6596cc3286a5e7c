"""What the networks are asked to learn."""

import torch
from torch import Generator, Tensor, nn

from argand.nn import bit_cross_entropy, gaussian_nll, power
from argand.phy.detection import Observation
from argand.phy.estimation.fitting import ChannelFit
from argand.phy.estimation.kernel_estimator import ChannelEstimate
from argand.phy.estimation.noise import mix_antennas, whitener
from argand_sim.datasets.bits import bit_signs

_NEGLIGIBLE = 0.01  # of the noise: smaller errors cost a detector nothing, so earn no effort


def _robust_nll(error: Tensor, variance: Tensor) -> Tensor:
    """A Gaussian likelihood over the last two axes, which one wild channel cannot swamp."""
    misfit = (error / variance).mean((-2, -1))
    return (variance.log().mean((-2, -1)) + 4 * (misfit / 3).log1p()).mean()


def channel_loss(estimate: ChannelEstimate, h: Tensor, noise_power: Tensor) -> Tensor:
    """A robust negative log-likelihood of the true h [frame, rx, stream, symbol, bin].

    It scores the estimate and its error variance together, relative to `noise_power` [frame].
    """
    noise = estimate.noise_cov.diagonal(dim1=1, dim2=2).real.mean(1) / noise_power
    error = power(estimate.h - h).mean(1) / noise_power[:, None, None, None]
    variance = estimate.error_var * noise[:, None, None, None]
    return _robust_nll(error + _NEGLIGIBLE, variance + _NEGLIGIBLE)


def prediction_loss(fit: ChannelFit, x: Tensor, data_index: Tensor) -> Tensor:
    """A robust negative log-likelihood of y - H x on the data elements, after whitening.

    It serves where the true channel is unknown, but the sent x [frame, stream, symbol, bin] is
    known.
    """
    estimate = fit.estimate
    residual = fit.y - (estimate.h * (x * fit.phase)[:, None]).sum(2)
    error = power(mix_antennas(whitener(estimate.noise_cov.detach()), residual)).mean(1)
    variance = 1 + (estimate.error_var * power(x)).sum(1)
    return _robust_nll(*(part.flatten(1)[:, None, data_index] for part in (error, variance)))


def random_priors(signs: Tensor, rng: Generator) -> Tensor:
    """LLRs such as a struggling decoder would give, for signs [frame, stream, bit, element]."""
    spread = 3 * torch.rand((len(signs), 1, 1, signs.shape[-1]), generator=rng) ** 1.5
    spread = spread * (0.5 + torch.rand(signs.shape, generator=rng))
    noise = spread * torch.randn(signs.shape, generator=rng)
    return signs * (spread**2 / 2 + noise).clamp(-16, 16)


def detector_loss(detector: nn.Module, seen: Observation, x: Tensor, rng: Generator) -> Tensor:
    """Cross-entropy in bits, and a little more to keep the soft symbols unbiased.

    Half of the time, the detector is given `random_priors`. Its soft bits are then scored added to
    those, or it would be rewarded for repeating them.
    """
    signs = bit_signs(x, seen.constellations)
    if torch.rand((), generator=rng) < 0.5:
        symbols, error_var, llr = detector(seen)
        weight = 1 / (1 + error_var.detach())
        bias = (weight * ((symbols - x) * x.conj()).real).sum() / weight.sum()
        calibration = 0.02 * gaussian_nll(symbols, error_var + 1e-3, x) + 20 * bias**2
        return bit_cross_entropy(llr, signs) + calibration
    prior = random_priors(signs, rng)
    return bit_cross_entropy(detector(seen._replace(prior=prior)).llr + prior, signs)
