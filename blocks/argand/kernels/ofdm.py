"""The twin of `Demodulator`."""

import cmath
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels.algebra import PAIRS, energy, inner, multiply
from argand.kernels.fft import fft, plan
from argand.kernels.target import kernel, lean
from argand.kernels.vectors import across, aligned, load, load_every, splat, store, times, times_j
from argand.phy.ofdm import Demodulator


class _Tables(NamedTuple):
    opens: np.ndarray
    first_bin: int
    ramp: np.ndarray  # [symbol, bin], with the FFT's scale
    pairs: np.ndarray  # [pair, (earlier symbol, later symbol, bin)]
    pair_factor: np.ndarray
    pair_gap: np.ndarray
    gaps: np.ndarray
    repeated: int
    twiddles: np.ndarray
    last: np.ndarray


@kernel
def is_finite(samples: np.ndarray) -> bool:
    """Of a contiguous complex64 array."""
    flat, even, odd = samples.reshape(-1), splat(0), splat(0)
    whole = len(flat) // (2 * PAIRS) * (2 * PAIRS)
    for n in range(0, whole, 2 * PAIRS):
        even, odd = even + load(flat, n), odd + load(flat, n + PAIRS)
    total = across(even + odd)
    for n in range(whole, len(flat)):
        total += flat[n].real + flat[n].imag
    return math.isfinite(total)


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


@lean
def fill_tone(cycles: float, out: np.ndarray) -> None:
    """exp(2j pi cycles n), for a length of whole vectors."""
    turn, step = 1 + 0j, cmath.rect(1.0, 2 * math.pi * cycles)
    for n in range(PAIRS):
        out[n], turn = turn, turn * step
    first, step = load(out, 0), turn
    for n in range(PAIRS, len(out), PAIRS):
        store(first * turn.real + times_j(first) * turn.imag, out, n)
        turn *= step


@lean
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


@lean
def _rotate(row: np.ndarray, turn: complex, out: np.ndarray) -> None:
    whole = len(row) // PAIRS * PAIRS
    for n in range(0, whole, PAIRS):
        store(load(row, n) * turn.real + times_j(load(row, n)) * turn.imag, out, n)
    for n in range(whole, len(row)):
        out[n] = row[n] * turn


@lean
def _trim(grid: np.ndarray, own: _Tables, by_gap: np.ndarray) -> float:
    size, power = own.twiddles.size, 0.0
    by_gap[:] = 0
    for p in range(len(own.pairs)):
        t, u, k = own.pairs[p, 0], own.pairs[p, 1], own.pairs[p, 2]
        product, strength = np.complex64(0), np.float32(0)
        for r in range(len(grid)):
            first = grid[r, t, k]
            product += grid[r, u, k] * first.conjugate()
            strength += first.real * first.real + first.imag * first.imag
        by_gap[own.pair_gap[p]] += product * own.pair_factor[p]
        power += float(strength)
    moment, weight = 0.0, power / max(1, len(own.pairs)) * own.repeated + 1e-37
    for n, gap in enumerate(own.gaps):
        moment += abs(by_gap[n]) * gap * cmath.phase(by_gap[n])
        weight += abs(by_gap[n]) * gap * gap
    left = moment / weight / (2 * math.pi)
    for t, opens in enumerate(own.opens):
        turn = cmath.rect(1.0, -2 * math.pi * left * opens / size)
        for r in range(len(grid)):
            _rotate(grid[r, t], turn, grid[r, t])
    return left


