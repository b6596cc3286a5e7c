"""The twin of `Demodulator`."""

import cmath
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels.cpu.algebra import PAIRS, energy, inner, multiply
from argand.kernels.cpu.fft import fft, plan
from argand.kernels.cpu.sync.offsets import OffsetTables, measure_offsets, offset_tables
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import aligned, load, load_every, store, times, times_j
from argand.phy.ofdm.demodulator import Demodulator
from argand.phy.ofdm.offsets import MAX_DRIFT_PPM


class _Tables(NamedTuple):
    opens: np.ndarray
    times: np.ndarray
    lowest: int  # subcarrier
    ramp: np.ndarray  # [symbol, bin], with the FFT's scale
    leaky_ppm: float
    slopes: np.ndarray  # [(by sample, by bin), n]; the factors of a DFT's change with drift
    twiddles: np.ndarray
    last: np.ndarray


@kernel
def _correlate(samples: np.ndarray, starts: np.ndarray, runs: np.ndarray, size: int) -> np.ndarray:
    result = np.empty(len(starts), np.complex64)
    for f, start in enumerate(starts):
        product, total = 0j, 1e-37
        for run in range(len(runs)):
            begin, end = start + runs[run, 0], start + runs[run, 1]
            first, again = samples[begin:end].ravel(), samples[begin + size : end + size].ravel()
            product, total = product + inner(first, again), total + energy(first) + energy(again)
        result[f] = product * (2 / total)
    return result


@nonallocating
def fill_tone(start: float, cycles: float, out: np.ndarray) -> None:
    """exp(2j pi (start + cycles n)), for a length of whole vectors."""
    phase, step = cmath.rect(1.0, 2 * math.pi * start), cmath.rect(1.0, 2 * math.pi * cycles)
    turn = 1 + 0j
    for n in range(PAIRS):
        out[n], turn = phase * turn, turn * step
    first, step = load(out, 0), turn
    for n in range(PAIRS, len(out), PAIRS):
        store(first * turn.real + times_j(first) * turn.imag, out, n)
        turn *= step


@nonallocating
def cut_window(samples: np.ndarray, first: int, rx: int, tone: np.ndarray, out: np.ndarray) -> None:
    if samples.shape[1] == 2:
        for n in range(0, len(out), PAIRS):
            store(times(load_every(2, samples, first + n, rx), load(tone, n)), out, n)
    elif samples.shape[1] == 4:
        for n in range(0, len(out), PAIRS):
            store(times(load_every(4, samples, first + n, rx), load(tone, n)), out, n)
    else:
        column = samples[first:, rx]
        for n in range(len(out)):
            out[n] = column[n]
        multiply(out, tone, out)


@nonallocating
def _rotate(row: np.ndarray, turn: complex, out: np.ndarray) -> None:
    whole = len(row) // PAIRS * PAIRS
    for n in range(0, whole, PAIRS):
        store(load(row, n) * turn.real + times_j(load(row, n)) * turn.imag, out, n)
    for n in range(whole, len(row)):
        out[n] = row[n] * turn


@nonallocating
def _spectra(
    samples: np.ndarray,
    start: int,
    cfo: float,
    turns: np.ndarray,
    drift_ppm: float,
    own: _Tables,
    room: np.ndarray,
    grid: np.ndarray,
) -> None:
    """Fill the grid; or, given a drift, add what that has leaked from it."""
    size, (antennas, _, bins) = own.twiddles.size, grid.shape
    first_bin = own.lowest % size
    below = min(bins, size - first_bin)  # the band wraps round the end of an FFT
    window, tone, factor, spare = room[0], room[2], room[3, :bins], room[4, :bins]
    fill_tone(0.0, -cfo / size, tone)
    if drift_ppm:
        multiply(tone, own.slopes[0], tone)
    for t, opens in enumerate(own.opens):
        _rotate(
            own.ramp[t], cmath.rect(drift_ppm or 1.0, -2 * math.pi * cfo * opens / size), factor
        )
        if len(turns):
            multiply(factor, turns[t], factor)
        if drift_ppm:
            multiply(factor, own.slopes[1], factor)
        for r in range(antennas):
            cut_window(samples, start + opens, r, tone, window)
            spectrum, row = room[fft(room, own.twiddles, own.last)], grid[r, t]
            out = spare if drift_ppm else row
            multiply(spectrum[first_bin:], factor, out[:below])
            multiply(spectrum, factor[below:], out[below:])
            for k in range(bins if drift_ppm else 0):
                row[k] += spare[k]


