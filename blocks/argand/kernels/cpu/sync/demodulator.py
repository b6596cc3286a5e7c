"""The twin of `Demodulator`."""

import cmath
import math
import threading
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels.cpu.algebra import PAIRS, energy, inner, multiply
from argand.kernels.cpu.fft import FftPlan, fft, plan
from argand.kernels.cpu.sync.offsets import (
    OffsetScratch,
    OffsetTables,
    measure_offsets,
    offset_tables,
)
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import load, load_every, rotate, store, times, uninitialised
from argand.phy.ofdm.demodulator import Demodulator, Rotations
from argand.phy.ofdm.offsets import MAX_DRIFT_PPM


class DemodulatorTables(NamedTuple):
    """A `Demodulator`'s, for the kernels."""

    symbols: np.ndarray  # all of them
    opens: np.ndarray  # [symbol]; each FFT window's first sample, from the frame's start
    times: np.ndarray  # [symbol]; the same in FFT lengths, from their mean
    lowest: int  # subcarrier
    ramp: np.ndarray  # [symbol, bin], with the FFT's scale
    leaky_ppm: float  # a greater drift has its leakage corrected
    sample_slope: np.ndarray  # a DFT's change per ppm is the DFT of the samples times this,
    bin_slope: np.ndarray  # times this
    fft_plan: FftPlan
    offsets: OffsetTables


class _Known(NamedTuple):
    """What the caller knows of its frames; see `Demodulator.forward`."""

    rotations: np.ndarray  # [number, symbol, bin], or [1, 0, 0] for none
    numbers: np.ndarray  # [frame]
    usual_ppm: float


class DemodulatorScratch(NamedTuple):
    """What the kernels work in."""

    fft: np.ndarray  # [2, FFT size]
    tone: np.ndarray  # [FFT size], as are the next two
    factor: np.ndarray
    leakage: np.ndarray
    offsets: OffsetScratch


@kernel
def correlate_prefixes(
    samples: np.ndarray, starts: np.ndarray, runs: np.ndarray, size: int
) -> np.ndarray:
    """The twin of `Demodulator.prefix_correlation`, over runs [run, (begin, end)]."""
    result = np.empty(len(starts), np.complex64)
    for f, start in enumerate(starts):
        product, total = 0j, 1e-37
        for run in range(len(runs)):
            begin, end = start + runs[run, 0], start + runs[run, 1]
            first, again = samples[begin:end].ravel(), samples[begin + size : end + size].ravel()
            product += inner(first, again)
            total = total + energy(first) + energy(again)
        result[f] = product * (2 / total)
    return result


@nonallocating
def fill_tone(start: float, cycles: float, out: np.ndarray) -> None:
    """Fill `out`, which is whole vectors long, with exp(2j pi (start + cycles n))."""
    phase = cmath.rect(1.0, 2 * math.pi * start)
    step = cmath.rect(1.0, 2 * math.pi * cycles)
    rotation = 1 + 0j
    for n in range(PAIRS):
        out[n] = phase * rotation
        rotation *= step
    first = load(out, 0)
    step = rotation  # now from one vector to the next
    for n in range(PAIRS, len(out), PAIRS):
        store(rotate(first, rotation.real, rotation.imag), out, n)
        rotation *= step


@nonallocating
def cut_window(samples: np.ndarray, first: int, rx: int, tone: np.ndarray, out: np.ndarray) -> None:
    """out[n] = samples[first + n, rx] tone[n]. Two and four antennas have vector loads."""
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
def _rotate(row: np.ndarray, rotation: complex, out: np.ndarray) -> None:
    whole = len(row) // PAIRS * PAIRS
    for n in range(0, whole, PAIRS):
        store(rotate(load(row, n), rotation.real, rotation.imag), out, n)
    for n in range(whole, len(row)):
        out[n] = row[n] * rotation


@nonallocating
def fill_spectra(
    samples: np.ndarray,
    start: int,
    cfo: float,
    rotations: np.ndarray,
    drift_ppm: float,
    symbols: np.ndarray,
    tables: DemodulatorTables,
    scratch: DemodulatorScratch,
    grid: np.ndarray,
) -> None:
    """Fill grid [rx, symbol, bin]. Given a drift, add the correction for its leakage instead."""
    size = tables.fft_plan.twiddles.size
    antennas, _, bins = grid.shape
    first_bin = tables.lowest % size
    below = min(bins, size - first_bin)  # the band wraps round the end of an FFT
    window = scratch.fft[0]
    tone = scratch.tone
    factor = scratch.factor[:bins]
    leakage = scratch.leakage[:bins]
    fill_tone(0.0, -cfo / size, tone)
    if drift_ppm:
        multiply(tone, tables.sample_slope, tone)
    for place, t in enumerate(symbols):
        opens = tables.opens[t]
        _rotate(
            tables.ramp[t], cmath.rect(drift_ppm or 1.0, -2 * math.pi * cfo * opens / size), factor
        )
        if len(rotations):
            multiply(factor, rotations[t], factor)
        if drift_ppm:
            multiply(factor, tables.bin_slope, factor)
        for r in range(antennas):
            cut_window(samples, start + opens, r, tone, window)
            spectrum = scratch.fft[fft(scratch.fft, tables.fft_plan)]
            row = grid[r, place]
            out = leakage if drift_ppm else row
            multiply(spectrum[first_bin:], factor, out[:below])
            multiply(spectrum, factor[below:], out[below:])
            for k in range(bins if drift_ppm else 0):
                row[k] += leakage[k]


