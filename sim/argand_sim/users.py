"""Transmitters that differ in power, carrier offset and timing, as a block before the channel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from argand.errors import check_range
from argand.stream import Block, Samples
from argand.waveform import Waveform


@dataclass(frozen=True, kw_only=True)
class Differences:
    """Each has a value for each user, and is repeated if it is too short."""

    power_db: tuple[float, ...] = (0.0,)
    cfo_hz: tuple[float, ...] = (0.0,)
    delay_samples: tuple[int, ...] = (0,)

    def __post_init__(self) -> None:
        limits = {"power_db": (-np.inf, 100), "cfo_hz": (-1e9, 1e9), "delay_samples": (0, 2**16)}
        for key, (low, high) in limits.items():
            for value in getattr(self, key) or [np.nan]:
                check_range(key, value, low, high)


class Users(Block):
    """Applies `Differences` to a transmitter's `Samples`, however they are cut."""

    antennas: int

    def __init__(self, waveform: Waveform, differences: Differences, period_samples: int) -> None:
        def by_stream(values: tuple[float, ...]) -> np.ndarray:
            return np.resize(values, len(waveform.user_streams)).repeat(waveform.user_streams)

        self.antennas, self.period_samples = waveform.streams, period_samples
        self._gains = 10 ** (by_stream(differences.power_db) / 20)
        self._cycles = by_stream(differences.cfo_hz) / waveform.sample_rate_hz
        self._delays = by_stream(differences.delay_samples)
        self._history = np.zeros((self._delays.max(), self.antennas), np.complex64)
        self._next: Samples | None = None

    def process(self, item: Samples) -> Iterator[Samples]:
        held, steps = np.concatenate([self._history, item.values]), np.arange(len(item.values))
        late = np.take_along_axis(held, len(self._history) + steps[:, None] - self._delays, 0)
        self._history = held[len(steps) :]
        self._next = replace(item, values=0 * self._history, first_sample=item.end_sample)
        tones = np.exp(2j * np.pi * np.outer(item.first_sample + steps, self._cycles))
        yield replace(item, values=(late * self._gains * tones).astype(np.complex64))

    def finish(self) -> Iterator[Samples]:
        if self._next and len(self._history):
            yield from self.process(self._next)