@nonallocating
def _transform(
    samples: np.ndarray,
    starts: np.ndarray,
    cfo: np.ndarray,
    known: tuple,
    tables: tuple,
    rooms: tuple,
    grids: np.ndarray,
) -> None:
    """Fill `grids`, and improve `cfo` in place."""
    own, pairs, (turns, numbers, usual_ppm) = _Tables(*tables[0]), OffsetTables(*tables[1]), known
    room, size, bins = rooms[0], own.twiddles.size, grids.shape[3]
    for f, start in enumerate(starts):
        grid, turn = grids[f], turns[numbers[f]]
        _spectra(samples, start, cfo[f], turn, 0.0, own, room, grid)
        left, drift_ppm = measure_offsets(grid, usual_ppm, pairs, rooms[1])
        if abs(drift_ppm) > own.leaky_ppm:
            _spectra(samples, start, cfo[f], turn, drift_ppm, own, room, grid)
        for t, opens in enumerate(own.opens):
            step = -1e-6 * drift_ppm * own.times[t]
            fill_tone(
                step * own.lowest - left * opens / size, step, room[0, : bins + -bins % PAIRS]
            )
            for r in range(len(grid)):
                multiply(grid[r, t], room[0], grid[r, t])
        cfo[f] += left


class CompiledDemodulator(nn.Module):
    def __init__(self, stage: Demodulator) -> None:
        super().__init__()
        self.span_samples, self.fft_size = stage.span_samples, stage.fft_size
        self.opens, self._shape = stage.opens, stage.ramp.shape
        size, repeated, bins = stage.fft_size, stage.repeated.numpy(), stage.subcarriers.numpy()
        runs = np.split(repeated, 1 + np.flatnonzero(np.diff(repeated) > 1))
        self._runs = np.array([(run[0], run[-1] + 1) for run in runs])
        self._unturned, self._cells = np.ones((1, 0, 0), np.complex64), len(stage.offsets.slope)
        slopes = [np.arange(size) / size - 0.5, -2e-6j * np.pi * (bins[0] + np.arange(size))]
        own = _Tables(
            stage.opens.numpy(),
            stage.times.numpy(),
            int(bins[0]),
            np.ascontiguousarray(stage.ramp * size**-0.5),
            float(stage.leaky_ppm) if stage.leaky_ppm < MAX_DRIFT_PPM else math.inf,
            np.array(slopes, np.complex64),
            *plan(size),
        )
        self._tables = tuple(own), tuple(offset_tables(stage.offsets, len(bins)))

    def forward(self, samples: Tensor, starts: Tensor, rough_cfo: Tensor) -> tuple[Tensor, Tensor]:
        values, firsts = self._arrays(samples, starts)
        cycles = np.angle(_correlate(values, firsts, self._runs, self.fft_size)) / (2 * math.pi)
        cfo = cycles.astype(float) + np.rint(rough_cfo.numpy() - cycles)
        return self._transform(values, firsts, cfo, (self._unturned, 0 * firsts, 0.0))

    def prefix_correlation(self, samples: Tensor, starts: Tensor) -> Tensor:
        arrays = self._arrays(samples, starts)
        return torch.from_numpy(_correlate(*arrays, self._runs, self.fft_size))

    def transform(
        self,
        samples: Tensor,
        starts: Tensor,
        cfo: Tensor,
        turns: Tensor,
        numbers: Tensor,
        usual_ppm: float,
    ) -> tuple[Tensor, Tensor]:
        arrays, offsets = self._arrays(samples, starts), cfo.numpy().astype(float)
        return self._transform(*arrays, offsets, (turns.numpy(), numbers.numpy(), float(usual_ppm)))

    def _arrays(self, samples: Tensor, starts: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The kernels check no bounds."""
        values = np.ascontiguousarray(samples.numpy(), np.complex64)
        if not all(0 <= own <= len(values) - self.span_samples for own in starts.tolist()):
            raise ValueError(f"frames at {starts.tolist()} overrun {len(values)} samples")
        return values, starts.numpy()

    def _transform(
        self, values: np.ndarray, firsts: np.ndarray, cfo: np.ndarray, known: tuple
    ) -> tuple[Tensor, Tensor]:
        grids = np.empty((len(firsts), values.shape[1], *self._shape), np.complex64)
        room = aligned(np.empty((5, self.fft_size), np.complex64))
        rooms = room, np.empty((3, self._cells), complex)
        _transform(values, firsts, cfo, known, self._tables, rooms, grids)
        return torch.from_numpy(grids), torch.from_numpy(cfo)
