"""Between soft symbols and soft bits. An LLR is log P(bit = 0) - log P(bit = 1)."""

import torch
from torch import Tensor

from argand.waveform import Constellation


def max_log_llr(amplitude: Tensor, precision: Tensor, constellation: Constellation) -> Tensor:
    """Exact max-log LLRs for an odd integer on each axis, seen in Gaussian noise.

    Args:
        amplitude: [..., axis, element]; I and Q in multiples of `constellation.unit`.
        precision: the same shape; one over their error variances.
    Returns:
        [..., bit, element]
    """
    llrs, half = [], constellation.levels // 2
    while half:
        # Each level that lies between the observation and the bit's boundary steepens the slope.
        distance = amplitude
        for knee in range(2, 2 * half, 2):
            distance = distance + amplitude - amplitude.clamp(-knee, knee)
        llrs.append(2 * precision * distance)
        # Gray labels mirror about the boundary, so the next bit is the sign of the folded value.
        amplitude, half = half - amplitude.abs(), half // 2
    return torch.cat(llrs, -2)


def soft_symbols(llr: Tensor, constellation: Constellation) -> tuple[Tensor, Tensor]:
    """LLRs [..., bit, element], taken as independent -> mean and variance [..., element]."""
    signs = torch.tanh(llr / 2).split(2, -2)
    mean, square = signs[-1], torch.ones_like(signs[-1])
    for depth, sign in enumerate(reversed(signs[:-1]), 1):
        mean, square = sign * (2**depth - mean), 4**depth - 2 ** (depth + 1) * mean + square
    variance = (square - mean.square()).sum(-2).clamp(min=0)
    return torch.complex(*(constellation.unit * mean).unbind(-2)), constellation.unit**2 * variance
