"""The twin of `FrameSearch`. It tries the last frame's carrier offset before all others."""

import math
from itertools import compress

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels.algebra import PAIRS, convolve, ranked
from argand.kernels.ofdm import cut_windows
from argand.kernels.target import kernel
from argand.kernels.vectors import across, imags, load, reals, splat, store, table, times_j
from argand.phy.search import OVERSHADOWED, FrameSearch, Hit

_CACHED_VALUES = 2**17
_AS_STRONG = 0.8  # of the last frame's score, which no wrong offset comes near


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
        re, im, energy = re + float(a), im + float(b), energy + float(c)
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
def _energy(row: np.ndarray) -> float:
    whole, total = len(row) // PAIRS * PAIRS, splat(0)
    for n in range(0, whole, PAIRS):
        total += load(row, n) * load(row, n)
    energy = across(total)
    for n in range(whole, len(row)):
        energy += row[n].real ** 2 + row[n].imag ** 2
    return energy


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
    twice = np.empty(2 * size, np.complex64)  # so that a shift is a plain offset
    for p in range(len(spectra)):
        for t in range(symbols):
            energy = 1e-37
            for r in range(antennas):
                energy += _energy(spectra[p, r, t])
            scale = np.float32((energy * symbols) ** -0.5)
            for r in range(antennas):
                for start in range(0, size, PAIRS):
                    n = min(start, size - PAIRS)
                    store(load(spectra, p, r, t, n) * scale, twice, n)
                    store(load(spectra, p, r, t, n) * scale, twice, size + n)
                for k in range(len(templates)):
                    for s in range(len(shifts) if symbol[k] == t else 0):
                        shift = shifts[s] % size
                        for start in range(0, size, PAIRS):
                            n = min(start, size - PAIRS)
                            value, by = load(twice, shift + n), load(templates, k, n)
                            store(
                                value * reals(by) + times_j(value) * imags(by), out, p, s, r, k, n
                            )


@kernel
def _score(echoes: np.ndarray, lags: np.ndarray, boxes: np.ndarray, spill: np.ndarray) -> tuple:
    """echoes [proposal, shift, row, sample] -> each proposal's score, and its shift and lag."""
    proposals, shifts, rows, size = echoes.shape
    squares = np.empty(2 * size, np.float32)
    profiles = np.empty((1, shifts, len(lags)), np.float32)
    sums, harm = (
        np.empty((shifts, boxes.shape[1]), np.float32),
        np.empty((1, spill.shape[1]), np.float32),
    )
    scores, best = np.zeros(proposals, np.float32), np.zeros((proposals, 2), np.intp)
    for p in range(proposals):
        for s in range(shifts):
            for start in range(0, size, PAIRS):
                n, total = min(start, size - PAIRS), splat(0)
                for row in range(rows):
                    total += load(echoes, p, s, row, n) * load(echoes, p, s, row, n)
                store(total, squares, 2 * n)
            for n, lag in enumerate(lags):
                profiles[0, s, n] = squares[2 * lag] + squares[2 * lag + 1]
        convolve(sums, profiles, boxes, 0)
        for s in range(shifts):
            for value in sums[s]:
                if value > scores[p]:
                    scores[p], best[p, 0] = value, s
        if scores[p] > 1:
            own = profiles[0, best[p, 0]]
            peak, usual = own.max(), ranked(own, len(own) * 3 // 10 + 1)
            floor = min(max(3 * usual, 0.02 * peak), 0.7 * peak)
            for n in range(len(own)):
                profiles[0, 0, n] = max(own[n] - floor, 0)
            convolve(harm, profiles[:, :1], spill, 0)
            for n in range(len(lags)):
                best[p, 1] = n if harm[0, n] < harm[0, best[p, 1]] else best[p, 1]
    return scores, best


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
        self._matching = stage.templates.numpy(), stage.template_symbol.numpy()
        self._shifts = stage.shifts.numpy()
        self._last: Hit | None = None
        self._scoring = (
            stage.lags.numpy(),
            table(stage.boxes, pad=True),
            table(stage.spill, pad=True),
        )

    def forward(self, samples: Tensor) -> list[Hit]:
        if (len(samples) - self._size) // self.stride <= self._runs[-1, 1]:
            return []
        values = np.ascontiguousarray(samples.numpy(), np.complex64)
        starts, fractions = _propose(values, self._size, self.stride, self._runs, *self._gates)
        hits = []
        if self._last and len(starts):
            cfo = fractions + np.rint(self._last.cfo_subcarriers - fractions)
            tried = self._verify(values, starts, cfo, self._shifts[:1] * 0)
            settled = np.array([hit.score > max(1, _AS_STRONG * self._last.score) for hit in tried])
            hits = list(compress(tried, settled))
            # Their neighbours are those frames' own weaker images.
            apart = abs(starts[:, None] - starts[settled]) > self.ambiguity_samples
            starts, fractions = starts[apart.all(1)], fractions[apart.all(1)]
        hits += (
            hit for hit in self._verify(values, starts, fractions, self._shifts) if hit.score > 1
        )
        self._last = max(hits, key=lambda hit: hit.score, default=self._last)
        return sorted(hits)

    def _verify(
        self, values: np.ndarray, starts: np.ndarray, cfo: np.ndarray, shifts: np.ndarray
    ) -> list[Hit]:
        """Each proposal under the best of these whole offsets from its own, however weak."""
        templates, antennas, hits = self._matching[0], values.shape[1], []
        slab = max(1, _CACHED_VALUES // (len(shifts) * antennas * templates.size))
        for first in range(0, len(starts), slab):
            own, offsets = starts[first:][:slab], cfo[first:][:slab]
            windows = np.empty((len(own), antennas, len(self._opens), self._size), np.complex64)
            cut_windows(values, own, self._opens, offsets, windows)
            matched = np.empty((len(own), len(shifts), antennas, *templates.shape), np.complex64)
            _match(
                torch.fft.fft(torch.from_numpy(windows)).numpy(), *self._matching, shifts, matched
            )
            echoes = torch.fft.ifft(torch.from_numpy(matched), norm="forward").numpy()
            scores, best = _score(
                echoes.reshape(len(own), len(shifts), -1, self._size), *self._scoring
            )
            columns = own + self._scoring[0][best[:, 1]], offsets + shifts[best[:, 0]], scores
            hits += list(map(Hit, *(column.tolist() for column in columns)))
        return hits
