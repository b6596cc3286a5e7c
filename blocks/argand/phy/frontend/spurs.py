"""Finding what a window of samples [time, antenna] holds besides frames: tones and I/Q images.

DC is a tone too. All of this is on the host, as it looks at one window in many.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage, special

_FALSE_ALARM = 1e-9  # per bin
_MARGIN = 1.5  # pilots on a comb make an OFDM spectrum uneven
_UNSCRAMBLED_SUBCARRIERS = 6  # constant pilots or data can put so much into one line
_OVER_SIDES, _OVER_BAND = 4.0, 8.0  # a hump five subcarriers wide, which no channel makes
_UNSTEADY = 8.0  # what is left of a line over the level around it, if its phase wanders
_NOTCH_SUBCARRIERS = np.geomspace(0.02, 8, 24)


class Line(NamedTuple):
    """A steady tone, amplitude [antenna] exp(j radians n), where n = 0 at the window's start."""

    radians: float
    amplitude: np.ndarray


class NarrowbandInterferer(NamedTuple):
    """A modulated narrowband interferer, as `direction` [antenna] times a Gauss-Markov process.

        a[n] = pole a[n - 1] + noise, with E|a|^2 = level

    `usual` [antenna] is the power of all else, were it everywhere as it is near the interferer.
    The direction has unit length when weighed by that.
    """

    pole: complex
    level: float
    direction: np.ndarray
    usual: np.ndarray


