"""A receiving radio's faults, as a block that follows the channel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from argand.errors import ArgandError, check_range
from argand.stream import Block, Samples
from argand.stream.frontend.resampler import Interpolator
from argand.waveform import Waveform
from argand.waveform.base import RMS_LEVEL, USUAL_CARRIER_HZ

PASS_EDGE, STOP_EDGE = 0.46, 0.54  # of a radio's filters, in cycles per sample

# Each random process has a separate generator, so one fault does not change another's draws.
_LOCAL_OSCILLATOR, _TONE, _INTERFERER, _NOISE, _DIRECTIONS = range(5)


@dataclass(frozen=True, kw_only=True)
class Faults:
    """The settings of a faulty radio, which docs/radios.md describes.

    Levels in dB are relative to one antenna's signal power. A tuple has a value for each antenna,
    and is repeated if it is too short.
    """

    clock_ppm: float = 0.0
    sample_rate_hz: float | None = None
    offset_hz: float = 0.0
    skew_samples: tuple[int, ...] = (0,)
    tone_db: float = -math.inf
    tone_hz: float = 0.0
    tone_width_hz: float = 0.0
    interferer_db: float = -math.inf
    noise_db: tuple[float, ...] = (-math.inf,)
    gain_db: tuple[float, ...] = (0.0,)
    phase_deg: tuple[float, ...] = (0.0,)
    cables: tuple[int, ...] | None = None
    linewidth_hz: float = 0.0
    iq_gain_db: float = 0.0
    iq_phase_deg: float = 0.0
    dc_db: float = -math.inf
    step_db: float = 0.0
    clip_db: float = math.inf
    bits: int | None = None
    scale: float = 1.0
    nan_samples: int = 0
    lost_samples: int = 0
    counted: bool = True
    every_samples: int = 100_003
    seed: int = 0

    def __post_init__(self) -> None:
        for name, low, high in (
            ("clock_ppm", -1000, 1000),
            ("skew_samples", -1000, 1000),
            ("tone_db interferer_db noise_db gain_db dc_db", -math.inf, 100),
            ("tone_width_hz linewidth_hz", 0, 1e9),
            ("tone_hz offset_hz", -1e10, 1e10),
            ("phase_deg iq_phase_deg", -360, 360),
            ("iq_gain_db step_db", -100, 100),
            ("clip_db", -100, math.inf),
            ("scale", 0, 1e12),
            ("every_samples", 2, 2**62),
            ("nan_samples lost_samples", 0, self.every_samples // 2),
            ("seed", 0, 2**62),
        ):
            for key in name.split():
                for value in np.ravel(getattr(self, key)).tolist() or [math.nan]:
                    check_range(key, value, low, high)
        if self.bits is not None:
            check_range("bits", self.bits, 1, 24)
            if self.clip_db == math.inf:
                raise ArgandError("bits needs clip_db, which is the converter's full scale")


class Radio(Block):
    """Applies `Faults` to `Samples`. The output does not depend on how the input is cut."""

    antennas: int

    def __init__(self, waveform: Waveform, antennas: int, faults: Faults) -> None:
        self.faults = faults
        self.antennas = antennas
        layout = waveform.layout
        self._rate_hz = faults.sample_rate_hz or waveform.sample_rate_hz
        waveform.check_source(layout.streams, self._rate_hz)
        self._cables = list(faults.cables or range(antennas))
        if sorted(self._cables) != list(range(antennas)):
            raise ArgandError(f"cables must hold each of 0 to {antennas - 1} once")
        self._level = RMS_LEVEL * math.sqrt(layout.streams)
        carrier_hz = waveform.carrier_frequency_hz or USUAL_CARRIER_HZ
        self._shift_hz = faults.offset_hz + 1e-6 * faults.clock_ppm * carrier_hz
        self._centre_hz = waveform.carrier_frequency_hz and carrier_hz - faults.offset_hz

        ratio = waveform.sample_rate_hz / self._rate_hz * (1 + 1e-6 * faults.clock_ppm)
        edges = (edge / max(1, ratio) for edge in (PASS_EDGE, STOP_EDGE))
        self._clock = Interpolator(ratio, *edges) if ratio != 1 else None
        self._skews = self._each(faults.skew_samples) - min(faults.skew_samples)
        self._history = np.zeros((self._skews.max(), antennas), np.complex64)
        self._rngs = np.random.default_rng(faults.seed).spawn(5)
        directions = np.exp(2j * np.pi * self._rngs[_DIRECTIONS].random((3, antennas)))
        self._tone_direction, self._interferer_direction, self._dc_direction = directions
        self._phases = np.zeros(2)  # where the walks of the local oscillator and the tone stand

    def process(self, item: Samples) -> Iterator[Samples]:
        for run in self._clock.process(item) if self._clock else [item]:
            yield from self._lose(self._distort(run))

    def finish(self) -> Iterator[Samples]:
        for run in self._clock.finish() if self._clock else ():
            yield from self._lose(self._distort(run))

    def _each(self, values: tuple[float, ...]) -> np.ndarray:
        return np.resize(values, self.antennas)

    def _amplitude(self, level_db: float | np.ndarray) -> float | np.ndarray:
        return self._level * 10 ** (level_db / 20)

    def _noise(self, source: int, *shape: int) -> np.ndarray:
        return self._rngs[source].standard_normal((*shape, 2)).view(complex)[..., 0] / 2**0.5

    def _oscillator(self, source: int, times: np.ndarray, hz: float, width_hz: float) -> np.ndarray:
        """[time, 1], with the random walk in phase that gives a line this full width."""
        phase = 2 * np.pi * hz / self._rate_hz * times
        if width_hz and len(times):
            steps = self._rngs[source].standard_normal(len(times))
            walk = (
                self._phases[source]
                + (2 * np.pi * width_hz / self._rate_hz) ** 0.5 * steps.cumsum()
            )
            self._phases[source] = walk[-1]
            phase = phase + walk
        return np.exp(1j * phase)[:, None]

    def _distort(self, run: Samples) -> Samples:
        """Apply the faults in their physical order, from the antenna to the converter."""
        faults = self.faults
        times = np.arange(run.first_sample, run.end_sample)
        held = np.concatenate([self._history, run.values])
        late = len(self._history) + np.arange(len(times))[:, None] - self._skews
        x = np.take_along_axis(held, late, 0)
        self._history = held[len(times) :]
        x = x * self._oscillator(_LOCAL_OSCILLATOR, times, self._shift_hz, faults.linewidth_hz)
        x *= 10 ** (self._each(faults.gain_db) / 20) * np.exp(
            1j * np.radians(self._each(faults.phase_deg))
        )
        if faults.tone_db > -math.inf:
            tone = self._oscillator(_TONE, times, faults.tone_hz, faults.tone_width_hz)
            x += self._amplitude(faults.tone_db) * tone * self._tone_direction
        if faults.interferer_db > -math.inf:
            x += (
                self._amplitude(faults.interferer_db)
                * self._noise(_INTERFERER, len(x), 1)
                * self._interferer_direction
            )
        if max(faults.noise_db) > -math.inf:
            x += self._amplitude(self._each(faults.noise_db)) * self._noise(_NOISE, *x.shape)
        x = x[:, self._cables]
        skew = np.radians(faults.iq_phase_deg)
        x.imag = 10 ** (faults.iq_gain_db / 20) * (x.imag * np.cos(skew) + x.real * np.sin(skew))
        x += self._amplitude(faults.dc_db) * self._dc_direction
        x *= 10 ** (faults.step_db * (times // faults.every_samples % 2) / 20)[:, None]
        parts = np.ascontiguousarray(x).view(float)
        full = self._amplitude(faults.clip_db) / 2**0.5
        parts = parts.clip(-full, full)
        if faults.bits:
            step = full / 2 ** (faults.bits - 1)
            parts = np.minimum(np.rint(parts / step) * step, full - step)
        values = (faults.scale * parts).astype(np.float32).view(np.complex64)
        return replace(
            run, values=values, sample_rate_hz=self._rate_hz, frequency_hz=self._centre_hz
        )

    def _lose(self, run: Samples) -> Iterator[Samples]:
        """Each period of `every_samples` ends in its NaN samples, and then its lost ones."""
        faults = self.faults
        before_end = (
            faults.every_samples
            - np.arange(run.first_sample, run.end_sample) % faults.every_samples
        )
        run.values[before_end <= faults.nan_samples + faults.lost_samples] = np.nan
        edges = np.flatnonzero(
            np.diff(before_end > faults.lost_samples, prepend=False, append=False)
        )
        for begin, end in edges.reshape(-1, 2).tolist():
            first = run.first_sample + begin
            first -= 0 if faults.counted else first // faults.every_samples * faults.lost_samples
            yield replace(run, values=run.values[begin:end], first_sample=first)
