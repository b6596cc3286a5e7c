"""What every waveform kind provides, and the transmitter that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from argand.errors import ArgandError, check_range
from argand.fec import Decoded, TransportBlock
from argand.waveform.constellation import Constellation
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


class CodedUser(NamedTuple):
    """One transport block in each frame.

    Attributes:
        places: [coded bit]; where each goes among a frame's bits, flattened [stream, bit, element].
        flips: [coded bit]; the scrambling.
    """

    coding: TransportBlock
    places: np.ndarray
    flips: np.ndarray


class Waveform(ABC):
    """A frame layout at a sample rate, and a way to put bytes on its data elements.

    Attributes:
        constellations: one for each stream.
        payload_bytes: the most that one frame carries.
        coded: what an LDPC decoder has to do for `decode`.
        user_streams: how many of the streams each transmitter sends.
        schedule: None if frames may start at any time.
        has_crc: and scrambles its data, so that its spectrum is smooth whatever is sent.
        files: those that the waveform was read from.
        unsupported: patterns of keys that ask for a feature which the kind lacks, and its name.
    """

    payload_bytes: int
    schedule: Schedule | None = None
    files: tuple[Path, ...] = ()
    has_crc: ClassVar[bool] = True
    default_gap_samples: ClassVar[int] = 256
    unsupported: ClassVar[dict[str, str]] = {}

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
        self.layout = layout
        self.constellations = tuple(constellations)
        self.coded: list[CodedUser] = []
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
        """One payload per frame -> data symbols [frame, element, stream]."""

    @abstractmethod
    def decode(self, llr: np.ndarray, decoded: Sequence[Decoded]) -> list[list[Payload]]:
        """Soft bits [frame, element, stream, bit], and each of `coded` decoded -> [frame][user]."""

    def modulate(self, grids: np.ndarray, first_frame: int) -> list[np.ndarray]:
        """Grids [frame, port, symbol, bin] on the layout -> each frame's samples [time, port]."""
        return list(self.layout.modulate(grids))

    def bit_places(self) -> np.ndarray:
        """[element, stream, bit]: values for `CodedUser.places`."""
        shape = (
            self.layout.streams,
            max(own.bits for own in self.constellations),
            self.layout.data_elements,
        )
        return np.moveaxis(np.arange(np.prod(shape)).reshape(shape), -1, 0)

    def nearest(self, symbols: np.ndarray) -> np.ndarray:
        """Hard decisions on symbols [..., stream]."""
        return np.stack(
            [own.nearest(symbols[..., s]) for s, own in enumerate(self.constellations)], -1
        )

    @property
    def period_samples(self) -> int:
        """The mean distance between frames that leave no gap."""
        if self.schedule:
            return self.schedule.cycle_samples // len(self.schedule.starts)
        return self.layout.frame_samples

    @property
    def edge_hz(self) -> float:
        """How far the band reaches from the carrier."""
        return float(abs(self.layout.subcarriers).max() + 1) * self.spacing_hz

    @property
    def gain(self) -> float:
        """The amplitude that `transmit` gives a unit-power element."""
        used_bins = (self.layout.data | self.layout.pilots).any(0).sum()
        return float(RMS_LEVEL * (self.layout.fft_size / used_bins) ** 0.5)

    def transmit(self, payloads: Sequence[bytes], first_frame: int = 0) -> list[np.ndarray]:
        """One payload per frame -> each frame's samples [time, stream], never above PEAK_LEVEL."""
        grids = self.layout.fill(self.encode(payloads, first_frame))
        frames, gain = self.modulate(grids, first_frame), self.gain
        # Turning a rare peaky frame down is invisible to the receiver; clipping it would not be.
        return [frame * min(gain, PEAK_LEVEL / float(abs(frame).max())) for frame in frames]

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

    def _check_sizes(self, payloads: Sequence[bytes]) -> None:
        for payload in payloads:
            check_range("a payload's length in bytes", len(payload), 0, self.payload_bytes)
