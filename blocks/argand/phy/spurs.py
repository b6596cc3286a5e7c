"""Finding a radio's own additions in a window of samples [time, antenna]: tones and I/Q images.

DC is a tone too. All of this is on the host, as it looks at one window in many.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage, special

_FALSE_ALARM = 1e-9  # per bin
_MARGIN = 1.5  # pilots on a comb make an OFDM spectrum uneven
_UNSCRAMBLED_SUBCARRIERS = 6  # constant pilots or data can put so much into one line


class Line(NamedTuple):
    """amplitude [antenna] exp(j radians n), with n counted from the window's start."""

    radians: float
    amplitude: np.ndarray


class Spectrum:
    """A window's power in each bin, and what its neighbours lead one to expect there."""

    def __init__(self, window: np.ndarray, fft_size: int) -> None:
        self._window, self._taper = window, np.hanning(len(window)).astype(np.float32)
        self._size, self._per_subcarrier = fft.next_fast_len(len(window)), len(window) / fft_size
        self._power = np.square(abs(fft.fft(window.T * self._taper, self._size)), dtype=float)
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
        antennas, ratio = len(self._power), (self._power / self._usual).mean(0)
        chance = _MARGIN * special.gammainccinv(antennas, _FALSE_ALARM) / antennas
        limit = np.full(self._size, chance)
        if not scrambled:
            limit[1:] = max(chance, _UNSCRAMBLED_SUBCARRIERS * self._per_subcarrier / 1.5)
        if not (found := np.flatnonzero(ratio > limit)).size:
            return None
        radians = 2 * np.pi * found[self._power[:, found].sum(0).argmax()] / self._size
        half, times = len(self._window) // 2, np.arange(len(self._window))
        for _ in range(3):  # how it turns from one half to the other tells the rest of a bin
            still = self._window * np.exp(-1j * radians * times)[:, None]
            first, second = (
                np.sqrt(np.hanning(half))[:, None] * still[: 2 * half].reshape(2, half, -1)
            ).sum(1)
            radians += np.angle((second * first.conj()).sum()) / half
        return Line(float(radians), (self._window * np.exp(-1j * radians * times)[:, None]).mean(0))


class ImageMeter:
    """An imbalance makes y = x + w conj(x) of a circular x, and so E[y^2] = 2 w E|y|^2, nearly."""

    def __init__(self, occupied_share: float) -> None:
        self._occupied, self._moments = occupied_share, np.zeros((3, 1), complex)

    def add(self, window: np.ndarray) -> np.ndarray | None:
        """Returns w [antenna], if any is beyond chance and yet small enough to be an imbalance."""
        x = window.T.astype(complex, order="C")
        energy = x.real**2 + x.imag**2
        fresh = np.array([(x * x).sum(1), energy.sum(1), (energy**2).sum(1)])
        self._moments = self._moments * [[0.8], [0.8], [0.64]] + fresh
        square, total, spread = self._moments
        circularity = square / (total.real + 1e-300)
        plain = (self._occupied * abs(square) ** 2 > 25 * spread.real) & (abs(circularity) < 0.4)
        image = plain * circularity / (1 + np.sqrt(np.maximum(1 - abs(circularity) ** 2, 0)))
        return image.astype(np.complex64) if plain.any() else None
