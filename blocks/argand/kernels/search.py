"""The twin of `FrameSearch`."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels.ofdm import cut_windows, multiply
from argand.kernels.vectors import kernel
from argand.phy.search import OVERSHADOWED, FrameSearch, Hit

_CACHED_VALUES = 2**16


@kernel
def _likeness(samples: np.ndarray, size: int, stride: int, runs: np.ndarray) -> tuple:
    """At each stride: the squared likeness of the repeated runs, and their correlation."""
    flat, group = samples.reshape(-1), stride * samples.shape[1]
    steps, lag = (len(samples) - size) // stride, np.uintp(size * samples.shape[1])
    running = np.zeros((3, steps + 1))
    re = im = energy = 0.0
    for step in range(steps):
        a = b = c = np.float32(0)
        for n in range(np.uintp(step * group), np.uintp((step + 1) * group)):
            first, again = flat[n], flat[n + lag]
            a += again.real * first.real + again.imag * first.imag
            b += again.imag * first.real - again.real * first.imag
            c += (
                first.real * first.real
                + first.imag * first.imag
                + (again.real * again.real + again.imag * again.imag)
            )
        re, im, energy = re + a, im + b, energy + c
        running[0, step + 1], running[1, step + 1], running[2, step + 1] = re, im, energy
    count = steps - runs[-1, 1]
    sums = np.zeros((3, count))
    for k in range(3):
        for run in range(len(runs)):
            out, begin, end = sums[k], running[k, runs[run, 0] :], running[k, runs[run, 1] :]
            for n in range(count):
                out[n] += end[n] - begin[n]
    floor = 1e-150
    for n in range(count):
        floor = max(floor, 1e-12 * sums[2, n])
    for n in range(count):
        sums[2, n] = 4 * (sums[0, n] ** 2 + sums[1, n] ** 2) / (sums[2, n] + floor) ** 2
    return sums[2], sums[:2]


@kernel
def _propose(
    samples: np.ndarray, size: int, stride: int, runs: np.ndarray, gate: float, span: int, room: int
) -> tuple:
    likeness, correlation = _likeness(samples, size, stride, runs)
    cell = size // (2 * stride)
    cells = -(-len(likeness) // cell)
    best, where = np.zeros(cells), np.zeros(cells, np.intp)
    for c in range(cells):
        where[c] = c * cell
        for n in range(c * cell, min(len(likeness), (c + 1) * cell)):
            if likeness[n] > best[c]:
                best[c], where[c] = likeness[n], n
    starts, fractions, found = np.empty(cells, np.intp), np.empty(cells), 0
    for c in range(cells):
        if (
            best[c] > gate**2
            and not (c and where[c] - where[c - 1] < cell and best[c - 1] >= best[c])
            and not (c + 1 < cells and where[c + 1] - where[c] < cell and best[c + 1] > best[c])
            and size // 2 <= where[c] * stride <= len(samples) - room
        ):
            for earlier in range(max(0, c - span + 1), c):
                if best[c] <= OVERSHADOWED**2 * best[earlier]:
                    break
            else:
                starts[found] = where[c] * stride
                fractions[found] = math.atan2(
                    correlation[1, where[c]], correlation[0, where[c]]
                ) / (2 * math.pi)
                found += 1
    return starts[:found], fractions[:found]


@kernel
def _match(
    spectra: np.ndarray,
    templates: np.ndarray,
    symbol: np.ndarray,
    shifts: np.ndarray,
    out: np.ndarray,
) -> None:
    """spectra [proposal, rx, symbol, bin] -> out [proposal, shift, rx, template, bin]"""
    _, antennas, symbols, size = spectra.shape
    twice = np.empty((symbols, 2 * size), np.complex64)  # so that a shift is a plain offset
    for p in range(len(spectra)):
        for t in range(symbols):
            energy = 1e-37
            for r in range(antennas):
                for value in spectra[p, r, t]:
                    energy += np.float64(value.real) ** 2 + np.float64(value.imag) ** 2
            scale = np.float32((energy * symbols) ** -0.5)
            for r in range(antennas):
                for n in range(size):
                    value = spectra[p, r, t, n]
                    twice[t, n] = twice[t, size + n] = complex(
                        scale * value.real, scale * value.imag
                    )
                for k in range(len(templates)):
                    if symbol[k] == t:
                        for s, shift in enumerate(shifts):
                            multiply(twice[t, shift % size :], templates[k], out[p, s, r, k])


@kernel
def _profiles(echoes: np.ndarray, lags: np.ndarray, out: np.ndarray) -> None:
    """The power of echoes [case, row, sample] at the lags, summed over rows."""
    total = np.empty(echoes.shape[2], np.float32)
    for case in range(len(echoes)):
        for n in range(len(total)):
            total[n] = 0
        for row in range(echoes.shape[1]):
            own = echoes[case, row]
            for n in range(len(total)):
                total[n] += own[n].real * own[n].real + own[n].imag * own[n].imag
        for n, lag in enumerate(lags):
            out[case, n] = total[lag]


class CompiledSearch(nn.Module):
    def __init__(self, stage: FrameSearch) -> None:
        super().__init__()
        self.stride, self.history_samples = stage.stride, stage.history_samples
        self.reach_samples, self.ambiguity_samples = stage.reach_samples, stage.ambiguity_samples
        self._size, self._runs, self._room = (
            stage.fft_size,
            np.array(stage.runs),
            int(stage.windows.max()) + 1,
        )
        self._gates = stage.gate, stage.overshadowing_cells, self._room
        self._opens = stage.windows[:, 0].numpy().copy()
        self._matching = (
            stage.templates.numpy(),
            stage.template_symbol.numpy(),
            stage.shifts.numpy(),
        )
        self._lags, self._boxes, self._spill = stage.lags.numpy(), stage.boxes, stage.spill.numpy()

    def forward(self, samples: Tensor) -> list[Hit]:
        if (len(samples) - self._size) // self.stride <= self._runs[-1, 1]:
            return []
        values = np.ascontiguousarray(samples.numpy(), np.complex64)
        starts, fractions = _propose(values, self._size, self.stride, self._runs, *self._gates)
        templates, _, shifts = self._matching
        slab = max(1, _CACHED_VALUES // (len(shifts) * values.shape[1] * templates.size))
        hits = []
        for first in range(0, len(starts), slab):
            hits += self._verify(values, starts[first:][:slab], fractions[first:][:slab])
        return sorted(hits)

    def _verify(self, values: np.ndarray, starts: np.ndarray, fractions: np.ndarray) -> list[Hit]:
        (templates, _, shifts), antennas = self._matching, values.shape[1]
        windows = np.empty((len(starts), antennas, len(self._opens), self._size), np.complex64)
        cut_windows(values, starts, self._opens, fractions, windows)
        matched = np.empty((len(starts), len(shifts), antennas, *templates.shape), np.complex64)
        _match(torch.fft.fft(torch.from_numpy(windows)).numpy(), *self._matching, matched)
        echoes = torch.fft.ifft(torch.from_numpy(matched), norm="forward").numpy()
        profiles = np.empty((len(starts) * len(shifts), len(self._lags)), np.float32)
        _profiles(echoes.reshape(len(profiles), -1, self._size), self._lags, profiles)
        scores = (torch.from_numpy(profiles) @ self._boxes).numpy().max(1).reshape(len(starts), -1)
        hits = []
        for p in np.flatnonzero(scores.max(1) > 1):
            shift = scores[p].argmax()
            profile = profiles[p * len(shifts) + shift]
            ordered = np.sort(profile)
            floor = min(
                max(3 * ordered[len(ordered) * 3 // 10], 0.02 * ordered[-1]), 0.7 * ordered[-1]
            )
            lag = self._lags[(np.maximum(profile - floor, 0) @ self._spill).argmin()]
            hits.append(
                Hit(
                    int(starts[p] + lag),
                    float(fractions[p] + shifts[shift]),
                    float(scores[p, shift]),
                )
            )
        return hits