@lean
def _transform(
    samples: np.ndarray,
    starts: np.ndarray,
    cfo: np.ndarray,
    turning: tuple,
    tables: tuple,
    room: np.ndarray,
    by_gap: np.ndarray,
    grids: np.ndarray,
) -> None:
    """Fill `grids`, and improve `cfo` in place."""
    own, (turns, numbers) = _Tables(*tables), turning
    size, (_, antennas, _, bins) = own.twiddles.size, grids.shape
    below = min(bins, size - own.first_bin)  # the band wraps round the end of an FFT
    window, tone, factor = room[0], room[2], room[3, :bins]
    for f, start in enumerate(starts):
        fill_tone(-cfo[f] / size, tone)
        for t, opens in enumerate(own.opens):
            _rotate(own.ramp[t], cmath.rect(1.0, -2 * math.pi * cfo[f] * opens / size), factor)
            if len(turns):
                multiply(factor, turns[numbers[f], t], factor)
            for r in range(antennas):
                cut_window(samples, start + opens, r, tone, window)
                spectrum = room[fft(room, own.twiddles, own.last)]
                multiply(spectrum[own.first_bin :], factor, grids[f, r, t, :below])
                multiply(spectrum, factor[below:], grids[f, r, t, below:])
        cfo[f] += _trim(grids[f], own, by_gap)


class CompiledDemodulator(nn.Module):
    def __init__(self, stage: Demodulator) -> None:
        super().__init__()
        self.span_samples, self.fft_size = stage.span_samples, stage.fft_size
        self.opens, self._shape = stage.opens, stage.ramp.shape
        symbol, position = np.divmod(stage.pairs.numpy(), len(stage.bins))
        repeated, self._gaps = stage.repeated.numpy(), len(stage.gaps)
        runs = np.split(repeated, 1 + np.flatnonzero(np.diff(repeated) > 1))
        self._runs = np.array([(run[0], run[-1] + 1) for run in runs])
        self._unturned = np.ones((0, *self._shape), np.complex64), np.zeros(0, int)
        self._tables = tuple(
            _Tables(
                stage.opens.numpy(),
                int(stage.bins[0]),
                np.ascontiguousarray(stage.ramp * stage.fft_size**-0.5),
                np.stack([*symbol, position[0]], 1).astype(np.uint32),
                stage.pair_factor.numpy(),
                stage.pair_gap.numpy(),
                stage.gaps.numpy(),
                len(repeated),
                *plan(stage.fft_size),
            )
        )

    def forward(self, samples: Tensor, starts: Tensor, rough_cfo: Tensor) -> tuple[Tensor, Tensor]:
        values, firsts = self._arrays(samples, starts)
        cycles = np.angle(_correlate(values, firsts, self._runs, self.fft_size)) / (2 * math.pi)
        cfo = cycles.astype(float) + np.rint(rough_cfo.numpy() - cycles)
        return self._transform(values, firsts, cfo, self._unturned)

    def prefix_correlation(self, samples: Tensor, starts: Tensor) -> Tensor:
        arrays = self._arrays(samples, starts)
        return torch.from_numpy(_correlate(*arrays, self._runs, self.fft_size))

    def transform(
        self, samples: Tensor, starts: Tensor, cfo: Tensor, turns: Tensor, numbers: Tensor
    ) -> tuple[Tensor, Tensor]:
        arrays, offsets = self._arrays(samples, starts), cfo.numpy().astype(float)
        return self._transform(*arrays, offsets, (turns.numpy(), numbers.numpy()))

    def _arrays(self, samples: Tensor, starts: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The kernels check no bounds."""
        values = np.ascontiguousarray(samples.numpy(), np.complex64)
        if not all(0 <= own <= len(values) - self.span_samples for own in starts.tolist()):
            raise ValueError(f"frames at {starts.tolist()} overrun {len(values)} samples")
        return values, starts.numpy()

    def _transform(
        self, values: np.ndarray, firsts: np.ndarray, cfo: np.ndarray, turns: tuple
    ) -> tuple[Tensor, Tensor]:
        grids = np.empty((len(firsts), values.shape[1], *self._shape), np.complex64)
        room = aligned(np.empty((4, self.fft_size), np.complex64))
        _transform(
            values, firsts, cfo, turns, self._tables, room, np.empty(self._gaps, complex), grids
        )
        return torch.from_numpy(grids), torch.from_numpy(cfo)
