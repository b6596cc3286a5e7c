"""The channel as a block: a continuous stream of samples through moving paths."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from argand.errors import ArgandError, check_range
from argand.phy.ofdm.demodulator import spin
from argand.stream import Block, Samples
from argand.waveform import Waveform
from argand.waveform.layout import MAX_ANTENNAS
from argand_sim.channels import LONGEST_DELAY_SPREADS, ChannelModel, Paths

# With these, fractional delays are exact to -70 dB over 88% of the band.
_HALF_TAPS = 24
_KAISER_BETA = 8.0
CAUSAL_DELAY_SAMPLES = _HALF_TAPS
"""With this much delay, a flush gives as many samples as have been taken."""
_PIECE_SAMPLES = 2**15
_KNOT_RADIANS = 0.05  # Doppler phase between the times at which the channel is evaluated


class Link(NamedTuple):
    """What a channel needs of a `Waveform`, for a signal that has none."""

    sample_rate_hz: float
    streams: int
    gain: float = 1.0


class Channel(Block):
    """Transmitted `Samples` -> received ones: y = H x, delayed and offset in frequency, plus noise.

    The output depends on the seed, and not on how the input is split.

    Args:
        snr_db: per stream and antenna on a data element; infinity for no noise.
        redraw_samples: draw a new, independent channel after every so many input samples.
    """

    antennas: int

    def __init__(
        self,
        waveform: Waveform | Link,
        model: ChannelModel,
        *,
        antennas: int,
        snr_db: float,
        cfo_hz: float = 0.0,
        delay_samples: float = 0.0,
        redraw_samples: int | None = None,
        seed: int = 0,
    ) -> None:
        rate_hz = waveform.sample_rate_hz
        check_range("the number of antennas", antennas, 1, MAX_ANTENNAS)
        check_range("the SNR in dB", snr_db, -100, math.inf)
        check_range("the carrier offset in Hz", cfo_hz, -rate_hz / 2, rate_hz / 2)
        check_range("the delay in samples", delay_samples, 0, 2**22)
        check_range("the delay spread in seconds", model.delay_spread_s, 0, 200 / rate_hz)
        check_range("the Doppler shift in Hz", model.doppler_hz, 0, rate_hz / 1000)
        check_range("the seed", seed, 0, 2**62)
        self.model = model
        self.antennas = antennas
        self.streams = waveform.streams
        self._rate_hz, self._cfo_hz = rate_hz, cfo_hz
        self._frequency_hz: float | None = None
        self._noise_rms = waveform.gain * 10 ** (-snr_db / 20)
        self._channel_rng, self._noise_rng = (
            torch.Generator().manual_seed(2 * seed + i) for i in (0, 1)
        )
        self._redraw = redraw_samples is not None
        self._piece = redraw_samples or _PIECE_SAMPLES
        self._fraction, self._whole_delay = delay_samples % 1, int(delay_samples)

        self._taps = (
            2 * _HALF_TAPS + 1 + math.ceil(LONGEST_DELAY_SPREADS * model.delay_spread_s * rate_hz)
        )
        steady = _KNOT_RADIANS * rate_hz / (2 * math.pi * model.doppler_hz + 1e-9)
        self._segment = int(min(steady, max(1024 - self._taps, 3 * self._taps)))
        self._size = next_fast_len(self._segment + self._taps)
        self.paths = self._draw()

        self._waiting = np.zeros((0, self.streams), np.complex64)
        self._consumed = 0  # input samples in the pieces that are complete
        self._early = 0  # waiting samples that a flush has already propagated
        self._noise = torch.zeros(0, antennas, dtype=torch.cfloat)
        # What has reached the antennas but is not yet sent on, from this output sample onwards.
        self._position = min(0, self._whole_delay - _HALF_TAPS)
        self._arriving = torch.zeros(antennas, 0, dtype=torch.cfloat)

    def process(self, item: Samples) -> Iterator[Samples]:
        if not math.isclose(item.sample_rate_hz or self._rate_hz, self._rate_hz, rel_tol=1e-3):
            raise ArgandError(
                f"the channel runs at the waveform's {self._rate_hz:.10g} Hz, "
                f"but its input has {item.sample_rate_hz:.10g}"
            )
        self._frequency_hz = item.frequency_hz
        self._waiting = np.concatenate([self._waiting, item.values])
        while len(self._waiting) >= self._piece:
            piece, self._waiting = self._waiting[: self._piece], self._waiting[self._piece :]
            yield from self._advance(piece)
            self._consumed = self._consumed + len(piece)
            self._early = 0

    def flush(self) -> Iterator[Samples]:
        if len(self._waiting) > self._early:
            yield from self._advance(self._waiting)
            self._early = len(self._waiting)

    def finish(self) -> Iterator[Samples]:
        yield from self._advance(self._waiting, self._taps)

    def _advance(self, piece: np.ndarray, tail: int = 0) -> Iterator[Samples]:
        """Propagate a piece and emit what is ready. A flush moves no piece or segment boundary."""
        if self._redraw and self._consumed and not self._early:
            self.paths = self._draw()
        skipped = self._early // self._segment * self._segment
        fresh = np.pad(piece[self._early :], [(self._early - skipped, 0), (0, 0)])
        self._propagate(fresh, self._consumed + skipped)
        yield from self._emit(self._consumed + len(piece) + self._whole_delay - _HALF_TAPS + tail)

    def _draw(self) -> Paths:
        paths = self.model.draw(1, self.antennas, self.streams, self._channel_rng)
        delay = _HALF_TAPS + self._fraction + paths.delay_s[0, :, None].double() * self._rate_hz
        lag = torch.arange(self._taps) - delay
        taper = (1 - (lag / _HALF_TAPS) ** 2).clamp(min=0).sqrt()
        window = torch.i0(_KAISER_BETA * taper) / float(np.i0(_KAISER_BETA))
        self._path_spectra = torch.fft.fft(
            (lag.sinc() * window * (lag.abs() < _HALF_TAPS)).float(), self._size
        )
        return paths

    def _propagate(self, piece: np.ndarray, start: int) -> None:
        """Overlap-add. Each segment fades from the channel at its start to that at its end."""
        segments = len(piece) // self._segment + 1
        padded = np.pad(piece, [(0, segments * self._segment - len(piece)), (0, 0)])
        x = torch.from_numpy(padded).T.reshape(self.streams, segments, -1)
        knots = start + self._segment * torch.arange(segments + 1, dtype=torch.double)
        response = self.paths.gains(knots / self._rate_hz)[0] @ self._path_spectra
        late = x * torch.arange(self._segment) / self._segment
        spectra = response[:, :, :-1] * torch.fft.fft(x - late, self._size)
        spectra += response[:, :, 1:] * torch.fft.fft(late, self._size)
        echoes = torch.fft.ifft(spectra.sum(1))

        first = start + self._whole_delay - _HALF_TAPS - self._position
        shortfall = first + segments * self._segment + self._size - self._arriving.shape[1]
        self._arriving = torch.nn.functional.pad(self._arriving, (0, max(0, shortfall)))
        for segment, echo in enumerate(echoes.unbind(1)):
            at = first + segment * self._segment  # before zero, there is only what was flushed
            self._arriving[:, max(0, at) : at + self._size] += echo[:, max(0, -at) :]

    def _emit(self, end: int) -> Iterator[Samples]:
        first = max(0, self._position)
        clean: Tensor = self._arriving[:, first - self._position : end - self._position].T
        self._arriving = self._arriving[:, end - self._position :]
        self._position = end
        if len(clean):
            times = torch.arange(first, end, dtype=torch.double) / self._rate_hz
            while len(self._noise) < len(clean):
                size = self._piece + (
                    0 if first or len(self._noise) else self._whole_delay - _HALF_TAPS
                )
                more = torch.randn(
                    max(1, size), self.antennas, dtype=torch.cfloat, generator=self._noise_rng
                )
                self._noise = torch.cat([self._noise, more])
            noise, self._noise = self._noise[: len(clean)], self._noise[len(clean) :]
            values = self._noise_rms * noise
            values += clean * spin(self._cfo_hz * times)[:, None]
            yield Samples(values.numpy(), first, self._rate_hz, self._frequency_hz)
