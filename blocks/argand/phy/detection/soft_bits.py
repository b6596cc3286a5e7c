"""Between soft symbols and soft bits. An LLR is log P(bit = 0) - log P(bit = 1)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from argand.waveform import Constellation


def max_log_llr(
    amplitude: Tensor, precision: Tensor, constellations: Sequence[Constellation]
) -> Tensor:
    """Exact max-log LLRs for an odd integer on each axis, seen in Gaussian noise.

    Args:
        amplitude: [frame, stream, axis, element]; I and Q in multiples of the stream's `unit`.
        precision: broadcasts to that; one over their error variances.
    Returns:
        [frame, stream, bit, element], with zeros past a stream's own number of bits.
    """
    most, streams = max(own.bits for own in constellations), []
    for stream, own in enumerate(constellations):
        llrs, folded, half = [], amplitude[:, stream], own.levels // 2
        while half:
            # Each level between the observation and the bit's boundary steepens the slope.
            distance = half * folded - sum(folded.clamp(-2 * n, 2 * n) for n in range(1, half))
            llrs.append(2 * precision[:, stream] * distance)
            # Gray labels mirror about the boundary, so the next bit is the folded value's sign.
            folded, half = half - folded.abs(), half // 2
        streams.append(nn.functional.pad(torch.cat(llrs, 1), (0, 0, 0, most - own.bits)))
    return torch.stack(streams, 1)


def soft_symbols(llr: Tensor, constellations: Sequence[Constellation]) -> tuple[Tensor, Tensor]:
    """LLRs [frame, stream, bit, element], taken as independent -> means and variances."""
    means, variances = [], []
    for stream, own in enumerate(constellations):
        signs = torch.tanh(llr[:, stream, : own.bits] / 2).split(2, 1)
        mean, square = signs[-1], torch.ones_like(signs[-1])
        for depth, sign in enumerate(reversed(signs[:-1]), 1):
            mean, square = sign * (2**depth - mean), 4**depth - 2 ** (depth + 1) * mean + square
        means.append(torch.complex(*(own.unit * mean).unbind(1)))
        variances.append(own.unit**2 * (square - mean.square()).sum(1).clamp(min=0))
    return torch.stack(means, 1), torch.stack(variances, 1)
