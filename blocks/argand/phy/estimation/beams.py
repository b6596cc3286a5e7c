"""A second look at a fitted channel, across the array and far past the prefix.

`KernelEstimator` takes the antennas as independent, and models echoes only near the frame's timing.
This stage turns the antennas into each stream's eigenbeams, and looks along delay at what that fit
has and at what it leaves. A model then says, for each beam and delay, how much to add to the fit:
echoes that it missed, less noise that it took for a beam's signal.

A model takes `Taps`, and gives that correction [stream, beam, delay] on their scale. Eigenbeams do
not depend on the antennas' order or phases, and a model treats any number of them alike.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor, nn

from argand.nn import ComplexConv1d, power
from argand.phy.estimation.basis import delay_reach_samples
from argand.phy.tables import Tables
from argand.waveform import FrameLayout

_EARLIEST_PREFIXES, _LATEST_PREFIXES = 1.5, 5.0
_OVERSAMPLING = 1.4  # of the delay axis, at least
_FALSE_ALARM = 1e-3  # per delay


def fast_size(least: float) -> int:
    """The next FFT size that is 64 or 192 times a power of two, which every backend is quick at."""
    return min(base << max(0, math.ceil(math.log2(least / base))) for base in (64, 192))


@cache
def chance_power(antennas: int) -> float:
    """The most that noise of unit power gives a tap, summed over the antennas."""
    return float(special.gammainccinv(antennas, _FALSE_ALARM))


class Taps(NamedTuple):
    """Impulse responses [stream, beam, delay], scaled so that the errors in `left` have unit power.

    Attributes:
        fitted: of the channel's mean over the frame.
        left: of what least squares would add to that.
        usual: the power that earlier frames had there; zero if none are remembered.
    """

    fitted: Tensor
    left: Tensor
    usual: Tensor


class LinkProfile(NamedTuple):
    """Where a link's power lay in earlier frames. Each stream's adds up to one.

    Attributes:
        covariance: [stream, rx, rx].
        delays: [stream, delay].
    """

    covariance: Tensor
    delays: Tensor

    def to(self, device: torch.device | str) -> "LinkProfile":
        return LinkProfile(self.covariance.to(device), self.delays.to(device))


class BeamNetwork(nn.Module):
    """Complex filters along delay, each opened by a gate that reads the power around it."""

    def __init__(self, channels: int = 4, width: int = 12) -> None:
        super().__init__()
        self.filters = ComplexConv1d(2, channels, 5)
        self.local = nn.Conv1d(channels + 3, width, 3, padding="same")
        self.shared = nn.Conv1d(2 * (channels + 3) + 1, width, 5, padding="same", dilation=2)
        self.beam = nn.Conv1d(channels + 3, width, 1)
        self.gates = nn.Conv1d(width, channels, 3, padding="same")
        nn.init.constant_(self.gates.bias, -3)  # type: ignore[arg-type]

    def forward(self, taps: Taps) -> Tensor:
        streams, beams, delays = taps.left.shape
        level = power(taps.fitted)
        # A strong tap needs no correction, so the filters see it limited.
        limited = taps.fitted * (1 + level / 4).rsqrt()
        filtered = self.filters(torch.stack([limited, taps.left], 2).flatten(0, 1))
        powers = torch.stack([level, power(taps.left), taps.usual], 2).flatten(0, 1)
        powers = torch.cat([powers, power(filtered)], 1).unflatten(0, (streams, beams))
        own, by_delay, by_beam = (
            each.log1p() / 2 for each in (powers, powers.mean(1), powers.mean(-1, keepdim=True))
        )
        count = own.new_full((streams, 1, delays), beams**-0.5)
        shared = torch.cat(
            [by_delay, by_delay.mean(-1, keepdim=True).expand_as(by_delay), count], 1
        )
        hidden = self.local(own.flatten(0, 1)) + self.beam(by_beam.flatten(0, 1))
        hidden = hidden + self.shared(shared).repeat_interleave(beams, 0)
        gates = self.gates(nn.functional.silu(hidden)).sigmoid()
        return (gates * filtered).sum(1).view(streams, beams, delays)


class SampleCovariance(nn.Module):
    """The classical model: a Wiener gain from the power that is measured at each delay.

    That power is the beams' mean, shared among them as the sample covariance's eigenvalues are.
    """

    def forward(self, taps: Taps) -> Tensor:
        def smoothed(values: Tensor) -> Tensor:
            return nn.functional.avg_pool1d(values.mean(1, keepdim=True), 5, 1, 2)

        beams = taps.left.shape[1]
        chance = 1 + 1.5 * (3 * beams) ** -0.5
        share = power(taps.fitted).sum(-1, keepdim=True)
        share = 0.3 + 0.7 * share / (share.mean(1, keepdim=True) + 1e-30)
        missed = (smoothed(power(taps.left)) - chance).relu() * share
        return taps.left * missed / (1 + missed)


class BeamRefiner(Tables):
    """Runs a model on one frame of a layout."""

    window: Tensor
    far: Tensor

    def __init__(self, layout: FrameLayout, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.size = size = fast_size(_OVERSAMPLING * len(layout.subcarriers))
        prefix_taps = layout.guard_samples * size / layout.fft_size
        early = min(int(_EARLIEST_PREFIXES * prefix_taps) + 2, size // 4)
        late = min(int(_LATEST_PREFIXES * prefix_taps) + 2, size // 2)
        taps = np.arange(-early, late)
        is_far = abs(taps) * layout.fft_size / size > delay_reach_samples(layout)
        self.keep(window=taps % size, far=taps[is_far] % size)

    def forward(
        self, fitted: Tensor, left: Tensor, energy: Tensor, root: Tensor, usual: LinkProfile | None
    ) -> Tensor:
        """What to add to the channel on every symbol: [stream, rx, bin].

        Args:
            fitted, left: [stream, rx, bin]; see `least_squares_step`. They are whitened.
            energy: [stream]; of what was sent on one bin, so `left` has errors of 1 / energy.
            root: [rx, rx]; what undoes the whitening. `usual` and the result are not whitened.
        """
        bins, scale = fitted.shape[-1], energy.sqrt()[:, None, None]
        with torch.no_grad():
            beams = torch.linalg.eigh((fitted @ fitted.mH).nan_to_num(0, 0, 0)).eigenvectors
        both = self._to_taps(beams.mH @ torch.stack([fitted, left])) * scale
        expected = torch.zeros_like(both[0].real)
        if usual:
            steering = torch.linalg.solve_triangular(root.mH, beams, upper=True)
            by_beam = (steering.conj() * (usual.covariance @ steering)).sum(1).real
            expected = (by_beam / by_beam.sum(1, keepdim=True))[..., None] * usual.delays[:, None]
            expected = expected.relu() * power(both[0]).sum((1, 2), keepdim=True)
        correction = self.model(Taps(both[0], both[1], expected))
        taps = correction.new_zeros(*correction.shape[:2], self.size)
        spectrum = torch.fft.fft(taps.index_copy(2, self.window, correction))[..., :bins]
        return root @ beams @ spectrum * (bins**0.5 / self.size / scale)

    def missed_nats(self, left: Tensor, energy: Tensor) -> Tensor:
        """How much of the signal lies in echoes that the fit cannot model, beyond chance."""
        _, antennas, bins = left.shape
        taps = torch.fft.ifft(left, self.size, norm="forward")[..., self.far]
        excess = power(taps).sum(1) * energy[:, None] / bins - chance_power(antennas)
        return excess.relu().sum() * bins / self.size

    def profile(self, h: Tensor) -> LinkProfile:
        """That of a channel [stream, rx, bin]."""
        delays = power(self._to_taps(h)).sum(1)
        covariance = h @ h.mH / (power(h).sum((1, 2), keepdim=True) + 1e-30)
        return LinkProfile(covariance, delays / (delays.sum(1, keepdim=True) + 1e-30))

    def _to_taps(self, values: Tensor) -> Tensor:
        taps = torch.fft.ifft(values, self.size, norm="forward")
        return taps[..., self.window] * values.shape[-1] ** -0.5


def least_squares_step(
    h: Tensor, residual: Tensor, x: Tensor, x_var: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The channel's mean over a frame, and what least squares would add to it on each bin.

    Args:
        h: [rx, stream, symbol, bin].
        residual: [rx, symbol, bin]; y less h x.
        x, x_var: [stream, symbol, bin]; the mean and variance of what was sent.
    Returns:
        Those two, [stream, rx, bin], and each stream's energy on a typical bin.
    """
    gradient = (residual[:, None] * x.conj() - h * x_var).sum(2).transpose(0, 1)
    return h.mean(2).transpose(0, 1), *scaled_step(gradient, (power(x) + x_var).sum(1))


def scaled_step(gradient: Tensor, by_bin: Tensor) -> tuple[Tensor, Tensor]:
    """The last two results of `least_squares_step`, given the energy [stream, bin] on each bin."""
    energy = by_bin.square().sum(1) / (by_bin.sum(1) + 1e-30) + 1e-9
    return gradient / by_bin.maximum(energy[:, None])[:, None], energy