class Spectrum:
    """The periodogram of a window [time, antenna], and the level that each bin's neighbours have.

    `fft_size` is the waveform's, and sets the width of a subcarrier.
    """

    def __init__(self, window: np.ndarray, fft_size: int) -> None:
        self._window = window
        self._fft_size = fft_size
        self._taper = np.hanning(len(window)).astype(np.float32)
        self._size = fft.next_fast_len(len(window))
        self._per_subcarrier = len(window) / fft_size
        self._bins = fft.fft(window.T * self._taper, self._size)
        self._power = np.square(abs(self._bins), dtype=float)
        side = max(16, round(2 * self._per_subcarrier))
        mean = ndimage.uniform_filter1d(self._power, side, mode="wrap")
        # The greater side, so that a band's edge is no line; and never within rounding of the peak.
        usual = np.maximum(np.roll(mean, side // 2 + 3, 1), np.roll(mean, -side // 2 - 3, 1))
        self._usual = np.maximum(usual, 1e-11 * self._power.max() + 1e-300)

    def subcarriers_worth(self, line: Line) -> float:
        """A line's power over that of one subcarrier's width around it."""
        usual = self._usual[:, round(line.radians / (2 * np.pi) * self._size) % self._size]
        level = usual / (self._taper @ self._taper * len(self._window)) * self._per_subcarrier
        return float((abs(line.amplitude) ** 2 / level).max())

    def strongest_line(self, scrambled: bool) -> Line | None:
        """The strongest tone that stands above its neighbours by more than chance, if any does.

        Frames that are not `scrambled` make lines themselves, so then a tone must be stronger.
        """
        antennas = len(self._power)
        ratio = (self._power / self._usual).mean(0)
        chance = _MARGIN * special.gammainccinv(antennas, _FALSE_ALARM) / antennas
        limit = np.full(self._size, chance)
        if not scrambled:
            limit[1:] = max(chance, _UNSCRAMBLED_SUBCARRIERS * self._per_subcarrier / 1.5)
        if not (found := np.flatnonzero(ratio > limit)).size:
            return None
        return self._line(found[self._power[:, found].sum(0).argmax()])

    def interferer(self, used_bins: int) -> NarrowbandInterferer | None:
        """The clearest modulated narrowband interferer, if there is one.

        That is a hump of about five subcarriers, well above both its sides and the band, which no
        steady tone explains. Frames fill `used_bins` subcarriers.
        """
        edges = np.arange(self._fft_size) * self._size // self._fft_size
        cells = np.add.reduceat(self._power, edges, 1) / np.diff(edges, append=self._size)
        hump, side = (ndimage.uniform_filter1d(cells, n, mode="wrap") for n in (5, 7))
        usual = np.maximum(np.roll(side, 7, 1), np.roll(side, -7, 1)).clip(
            1e-11 * cells.max() + 1e-300
        )
        band = (cells.sum(1, keepdims=True) - 5 * hump) / (used_bins - 5)
        height = (hump / np.maximum(_OVER_SIDES * usual, _OVER_BAND * band)).mean(0)
        if height[cell := height.argmax()] < 1:
            return None
        reach = round(4 * self._per_subcarrier)
        usual = usual[:, cell] + 1e-6 * usual[:, cell].max()
        near = edges[cell] + np.arange(-reach, reach)
        bins = self._bins.take(near, 1, mode="wrap") / np.sqrt(usual)[:, None]
        direction = np.linalg.eigh(bins @ bins.conj().T).eigenvectors[:, -1]
        raw = abs(direction.conj() @ bins) ** 2
        weights = direction.conj() / np.sqrt(usual)

        line = self._line(near[raw.argmax()])
        steady = weights @ line.amplitude * np.exp(1j * line.radians * np.arange(len(self._window)))
        left = fft.fft((self._window @ weights - steady) * self._taper, self._size)
        left = abs(left.take(near, mode="wrap")) ** 2
        if ndimage.uniform_filter1d(left, 8).max() < _UNSTEADY:
            return None

        # Of the filters that follow it, take the one that leaves least of it and harms least.
        centre = near @ raw**2 / (raw @ raw)
        apart = (near - centre) / self._per_subcarrier
        widths = _NOTCH_SUBCARRIERS[:, None]
        harm = ((left - 1) * apart**2 + widths**2) / (apart**2 + widths**2)
        gain = 2 * np.pi / self._fft_size * _NOTCH_SUBCARRIERS[harm.sum(1).argmin()]
        level = (raw - 1).sum() / self._size
        pole = np.exp(2j * np.pi * centre / self._size - gain**2 / (2 * level))
        usual = usual / (self._taper @ self._taper)
        return NarrowbandInterferer(complex(pole), float(level), direction * np.sqrt(usual), usual)

    def _line(self, peak: int) -> Line:
        radians = 2 * np.pi * peak / self._size
        half = len(self._window) // 2
        times = np.arange(len(self._window))
        for _ in range(3):  # the phase advance between the halves gives the fraction of a bin
            still = self._window * np.exp(-1j * radians * times)[:, None]
            first, second = (
                np.sqrt(np.hanning(half))[:, None] * still[: 2 * half].reshape(2, half, -1)
            ).sum(1)
            radians += np.angle((second * first.conj()).sum()) / half
        return Line(float(radians), (self._window * np.exp(-1j * radians * times)[:, None]).mean(0))


class ImageMeter:
    """Measures I/Q imbalance blindly, from the samples' second moments.

    An imbalance makes y = x + w conj(x) of a circular x, and so E[y^2] = 2 w E|y|^2, nearly.
    `occupied_share` is the signal's bandwidth over the sample rate.
    """

    def __init__(self, occupied_share: float) -> None:
        self._occupied = occupied_share
        self._moments = np.zeros((3, 1), complex)  # decaying sums of y^2, |y|^2 and |y|^4

    def add(self, window: np.ndarray) -> np.ndarray | None:
        """Take in a window [time, antenna], and return w [antenna].

        It is zero where it is within chance or too large for an imbalance; None if that is all.
        """
        x = window.T.astype(complex, order="C")
        energy = x.real**2 + x.imag**2
        fresh = np.array([(x * x).sum(1), energy.sum(1), (energy**2).sum(1)])
        self._moments = self._moments * [[0.8], [0.8], [0.64]] + fresh
        square, total, spread = self._moments
        circularity = square / (total.real + 1e-300)
        plain = (self._occupied * abs(square) ** 2 > 25 * spread.real) & (abs(circularity) < 0.4)
        image = plain * circularity / (1 + np.sqrt(np.maximum(1 - abs(circularity) ** 2, 0)))
        return image.astype(np.complex64) if plain.any() else None
