"""Between soft symbols and soft bits. An LLR is log P(bit = 0) - log P(bit = 1)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from argand.phy.transfers import constant
from argand.waveform.constellation import Constellation, gray_signs

MIN_LOG_WEIGHT = -40.0
"""Of a level against the likeliest. It bounds the LLRs, and keeps clear of slow denormals."""

DECISION_SHARPNESS = 1.25
"""A refit takes the detector's LLRs times this.

Detectors count the channel's error as noise, and a refit on such cautious decisions finds that
noise again. Sharper ones let the loop work its way out. Gains are flat from 1.15 to 1.4.
"""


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
    most, streams = max(each.bits for each in constellations), []
    for stream, constellation in enumerate(constellations):
        llrs, folded = [], amplitude[:, stream]
        half = 1 << constellation.axis_bits[0] - 1
        while half:
            # Each level between the observation and the bit's boundary steepens the slope.
            distance = half * folded - sum(folded.clamp(-2 * n, 2 * n) for n in range(1, half))
            llrs.append(2 * precision[:, stream] * distance)
            # Gray labels mirror about the boundary, so the next bit is the folded value's sign.
            folded, half = half - folded.abs(), half // 2
        llr = torch.cat(llrs, 1)[:, : constellation.bits]
        streams.append(nn.functional.pad(llr, (0, 0, 0, most - constellation.bits)))
    return torch.stack(streams, 1)


def soft_symbols(llr: Tensor, constellations: Sequence[Constellation]) -> tuple[Tensor, Tensor]:
    """LLRs [frame, stream, bit, element], taken as independent -> means and variances."""
    means, variances = [], []
    for stream, constellation in enumerate(constellations):
        signs = torch.tanh(llr[:, stream, : constellation.bits] / 2).split(2, 1)
        mean, square = signs[-1], torch.ones_like(signs[-1])
        for depth, sign in enumerate(reversed(signs[:-1]), 1):
            mean, square = sign * (2**depth - mean), 4**depth - 2 ** (depth + 1) * mean + square
        both_axes = nn.functional.pad(constellation.unit * mean, (0, 0, 0, 2 - mean.shape[1]))
        means.append(torch.complex(*both_axes.unbind(1)))
        variances.append(constellation.unit**2 * (square - mean.square()).sum(1).clamp(min=0))
    return torch.stack(means, 1), torch.stack(variances, 1)


class Levels:
    """The amplitudes that I and Q take, in units, with their priors.

    Centres and precisions are [frame, element, stream, axis], and weights add a last axis of
    levels. Streams with fewer levels than the most have unused ones at the end.

    Attributes:
        has_bits: [stream, axis]; zero for BPSK's Q, and else one.
    """

    def __init__(
        self, constellations: Sequence[Constellation], prior: Tensor | None, like: Tensor
    ) -> None:
        self._bits = max(each.bits for each in constellations)
        depth = (self._bits + 1) // 2
        signs = np.zeros((len(constellations), 2, 1 << depth, depth))
        values, used = np.zeros((2, *signs.shape[:3]))
        for stream, constellation in enumerate(constellations):
            for axis, bits in enumerate(constellation.axis_bits):
                count = 1 << bits
                signs[stream, axis, :count, :bits] = gray_signs(bits)
                values[stream, axis, :count] = range(1 - count, count, 2)
                used[stream, axis, :count] = 1
        self._signs, self._values, self._used = (
            constant(tuple(table.flat), like.dtype, like.device).view(table.shape)
            for table in (signs, values, used)
        )
        self.has_bits = self._used[..., 1]
        self._prior, self._log_prior = prior, 1e30 * (self._used - 1)
        if prior is not None:
            halves = nn.functional.pad(prior / 2, (0, 0, 0, self._bits % 2)).unflatten(2, (-1, 2))
            self._log_prior = self._log_prior + torch.einsum(
                "fsbae,salb->fesal", halves, self._signs
            )

    def moments(self, centre: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        """Each amplitude's mean and variance, after a Gaussian observation."""
        weights = self._weights(centre, precision)
        weights = weights / weights.sum(-1, keepdim=True)
        mean = (weights * self._values).sum(-1)
        return mean, (weights * (self._values - mean[..., None]) ** 2).sum(-1)

    def llr(self, centre: Tensor, precision: Tensor) -> Tensor:
        """[frame, stream, bit, element]; exact, and without each bit's own prior."""
        weights = self._weights(centre, precision)
        zero, one = (
            (torch.einsum("fesal,salb->fsbae", weights, side.relu()) + 1e-30).log()
            for side in (self._signs, -self._signs)
        )
        llr = (zero - one).flatten(2, 3)[:, :, : self._bits]
        return llr if self._prior is None else llr - self._prior

    def _weights(self, centre: Tensor, precision: Tensor) -> Tensor:
        distance = centre[..., None] - self._values
        logs = self._log_prior - 0.5 * precision[..., None] * distance**2
        logs = logs - logs.detach().amax(-1, keepdim=True)
        return logs.clamp(min=MIN_LOG_WEIGHT).exp() * self._used