@nonallocating
def _transform(
    samples: np.ndarray,
    starts: np.ndarray,
    cfo: np.ndarray,
    known: _Known,
    tables: DemodulatorTables,
    scratch: DemodulatorScratch,
    grids: np.ndarray,
) -> None:
    """Fill `grids`, and improve `cfo` in place."""
    size = tables.fft_plan.twiddles.size
    bins = grids.shape[3]
    correction = scratch.fft[0, : bins + -bins % PAIRS]
    for f, start in enumerate(starts):
        grid = grids[f]
        rotations = known.rotations[known.numbers[f]]
        fill_spectra(samples, start, cfo[f], rotations, 0.0, tables.symbols, tables, scratch, grid)
        left, drift_ppm = measure_offsets(grid, known.usual_ppm, tables.offsets, scratch.offsets)
        if abs(drift_ppm) > tables.leaky_ppm:
            fill_spectra(
                samples, start, cfo[f], rotations, drift_ppm, tables.symbols, tables, scratch, grid
            )
        for t, opens in enumerate(tables.opens):
            step = -1e-6 * drift_ppm * tables.times[t]
            fill_tone(step * tables.lowest - left * opens / size, step, correction)
            for r in range(len(grid)):
                multiply(grid[r, t], scratch.fft[0], grid[r, t])
        cfo[f] += left


class CompiledDemodulator(nn.Module):
    """`Demodulator` as CPU kernels. It raises ValueError for a frame that overruns the samples."""

    def __init__(self, stage: Demodulator) -> None:
        super().__init__()
        self.span_samples = stage.span_samples
        self.fft_size = size = stage.fft_size
        self.opens = stage.opens
        self._shape = stage.ramp.shape
        self._local = threading.local()
        repeated = stage.repeated.numpy()
        runs = np.split(repeated, 1 + np.flatnonzero(np.diff(repeated) > 1))
        self.runs = np.array([(run[0], run[-1] + 1) for run in runs])
        self._no_rotations = np.ones((1, 0, 0), np.complex64)
        bins = stage.subcarriers.numpy()
        self.tables = DemodulatorTables(
            symbols=np.arange(len(stage.opens)),
            opens=stage.opens.numpy(),
            times=stage.times.numpy(),
            lowest=int(bins[0]),
            ramp=np.ascontiguousarray(stage.ramp * size**-0.5),
            leaky_ppm=float(stage.leaky_ppm) if stage.leaky_ppm < MAX_DRIFT_PPM else math.inf,
            sample_slope=(np.arange(size) / size - 0.5).astype(np.complex64),
            bin_slope=(-2e-6j * np.pi * (bins[0] + np.arange(size))).astype(np.complex64),
            fft_plan=plan(size),
            offsets=offset_tables(stage.offsets, len(bins)),
        )

    def refined_cfo(self, samples: Tensor, starts: Tensor, rough_cfo: Tensor) -> Tensor:
        """See `Demodulator.refined_cfo`."""
        cycles = np.angle(self.prefix_correlation(samples, starts).numpy()) / (2 * math.pi)
        return torch.from_numpy(cycles.astype(float) + np.rint(rough_cfo.numpy() - cycles))

    def prefix_correlation(self, samples: Tensor, starts: Tensor) -> Tensor:
        """See `Demodulator.prefix_correlation`."""
        arrays = self.checked(samples, starts.numpy())
        return torch.from_numpy(correlate_prefixes(*arrays, self.runs, self.fft_size))

    def forward(
        self,
        samples: Tensor,
        starts: Tensor,
        cfo: Tensor,
        out: Tensor,
        rotations: Rotations | None = None,
        usual_ppm: float = 0.0,
    ) -> Tensor:
        """See `Demodulator.forward`."""
        values, firsts = self.checked(samples, starts.numpy())
        if out.shape != (len(firsts), values.shape[1], *self._shape):
            raise ValueError(f"the grids would overrun an output shaped {tuple(out.shape)}")
        known, better = self._known(firsts, rotations, usual_ppm), cfo.numpy().astype(float)
        _transform(values, firsts, better, known, self.tables, self.scratch(), out.numpy())
        return torch.from_numpy(better)

    def _known(self, starts: np.ndarray, rotations: Rotations | None, usual_ppm: float) -> _Known:
        if rotations is None:
            return _Known(self._no_rotations, 0 * starts, float(usual_ppm))
        return _Known(rotations.table.numpy(), rotations.numbers.numpy(), float(usual_ppm))

    def checked(self, samples: Tensor, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Both as arrays, with the bounds checked here because the kernels check none."""
        values = np.ascontiguousarray(samples.numpy(), np.complex64)
        if not all(0 <= start <= len(values) - self.span_samples for start in starts.tolist()):
            raise ValueError(f"frames at {starts.tolist()} overrun {len(values)} samples")
        return values, starts

    def scratch(self) -> DemodulatorScratch:
        """Each thread has its own."""
        if not hasattr(self._local, "scratch"):
            rows = uninitialised(np.complex64, 5, self.fft_size)
            sums = np.empty((3, len(self.tables.offsets.slope)), complex)
            self._local.scratch = DemodulatorScratch(
                fft=rows[:2],
                tone=rows[2],
                factor=rows[3],
                leakage=rows[4],
                offsets=OffsetScratch(cells=sums[0], gap_sums=sums[1], gap_weights=sums[2]),
            )
        return self._local.scratch
