"""An NR carrier's numerology: its FFT, prefixes and symbol phases, by TS 38.211 section 5."""

import math
from dataclasses import replace

import numpy as np

from argand.errors import ArgandError, check_choice, check_range
from argand.waveform.layout import MAX_FFT_SIZE, FrameLayout, Schedule

SYMBOLS = 14  # of a slot
BLOCK_BINS = 12  # the subcarriers of a resource block
MAX_RESOURCE_BLOCKS = 273
UNSUPPORTED = {"hopping": "frequency hopping", "ptrs": "PT-RS", "extended": "the extended prefix"}
"""Patterns of keys that ask for what Argand lacks, and its name."""
PRECODING_KEYS = "tpmi|codebook|^precoding|antenna_ports"
"""Pilots pass through a transmitter's precoder as its data do, so that is part of the channel."""


class Carrier:
    """The slots of one radio frame.

    Args:
        frequency_hz: to which the transmitters convert their signal.

    Attributes:
        bins: its subcarriers, which are centred on that frequency.
        slots: in a radio frame of 10 ms.
        prefixes: [slot, symbol], in samples.
        symbol_phases: [slot, symbol]; the factor that section 5.4 puts on each.
    """

    def __init__(
        self,
        frequency_hz: float,
        spacing_hz: float,
        resource_blocks: int,
        sample_rate_hz: float | None,
    ) -> None:
        check_choice("subcarrier_spacing_hz", spacing_hz, (15000, 30000, 60000))
        check_range("resource_blocks", resource_blocks, 1, MAX_RESOURCE_BLOCKS)
        check_range("carrier_frequency_hz", frequency_hz, 0, 1e12)
        self.bins = BLOCK_BINS * resource_blocks
        self.fft_size = size = _fft_size(self.bins, spacing_hz, sample_rate_hz)
        self.sample_rate_hz = rate_hz = size * spacing_hz
        self.guard_samples = 9 * size // 128
        per_ms = round(spacing_hz / 15e3)
        self.slots = 10 * per_ms
        # Section 5.3.1: the first prefix of each half millisecond is longer.
        numbers = np.arange(self.slots * SYMBOLS).reshape(-1, SYMBOLS)
        self.prefixes = self.guard_samples + (numbers % (7 * per_ms) == 0) * (size * per_ms // 128)
        self._bodies = np.cumsum(self.prefixes + size).reshape(numbers.shape) - size
        # Section 5.4: each symbol's carrier starts afresh after its prefix.
        cycles = frequency_hz * (self._bodies % round(rate_hz / 1e3)) / rate_hz
        self.symbol_phases = np.exp(-2j * np.pi * cycles).astype(np.complex64)

    def slot_layout(self, known: np.ndarray, data: np.ndarray) -> FrameLayout:
        """A whole slot with these pilots [stream, symbol, subcarrier] and this data mask."""
        # At 15 kHz the longer prefix falls inside the slot too, and belongs in the layout.
        prefixes = np.r_[self.guard_samples, self.prefixes[0, 1:]]
        return centred_layout(known, data, self.fft_size, prefixes)

    def schedule(self, rotations: np.ndarray) -> Schedule:
        """Its slots start one ordinary prefix before their first bodies."""
        cycle_samples = int(self._bodies[-1, -1]) + self.fft_size
        return Schedule(self._bodies[:, 0] - self.guard_samples, cycle_samples, rotations)

    def modulate(self, layout: FrameLayout, grid: np.ndarray, slot: int) -> np.ndarray:
        """One slot's grid [port, symbol, bin of the FFT] -> its samples [time, port]."""
        prefixes = self.prefixes[slot % self.slots]
        return replace(layout, prefix_samples=prefixes).modulate(grid[None])[0]


def centred_layout(
    known: np.ndarray, data: np.ndarray, fft_size: int, prefix_samples: np.ndarray
) -> FrameLayout:
    """Pilots [stream, symbol, subcarrier] and a data mask, in the middle of an FFT."""
    margin = (fft_size - data.shape[1]) // 2
    return FrameLayout(
        known=np.pad(known, [(0, 0), (0, 0), (margin, margin)]),
        data=np.pad(data, [(0, 0), (margin, margin)]),
        prefix_samples=prefix_samples,
        paired_pilots=True,
    )


def _fft_size(subcarriers: int, spacing_hz: float, sample_rate_hz: float | None) -> int:
    if sample_rate_hz is None:
        return max(128, 2 ** math.ceil(math.log2(subcarriers / 0.85)))
    step_hz = 128 * spacing_hz  # any other size has prefixes that are not whole samples
    check_range("sample_rate_hz", sample_rate_hz, 1, MAX_FFT_SIZE * spacing_hz)
    size = 128 * round(sample_rate_hz / step_hz)
    if size < subcarriers or not math.isclose(size * spacing_hz, sample_rate_hz, rel_tol=1e-5):
        raise ArgandError(
            f"the sample rate must be a multiple of {step_hz:.10g} Hz, and at least "
            f"{subcarriers * spacing_hz:.10g} Hz, got {sample_rate_hz:.10g} Hz"
        )
    return size
