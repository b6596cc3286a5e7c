"""What every waveform kind provides, and the transmitter that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, repeat
from pathlib import Path
from typing import ClassVar

import numpy as np

from argand.errors import ArgandError, check_range
from argand.fec import Decoded
from argand.waveform.constellation import Constellation
from argand.waveform.format import FrameFormat, UserFormat
from argand.waveform.layout import MAX_ANTENNAS, FrameLayout, Schedule

RMS_LEVEL = 0.2
PEAK_LEVEL = 0.9  # of full scale; the rest is room for the radio's interpolation filter
_CFO_SUBCARRIERS, _CRYSTALS, USUAL_CARRIER_HZ = 4.5, 52e-6, 2.5e9
_MOST_DECIMATION = 64


@dataclass(frozen=True)
class Payload:
    """The bytes of one frame. `crc_ok` and `frame` are None where the frame does not tell."""

    data: bytes
    crc_ok: bool | None = None
    frame: int | None = None


class Waveform(ABC):
    """A frame layout at a sample rate, and the mapping between bytes and its data elements.

    Attributes:
        format: every frame's `FrameFormat`, unless `format_of` is overridden. The synchroniser
            searches for its layout, and demodulates it.
        payload_bytes: the largest payload of one frame.
        user_streams: the number of streams that each transmitter sends.
        schedule: the cycle of frame starts; None if frames may start at any time.
        symbol_phases: [frame of the schedule, symbol]; NR's phase compensation, which some
            transmitters omit. None if the waveform has none.
        has_crc: true if frames have a CRC. Their data must then be scrambled too, so that the
            spectrum is smooth whatever is sent.
        check_bytes: how many bytes at the end of a received payload the transmitter has added.
        pads_payloads: true if frames do not state their length, so short payloads are zero-padded.
        varies_by: "headers" or "grants" if those set each frame's format; otherwise None.
        adopts_rate: true if a waveform file with no sample rate takes the source's rate.
        files: the files that the waveform was read from.
        unsupported: maps patterns of keys to the names of the missing features that they ask for.
        ignored: a pattern of keys that are accepted and have no effect.
    """

    payload_bytes: int
    schedule: Schedule | None = None
    symbol_phases: np.ndarray | None = None
    files: tuple[Path, ...] = ()
    has_crc: ClassVar[bool] = True
    check_bytes: ClassVar[int] = 0
    pads_payloads: ClassVar[bool] = True
    varies_by: ClassVar[str | None] = None
    adopts_rate: ClassVar[bool] = False
    default_gap_samples: ClassVar[int] = 256
    unsupported: ClassVar[dict[str, str]] = {}
    ignored: ClassVar[str | None] = None

    def __init__(
        self,
        layout: FrameLayout,
        constellations: Sequence[Constellation],
        sample_rate_hz: float,
        max_cfo_hz: float | None,
        carrier_frequency_hz: float | None,
    ) -> None:
        check_range("carrier_frequency_hz", carrier_frequency_hz or 0, 0, 1e12)
        self.carrier_frequency_hz = carrier_frequency_hz
        check_range("sample_rate_hz", sample_rate_hz, 1, 1e10)
        uncoded = (UserFormat(range(n, n + 1), each) for n, each in enumerate(constellations))
        self.format = FrameFormat(layout, tuple(uncoded))
        self.user_streams = [layout.streams]
        self.sample_rate_hz = sample_rate_hz
        self.spacing_hz = sample_rate_hz / layout.fft_size
        if max_cfo_hz is None:
            crystals_hz = _CRYSTALS * (carrier_frequency_hz or USUAL_CARRIER_HZ)
            affordable_hz = min(sample_rate_hz / 8, 32 * self.spacing_hz)
            max_cfo_hz = max(_CFO_SUBCARRIERS * self.spacing_hz, min(crystals_hz, affordable_hz))
        check_range("max_cfo_hz", max_cfo_hz, 0, min(sample_rate_hz / 2, 64 * self.spacing_hz))
        self.max_cfo_hz = max_cfo_hz

    @abstractmethod
    def encode(self, payloads: Sequence[bytes], first_frame: int = 0) -> np.ndarray:
        """One payload per frame -> data symbols [frame, element, stream]. They have one format."""

    @abstractmethod
    def decode(self, llr: np.ndarray, decoded: Sequence[Decoded]) -> list[list[Payload]]:
        """Soft bits [frame, element, stream, bit], and the coded users' blocks -> [frame][user]."""

    def soft_elements(self, frame_format: FrameFormat) -> int:
        """How many of a frame's first elements `decode` needs the soft bits of."""
        return frame_format.layout.data_elements

    def payload_sizes(self) -> Iterator[int]:
        """The most bytes that each payload in turn may have. They end only if the link does."""
        return repeat(self.payload_bytes)

    def modulate(self, grids: np.ndarray, first_frame: int) -> list[np.ndarray]:
        """Grids [frame, port, symbol, bin] on the layout -> each frame's samples [time, port]."""
        return list(self.layout.modulate(grids))

    def format_of(self, number: int | None) -> FrameFormat:
        """The format of the frame that has this place in the schedule; None if it has none.

        Its layout must have the FFT and prefixes of `layout`, and lie within that one's band. It
        may lack the last symbols and streams.
        """
        return self.format

    def runs(self, numbers: Iterable[int | None]) -> Iterator[tuple[FrameFormat, slice]]:
        """Cut a batch of frames wherever the format changes. Numbers may count past a cycle."""
        cycle = len(self.schedule.starts) if self.schedule else None
        places = (None if cycle is None or n is None else n % cycle for n in numbers)
        end = 0
        for frame_format, run in groupby(map(self.format_of, places)):
            begin, end = end, end + len(list(run))
            yield frame_format, slice(begin, end)

    def rotations(self, numbers: Sequence[int] | np.ndarray) -> np.ndarray:
        """[frame, symbol, bin of the band]: the schedule's factors on these frames, or ones."""
        if self.schedule:
            return self.schedule.rotations.take(numbers, 0, mode="wrap")
        return np.ones((len(numbers), *self.layout.data[:, self.layout.band].shape), np.complex64)

    @property
    def layout(self) -> FrameLayout:
        """That of `format`."""
        return self.format.layout

    @property
    def streams(self) -> int:
        """Of all transmitters together, each of which is sent from an antenna of its own."""
        return sum(self.user_streams)

    @property
    def symbol_channels(self) -> int:
        """Of a receiver's soft symbols. Where formats vary, the streams take turns in one."""
        return 1 if self.varies_by else self.layout.streams

    @property
    def constellations(self) -> tuple[Constellation, ...]:
        """Those of `format`, one for each stream."""
        return self.format.constellations

    def nearest(self, symbols: np.ndarray) -> np.ndarray:
        """Hard decisions on symbols [..., element, stream]."""
        decided, runs = np.empty(symbols.shape, np.complex64), self.format.runs
        for run in runs:
            for stream, constellation in enumerate(run.constellations):
                some = (..., run.elements, stream) if len(runs) > 1 else (..., stream)
                decided[some] = constellation.nearest(symbols[some])
        return decided

    @property
    def period_samples(self) -> int:
        """The mean distance between frames that leave no gap."""
        if self.schedule:
            return self.schedule.cycle_samples // len(self.schedule.starts)
        return self.layout.frame_samples

    @cached_property
    def edge_hz(self) -> float:
        """How far the band reaches from the carrier."""
        return float(abs(self.layout.subcarriers).max() + 1) * self.spacing_hz

    @property
    def gain(self) -> float:
        """The amplitude that `transmit` gives a unit-power element."""
        return float(RMS_LEVEL * (self.layout.fft_size / self.layout.used_bins) ** 0.5)

    def transmit(self, payloads: Sequence[bytes], first_frame: int = 0) -> list[np.ndarray]:
        """One payload per frame -> each frame's samples [time, stream], never above 0.9."""
        frames: list[np.ndarray] = []
        for frame_format, run in self.runs(range(first_frame, first_frame + len(payloads))):
            symbols = self.encode(payloads[run], first_frame + run.start)
            layout = frame_format.layout
            grids = np.zeros((len(symbols), *self.layout.known.shape), np.complex64)
            grids[:, : layout.streams, : layout.symbols] = layout.fill(symbols)
            frames += self.modulate(grids, first_frame + run.start)
        return self._at_level(frames)

    def check_source(self, antennas: int, sample_rate_hz: float | None) -> None:
        """Refuse samples that cannot hold this waveform."""
        if not self.layout.streams <= antennas <= MAX_ANTENNAS:
            raise ArgandError(
                f"this waveform needs {self.layout.streams} to {MAX_ANTENNAS} antennas, but the "
                f"source has {antennas}; give one recording per antenna, or set --antennas"
            )
        lowest_hz = min(2 * self.edge_hz, 0.9999 * self.sample_rate_hz)
        highest_hz = _MOST_DECIMATION * self.sample_rate_hz
        if sample_rate_hz and not lowest_hz <= sample_rate_hz <= highest_hz:
            raise ArgandError(
                f"the source's sample rate is {sample_rate_hz:.10g} Hz, but this waveform needs "
                f"{lowest_hz:.10g} to {highest_hz:.10g} Hz (its key is sample_rate_hz)"
            )

    def require_fixed_format(self, what: str) -> None:
        """Refuse it, for a feature that needs to know each frame's format beforehand."""
        if self.varies_by:
            raise ArgandError(
                f"{what} needs a waveform of fixed frames, and not one with {self.varies_by}"
            )

    def _at_level(self, frames: list[np.ndarray]) -> list[np.ndarray]:
        """Turning a rare peaky frame down is invisible to the receiver; clipping would not be."""
        gain = self.gain
        return [frame * min(gain, PEAK_LEVEL / float(abs(frame).max())) for frame in frames]

    def _check_sizes(self, payloads: Sequence[bytes], most_bytes: int) -> None:
        for payload in payloads:
            check_range("a payload's length in bytes", len(payload), 0, most_bytes)
