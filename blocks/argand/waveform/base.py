"""What every waveform kind provides, and the transmitter that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from argand.errors import ArgandError, check_range
from argand.waveform.constellation import Constellation
from argand.waveform.layout import MAX_ANTENNAS, FrameLayout

RMS_LEVEL = 0.2
PEAK_LEVEL = 0.9  # of full scale; the rest is room for the radio's interpolation filter
DEFAULT_CFO_SUBCARRIERS = 4.5
_RATE_TOLERANCE = 1e-5  # radios round the rate that they are asked for


@dataclass(frozen=True)
class Payload:
    """The bytes of one frame. `crc_ok` and `frame` are None where the frame does not tell."""

    data: bytes
    crc_ok: bool | None = None
    frame: int | None = None


class Waveform(ABC):
    """A frame layout at a sample rate, and a way to put bytes on its data elements."""

    payload_bytes: int
    """The most that one frame carries."""

    files: tuple[Path, ...] = ()
    """The files that the waveform was read from."""

    def __init__(
        self, layout: FrameLayout, modulation: str, sample_rate_hz: float, max_cfo_hz: float | None
    ) -> None:
        check_range("sample_rate_hz", sample_rate_hz, 1, 1e10)
        self.layout = layout
        self.constellation = Constellation.named(modulation)
        self.constellations = (self.constellation,) * layout.streams
        self.sample_rate_hz = sample_rate_hz
        self.spacing_hz = sample_rate_hz / layout.fft_size
        if max_cfo_hz is None:
            max_cfo_hz = DEFAULT_CFO_SUBCARRIERS * self.spacing_hz
        check_range("max_cfo_hz", max_cfo_hz, 0, min(sample_rate_hz / 2, 64 * self.spacing_hz))
        self.max_cfo_hz = max_cfo_hz

    @abstractmethod
    def encode(self, payloads: Sequence[bytes], first_frame: int = 0) -> np.ndarray:
        """One payload per frame -> data symbols [frame, element, stream]."""

    @abstractmethod
    def decode(self, llr: np.ndarray) -> list[Payload]:
        """Soft bits [frame, element, stream, bit] -> one payload per frame."""

    @property
    def gain(self) -> float:
        """The amplitude that `transmit` gives a unit-power element."""
        used_bins = (self.layout.data | self.layout.pilots).any(0).sum()
        return float(RMS_LEVEL * (self.layout.fft_size / used_bins) ** 0.5)

    def transmit(self, payloads: Sequence[bytes], first_frame: int = 0) -> np.ndarray:
        """One payload per frame -> samples [frame, time, stream], never above PEAK_LEVEL."""
        grid = self.layout.fill(self.encode(payloads, first_frame))
        samples = self.gain * self.layout.modulate(grid)
        # Turning a rare peaky frame down is invisible to the receiver; clipping it would not be.
        peak = abs(samples).max((1, 2), keepdims=True)
        return samples * (PEAK_LEVEL / np.maximum(peak, PEAK_LEVEL))

    def check_source(self, antennas: int, sample_rate_hz: float | None) -> None:
        """Refuse samples that cannot hold this waveform."""
        if not self.layout.streams <= antennas <= MAX_ANTENNAS:
            raise ArgandError(
                f"this waveform needs {self.layout.streams} to {MAX_ANTENNAS} antennas, but the "
                f"source has {antennas}; give one recording per antenna, or set --antennas"
            )
        if sample_rate_hz and abs(sample_rate_hz / self.sample_rate_hz - 1) > _RATE_TOLERANCE:
            raise ArgandError(
                f"the source's sample rate is {sample_rate_hz:.10g} Hz, "
                f"but the waveform's is {self.sample_rate_hz:.10g} Hz"
            )

    def _check_sizes(self, payloads: Sequence[bytes]) -> None:
        for payload in payloads:
            check_range("a payload's length in bytes", len(payload), 0, self.payload_bytes)
