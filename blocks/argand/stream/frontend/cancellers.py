"""Following an interferer through a stream, and subtracting it."""

import numpy as np

from argand.kernels.cpu.frontend import cancel_line, cancel_narrowband
from argand.phy.frontend.spurs import Line, NarrowbandInterferer

_STRETCH_FFTS, _MEMORY_STRETCHES = 4, 256  # so a canceller disturbs one bin by about -27 dB


class LineCanceller:
    """Follows one line, from the sample on at which its amplitude is given."""

    def __init__(self, line: Line, sample: int, fft_size: int, seen_samples: int) -> None:
        stretch = _STRETCH_FFTS * fft_size
        self._radians, self._stretch = line.radians, sample // stretch
        turns = np.exp(1j * line.radians * np.arange(stretch)).astype(np.complex64)
        self._tone = np.repeat(turns[:, None], len(line.amplitude), 1)
        self._phasors = np.outer(
            [np.exp(-1j * line.radians * (sample % stretch)), 0], line.amplitude
        )
        self._loop = np.array(
            [line.radians * stretch, max(2, seen_samples / stretch), _MEMORY_STRETCHES]
        )

    @property
    def line(self) -> Line:
        return Line(self._radians, self._phasors[0])

    def cancel(self, values: np.ndarray, first: int) -> None:
        stretch, skipped = divmod(first, len(self._tone))
        if stretch != self._stretch:  # it has kept turning through the gap
            self._phasors *= [[np.exp(1j * self._loop[0] * (stretch - self._stretch))], [0]]
        cancel_line(values, skipped, self._tone, self._phasors, self._loop)
        self._stretch = (first + len(values)) // len(self._tone)


class Notch:
    """Follows a wanderer. It takes from the frames only near its frequency and in its direction."""

    def __init__(self, wanderer: NarrowbandInterferer, fft_size: int) -> None:
        self._pole, level, direction, usual = wanderer
        self._vectors, self._fft_size = (
            np.array([direction, 1 / usual, level * direction]),
            fft_size,
        )
        self._state, self._end = np.array([0, level, level, 1, 0], complex), 0

    def covers(self, line: Line) -> bool:
        apart = np.angle(self._pole * np.exp(-1j * line.radians)) / (2 * np.pi) * self._fft_size
        direction, weight, _ = self._vectors
        along = abs((weight * direction.conj()) @ line.amplitude) ** 2
        return bool(abs(apart) < 2 and along > 0.9 * weight.real @ abs(line.amplitude) ** 2)

    def cancelled(self, values: np.ndarray, first: int) -> np.ndarray:
        if first != self._end:  # its phase has wandered on, unseen
            self._state[:2] = 0, self._state[2]
        values, self._end = values.copy(), first + len(values)
        cancel_narrowband(values, self._vectors, self._state, self._pole, self._fft_size)
        return values
