"""How far one antenna's samples lag another's, from the frames that each shows alone.

Every pair of frames with the same number proposes a skew. When frames come regularly, many skews
fit. Then the data tell: if two antennas hear the same frame, their covariance on each bin is

    E[y_a conj(y_b)] = sum over streams s of h_as conj(h_bs)

and otherwise it is zero. Where the channel makes it zero anyway, only the first frames can tell.
"""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from argand.nn import power
from argand.phy.estimation.least_squares import LeastSquaresEstimator
from argand.phy.ofdm.demodulator import best_lag, spill_table
from argand.waveform import FrameLayout

_MOST_FRAMES, _MOST_BINS = 64, 256  # of the reference, that are compared
_PROOF_SIGMAS = 6.0
_CLEARLY_BETTER = 3.0  # times the coherence without a skew
_AS_GOOD = 0.7
_LEAST_SHARE = 0.4  # of the data that two frames must have in common; headers and padding are less
_LEAST_COHERENCE = 0.05  # of antennas that hear the same paths
_STRONG = 0.3  # of the strongest path's power
_RANGE = (0.1, 0.5, 0.9)  # quantiles of the frames' lags, which must agree that there is a skew
_estimator_for = lru_cache(1)(LeastSquaresEstimator)


class AntennaFrames:
    """The frames that one antenna shows, from their grids [frame, 1, symbol, bin] on the host.

    Attributes:
        starts: [frame], in samples.
        numbers: [frame]; their places in the schedule, or zeros.
        data: [bin, frame, symbol]; on some of the bins, scaled to unit energy on each. Pilots are
            left out, as all frames have the same.
    """

    def __init__(
        self, layout: FrameLayout, starts: np.ndarray, numbers: np.ndarray, grids: Tensor
    ) -> None:
        self.layout, self.starts, self.numbers, self._grids = layout, starts, numbers, grids
        is_data = layout.data[:, layout.band]
        bins = np.flatnonzero(is_data.sum(0) == is_data.sum(0).max())
        self._bins = bins[:: -(-len(bins) // _MOST_BINS)]
        symbols = np.nonzero(is_data.T[self._bins])[1].reshape(len(self._bins), -1)
        data = grids.numpy()[:, 0, symbols, self._bins[:, None]].swapaxes(0, 1)
        self._norm = np.linalg.norm(data, axis=2, keepdims=True) + 1e-30
        self.data = data / self._norm

    @cached_property
    def strong_delays(self) -> np.ndarray:
        """[frame]; how many samples later it would start, if timed by its strong paths alone."""
        layout, guard = self.layout, self.layout.guard_samples
        symbols = layout.training.any((0, 2))
        pilots = layout.training[:, symbols, layout.band].conj()
        matched = np.einsum("ftb,stb->fsb", self._grids.numpy()[:, 0, symbols], pilots)
        delays = np.arange(-(reach := 3 * guard // 4), reach + 1)
        echoes = torch.from_numpy(fft.ifft(matched, layout.fft_size)[..., delays])
        profile, spill = power(echoes).sum(1).float(), torch.from_numpy(spill_table(delays, guard))
        return delays[best_lag(profile, _STRONG * profile.amax(1), spill).numpy()]

    @cached_property
    def channel(self) -> np.ndarray:
        """[bin, frame, stream]; its mean over the frame, on the scale of a bin's `data`."""
        estimator = _estimator_for(self.layout)
        scale = self._grids.abs().mean() + 1e-30
        h = [estimator(some / scale).h[:, 0].mean(2) * scale for some in self._grids.split(8)]
        by_bin = np.concatenate(h)[..., self._bins].transpose(2, 0, 1)
        return by_bin * self.data.shape[2] ** 0.5 / self._norm


class Skew(NamedTuple):
    """In samples, and positive for an antenna that lags. One that is not `proven` is a guess."""

    samples: int
    proven: bool


def measure_skew(reference: AntennaFrames, other: AntennaFrames, reach_samples: int) -> Skew | None:
    """The other antenna's skew, or None if no frames agree within reach.

    It is zero if that fits, unless the data clearly prove another.
    """
    layout = reference.layout
    # The prefix absorbs a smaller one, or the band is too narrow to resolve it.
    tolerance = max(0.6 * layout.guard_samples, layout.fft_size / len(layout.subcarriers))
    some = slice(None, None, -(-len(reference.starts) // _MOST_FRAMES))
    lags = other.starts - reference.starts[some, None]
    paired = (other.numbers == reference.numbers[some, None]) & (abs(lags) <= reach_samples)
    if not paired.any():
        return None
    order = np.argsort(lags[paired])
    lags = lags[paired][order]
    groups = np.split(np.arange(len(lags)), 1 + np.flatnonzero(np.diff(lags) > 4 * tolerance))

    def by_skew(values: np.ndarray) -> np.ndarray:
        """The mean of [bin, reference's frame, other's frame] for each of `skews`."""
        pairs = values.mean(0)[paired][order]
        return np.array([pairs[group].mean() for group in groups])

    bins, _, symbols = other.data.shape
    chance = 1 / np.sqrt([symbols * bins * len(group) for group in groups])
    measured = reference.data[:, some] @ other.data.conj().mT
    coherence = by_skew(abs(measured) ** 2) - 1 / symbols

    # An antenna that hears one stream alone takes the other streams' pilots for weak echoes, and
    # may be timed half a prefix off. So those that share no paths are timed by their strong ones.
    strong_lags = lags + (other.strong_delays - reference.strong_delays[some, None])[paired][order]
    group_lags = (
        (lags if shared else strong_lags)[group]
        for group, shared in zip(groups, coherence > _LEAST_COHERENCE, strict=True)
    )
    low, skews, high = np.array([np.quantile(each, _RANGE) for each in group_lags]).T
    skews = np.where((low > tolerance) | (high < -tolerance), skews.round(), 0).astype(int)
    to_beat = _CLEARLY_BETTER * coherence[skews == 0].max(initial=0)
    is_rival = coherence > np.maximum(to_beat, _PROOF_SIGMAS * chance / symbols**0.5)
    if 0 in skews and not is_rival.any():
        return Skew(0, proven=True)

    # Frames with alike payloads are coherent too, but not as the channel says.
    expected = reference.channel[:, some] @ other.channel.conj().mT
    agreement = by_skew((measured * expected.conj()).real)
    explained = 2 * agreement - coherence
    error = _PROOF_SIGMAS * chance * np.sqrt(1 / symbols + 2 * by_skew(abs(expected) ** 2))
    proven = is_rival & (explained > np.maximum(error, _AS_GOOD * explained.max()))
    proven &= coherence > _LEAST_SHARE * agreement
    if 0 in skews and not proven.any():
        return Skew(0, proven=True)
    fitting = skews[proven if proven.any() else explained + error >= min(0, explained.max())]
    best = fitting[abs(fitting - (other.starts[0] - reference.starts[0])).argmin()]
    return Skew(int(best), bool(proven.any()))
