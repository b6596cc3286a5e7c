"""A slot's grid, and what each grant's pilots show in it."""

import cmath
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy import special

from argand.kernels.cpu.sync.allocations import PilotTables, measure_pilots
from argand.phy.ofdm.demodulator import Rotations, repeated_runs
from argand.stream.frontend.buffer import SampleBuffer
from argand.stream.sync.demodulation import cpu_demodulator
from argand.waveform.nr.pusch import Pilots, Pusch
from argand.waveform.nr.scheduled import NrCell

_SILENT_SIGMAS, _PLAIN_SIGMAS = 3.2, 4.0
_FITTED_SIGMAS = 0.8  # that noise gains, as the delay is fitted to it
_MOST_MEANS = 96  # that a routine measurement takes of one grant
_AMPLE_SNR = 6.0  # over Shannon's; a block that fails with this much is not what its grant says
_LEAST_PREFIX_ERROR = 0.01  # subcarriers, as echoes disturb a narrow signal's prefixes
_TRUSTED_PREFIX_ERROR = 0.02


class Sighting(NamedTuple):
    """What a slot shows of one grant's pilots.

    Attributes:
        sigmas: how far they stand above chance, in standard deviations.
        nats: the same as a log-likelihood ratio, which adds up over grants.
        merit: a score for how well the grant's edges fit them, in which strength counts for little.
        snr, most_snr: of a data element, per layer and antenna; and what it cannot exceed.
        delay: in samples after the slot's start.
        turns, gaps: their correlation from each pilot symbol to the next, and that time in FFTs.
        pairs: how many independent values each correlation has.
    """

    sigmas: float
    nats: float
    merit: float
    snr: float
    most_snr: float
    delay: float
    turns: list[complex]
    gaps: list[float]
    pairs: float

    @property
    def is_plain(self) -> bool:
        """Whether something was surely sent."""
        return self.sigmas > _PLAIN_SIGMAS

    @property
    def is_silent(self) -> bool:
        """Whether nothing seems to have been sent."""
        return self.sigmas < _SILENT_SIGMAS

    def is_ample_for(self, pusch: Pusch) -> bool:
        """Whether its block should decode from this transmission alone, with much to spare."""
        return pusch.stands_alone and self.is_plain and self.snr > _AMPLE_SNR * pusch.shannon_snr

    def rules_out(self, pusch: Pusch, antennas: int) -> bool:
        """Whether too little has arrived for its block, if anything was sent at all."""
        return self.is_silent and antennas * self.most_snr < pusch.shannon_snr

    def offset_near(self, centre: float) -> tuple[float, float]:
        """Of the carrier offsets that fit, the nearest to `centre`; and its standard error.

        All are in subcarriers, from the slot's.
        """
        if not self.gaps:
            return centre, math.inf
        radians = sum(
            cmath.phase(turn * cmath.rect(1, -2 * math.pi * centre * gap))
            for turn, gap in zip(self.turns, self.gaps, strict=True)
        )
        likeness = min(max(sum(map(abs, self.turns)) / len(self.turns), 1e-3), 0.9999)
        error = math.sqrt((1 - likeness**2) / (2 * self.pairs)) / likeness
        per_subcarrier = 2 * math.pi * sum(self.gaps)
        return centre + radians / per_subcarrier, error / per_subcarrier


class Prefixes(NamedTuple):
    """The correlation coefficient of cyclic prefixes with their copies, over so many samples."""

    likeness: complex
    samples: float

    def offset_from(self, cfo: float) -> float:
        """What they plainly add to a carrier offset, in subcarriers; or else zero."""
        size = min(max(abs(self.likeness), 1e-6), 1)
        error = math.sqrt((1 - size**2) / (2 * self.samples)) / (2 * math.pi * size)
        moved = math.remainder(cmath.phase(self.likeness) / (2 * math.pi) - cfo, 1)
        is_plain = error < _TRUSTED_PREFIX_ERROR and abs(moved) > 2 * error + _LEAST_PREFIX_ERROR
        return moved * is_plain


class Slot(NamedTuple):
    """A demodulated slot.

    Attributes:
        ordinal: as its lock counts slots.
        start: its first sample.
        samples: [time, rx], with a margin either side.
        cfo, drift_ppm: what was taken out of the grid; the first is in subcarriers.
        grid: [rx, symbol, bin], without the symbols' phases.
    """

    ordinal: int
    start: int
    samples: np.ndarray
    cfo: float
    drift_ppm: float
    grid: np.ndarray
    prefixes: Prefixes


class GrantedSlot(NamedTuple):
    """A slot with its grants. `blocks` has a number for each, which retransmissions share."""

    slot: Slot
    puschs: list[Pusch]
    sightings: list[Sighting]
    blocks: list[int]


