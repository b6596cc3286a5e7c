"""Real-valued losses on complex values.

For a real loss L, PyTorch's `z.grad` is dL/dx + j dL/dy, which is twice dL/dz*.
"""

import math

from torch import Tensor
from torch.nn import functional


def power(z: Tensor) -> Tensor:
    """|z|^2, without the square root of `abs`."""
    return z.real.square() + z.imag.square()


def mse(estimate: Tensor, target: Tensor) -> Tensor:
    """The mean of |estimate - target|^2 over all elements."""
    return power(estimate - target).mean()


def nmse(estimate: Tensor, target: Tensor) -> Tensor:
    """Each item's error over its own power, averaged over the batch on the first axis."""
    error, size = (power(z).reshape(len(z), -1).sum(1) for z in (estimate - target, target))
    return (error / size).mean()


def gaussian_nll(estimate: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    """The mean of -log p(target), in nats, under circular Gaussian errors of that variance."""
    return (power(estimate - target) / variance + (math.pi * variance).log()).mean()


def bit_cross_entropy(llr: Tensor, signs: Tensor) -> Tensor:
    """The mean cross-entropy, in bits per bit, of LLRs log(P(0) / P(1)).

    `signs` is 1 - 2 * bit, or 0 for a place that is to be left out.
    """
    used = signs.abs()
    return (functional.softplus(-signs * llr) * used).sum() / (used.sum() * math.log(2))
