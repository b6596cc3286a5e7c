"""Teaching the amplifier network shapes that a few fitted numbers adapt to any transmitter.

Each batch is fitted as a receiver would fit it, by ridge regression on some noisy symbols, and is
scored on the others. The gradient runs through that fit (Bertinetto and others, 2019).
"""

import numpy as np
import torch
from torch import Generator, Tensor, nn

from argand.nn import power
from argand.phy.hardware.operations import Operations
from argand.phy.hardware.regression import Belief, newton_step, weighed_sum
from argand.phy.hardware.transmitter import AMPLIFIER, TERMS, TransmitterShapes, less_tilt
from argand_sim.radio.amplifiers import TransmitterFaults, distort_grids

_STREAMS, _SYMBOLS = 8, 6
_FILTER_ORDERS = 3
_OCCAM_WEIGHT = 0.003
_NEGLIGIBLE = 0.03  # of the noise


def random_transmitter(rng: Generator) -> TransmitterFaults:
    """From nearly linear to driven so hard that only QPSK gets through."""
    kind, backoff, smoothness, am_pm, memory, seed = torch.rand(6, generator=rng).tolist()
    return TransmitterFaults(
        amplifier=("rapp", "rapp", "saleh", "memory-polynomial")[int(4 * kind)],
        backoff_db=11 * backoff**1.3,
        smoothness=0.8 * 12**smoothness,
        am_pm_deg=35 * float(np.sign(am_pm - 0.5)) * (2 * am_pm - 1) ** 2,
        memory=0.5 * memory,
        seed=int(2**24 * seed),
    )


def soften(x: Tensor, doubt: Tensor, rng: Generator) -> Tensor:
    """The mean of Gaussian symbols x, after a noisy look that leaves the variance `doubt`."""
    noise = torch.randn(x.shape, dtype=torch.cfloat, generator=rng)
    return (1 - doubt) * x + (doubt * (1 - doubt)).sqrt() * noise


def fit_loss(
    model: TransmitterShapes, x: Tensor, x_var: Tensor, added: Tensor, seen: Tensor, weight: Tensor
) -> Tensor:
    """The log of the error that a fit to the even symbols leaves on the odd ones.

    Args:
        x, x_var: [stream, symbol, bin]; soft decisions on what the modulator was given.
        added: the same shape; what the transmitter added to it, or the best that is known of that.
        seen: that with noise, whose inverse variance is `weight`.
    """
    # A channel's fit takes up any smooth filter, so shapes gain nothing by modelling one.
    frequencies = torch.linspace(-1, 1, x.shape[-1], device=x.device)
    filtered = torch.stack([x * frequencies**order for order in range(1, _FILTER_ORDERS + 1)], 1)
    shapes = torch.cat([model(x, x_var, x.new_zeros(len(x), TERMS), x), filtered], 1)
    root = weight.sqrt().expand_as(x_var)
    design = (shapes * root[:, None])[:, :, ::2].flatten(2)
    target = (seen * root)[:, ::2].flatten(1)[..., None]
    precision = design.conj() @ design.mT + torch.eye(shapes.shape[1], device=x.device)
    coefficients = torch.linalg.solve(precision, design.conj() @ target)
    error = (added - (coefficients[..., None] * shapes).sum(1)) * root
    # The evidence's Occam factor is least for shapes whose coefficients have unit covariance.
    fit = power(coefficients[:, AMPLIFIER.start : TERMS]).sum() / len(x)
    occam = fit + precision.logdet().real.mean()
    return (power(error[:, 1::2]).mean(-1) + _NEGLIGIBLE).log().mean() + _OCCAM_WEIGHT * occam


@torch.no_grad()
def fitted_distortion(model: TransmitterShapes, x: Tensor, seen: Tensor, weight: Tensor) -> Tensor:
    """What the model makes of all the symbols of a known x. Arguments are as in `fit_loss`."""
    prior = Belief.vague(len(x), TERMS)
    shapes = less_tilt(model(x, 0 * x.real, prior.mean, x), x, prior.mean, x)
    equations = Operations().normal_equations(shapes, weight * seen, weight)
    return weighed_sum(
        shapes, newton_step(equations, weight.new_ones(len(x)), prior.mean, prior).mean
    )


def random_amplifiers_loss(amplifier: nn.Module, rng: Generator) -> Tensor:
    """`fit_loss` on Gaussian symbols through random amplifiers, at 15 to 40 dB."""
    bins = 24 * int(torch.randint(2, 6, (), generator=rng))
    subcarriers = np.arange(bins) - bins // 2
    x = torch.randn(_STREAMS, _SYMBOLS, bins, dtype=torch.cfloat, generator=rng)
    places = torch.as_tensor(subcarriers)
    sent = [distort_grids(each, places, bins, random_transmitter(rng)) for each in x]
    added = torch.stack(sent) - x
    doubt = 0.9 * torch.rand(_STREAMS, _SYMBOLS, 1, generator=rng) ** 8
    noise_var = 10 ** (-1.5 - 2.5 * torch.rand(_STREAMS, 1, 1, generator=rng))
    seen = added + noise_var.sqrt() * torch.randn(x.shape, dtype=torch.cfloat, generator=rng)
    model = TransmitterShapes(subcarriers, bins, amplifier).to(x.device)
    weight = 1 / (noise_var + 0.1 * doubt)  # about what doubt leaves of a distortion unexplained
    return fit_loss(model, soften(x, doubt, rng), doubt.expand(x.shape), added, seen, weight)