@dataclass(frozen=True)
class GrantedSlots:
    """What a cell's synchroniser gives. `sample` and `arrived_s` are as in `Frames`.

    Attributes:
        read_s: when each one's samples came, where `arrived_s` includes a wait for its grants.
    """

    slots: list[GrantedSlot]
    sample: list[int]
    arrived_s: list[float] | None = None
    read_s: list[float] | None = None


@lru_cache(1024)
def pilot_tables(pilots: Pilots) -> PilotTables:
    """As the kernels take them."""
    places, signs = (np.ascontiguousarray(part) for part in pilots.covers)
    return PilotTables(np.array(pilots.pilot_symbols), places, signs, pilots.dmrs.dmrs_length)


class SlotMeter:
    """Demodulates a cell's slots, and measures their pilots. Threads may share one.

    Attributes:
        margin: how many samples early or late a user may be.
        symbol_times: [symbol], in FFTs.
    """

    def __init__(self, cell: NrCell) -> None:
        assert cell.schedule
        self.cell, layout = cell, cell.layout
        self.margin = 2 * layout.guard_samples
        self.symbol_times = layout.body_starts / layout.fft_size
        self._demodulator = cpu_demodulator(layout)
        self._derotations = torch.from_numpy(np.ascontiguousarray(cell.schedule.rotations.conj()))
        self._numbers = torch.arange(cell.carrier.slots)[:, None].unbind()
        self._on_time = torch.tensor([self.margin])
        self._prefix_samples = int(np.diff(repeated_runs(layout)).sum())
        self._unshifted = cmath.rect(1, -2 * math.pi * cell.shift)
        self._gaps = lru_cache(1024)(self._gaps_of)

    def slot(
        self, buffer: SampleBuffer, ordinal: int, start: int, cfo: float, drift_ppm: float
    ) -> Slot:
        """The one that starts at this sample."""
        end = start + self.cell.layout.span_samples
        samples = buffer.read(start - self.margin, end + self.margin)
        likeness = self._demodulator.prefix_correlation(torch.from_numpy(samples), self._on_time)
        prefixes = Prefixes(
            complex(likeness.numpy()[0]) * self._unshifted, self._prefix_samples * samples.shape[1]
        )
        grid = self._grid(samples, ordinal, self._on_time, cfo, drift_ppm)
        return Slot(ordinal, start, samples, cfo, drift_ppm, grid, prefixes)

    def retuned(self, slot: Slot, delay: int, offset: float) -> np.ndarray:
        """A slot's grid for a user who is so many samples late, and has this carrier offset."""
        start = self._on_time + min(max(delay, -self.margin), self.margin)
        return self._grid(slot.samples, slot.ordinal, start, slot.cfo + offset, slot.drift_ppm)

    def sight(self, slot: Slot, pusch: Pusch, every_block: bool = False) -> Sighting:
        """Measure a grant's pilots. Of a wide one, some resource blocks will usually do."""
        pilots, tables = pusch.pilots, pilot_tables(pusch.pilots)
        layers, rows, count = tables.signs.shape
        runs, blocks = rows // tables.run, pusch.grant.rb_count
        stride = 1 if every_block else 1 + blocks * layers * len(slot.grid) * runs // _MOST_MEANS
        derotation = np.ascontiguousarray(self.cell.derotation(pusch), np.complex64)
        means, freedom, ratio, nats, merit, delay, turns = measure_pilots(
            slot.grid, pusch.bins.start, derotation, tables, stride
        )
        chance = special.fdtrc(2 * means, 2 * means * freedom, ratio)
        sigmas = -float(special.ndtri(chance)) - _FITTED_SIGMAS
        if stride > 1 and not sigmas > 2 * _PLAIN_SIGMAS:
            return self.sight(slot, pusch, every_block=True)
        gain = count * tables.run * pilots.dmrs.cdm_groups_without_data
        most_ratio = ratio * (1 + 3 / math.sqrt(means)) ** 2
        snr, most_snr = (max(each - 1, 1e-3) / gain for each in (ratio, most_ratio))
        delay *= self.cell.layout.fft_size
        gaps = self._gaps(pilots)
        turning = turns.tolist(), gaps, means / runs
        return Sighting(sigmas, nats, merit, snr, most_snr, delay, *turning)

    def _gaps_of(self, pilots: Pilots) -> list[float]:
        firsts = pilots.pilot_symbols[:: pilots.dmrs.dmrs_length]
        return np.diff(self.symbol_times[[*firsts]]).tolist()

    def _grid(
        self, samples: np.ndarray, ordinal: int, start: torch.Tensor, cfo: float, drift_ppm: float
    ) -> np.ndarray:
        grid = np.empty((1, samples.shape[1], *self._derotations.shape[1:]), np.complex64)
        rotations = Rotations(self._derotations, self._numbers[ordinal % len(self._numbers)])
        tone = torch.from_numpy(np.array([cfo + self.cell.shift]))
        values, out = torch.from_numpy(samples), torch.from_numpy(grid)
        self._demodulator.forward(values, start, tone, out, rotations, drift_ppm)
        return grid[0]
