"""The twin of `Demodulator`. The FFT between its two kernels is PyTorch's."""

import cmath
import math

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels.algebra import PAIRS
from argand.kernels.target import kernel
from argand.kernels.vectors import across, imags, load, load_column, reals, splat, store, times_j
from argand.phy.ofdm import Demodulator

_CACHED_VALUES = 2**16  # transformed at a time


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
def _correlate(
    samples: np.ndarray, starts: np.ndarray, repeated: np.ndarray, size: int
) -> np.ndarray:
    result = np.empty(len(starts), np.complex64)
    for f, start in enumerate(starts):
        product, energy = 0j, 1e-37
        for n in repeated:
            for r in range(samples.shape[1]):
                first, again = (
                    np.complex128(samples[start + n, r]),
                    np.complex128(samples[start + n + size, r]),
                )
                product += first.conjugate() * again
                energy += first.real**2 + first.imag**2 + again.real**2 + again.imag**2
        result[f] = product * (2 / energy)
    return result


@kernel
def cut_windows(
    samples: np.ndarray, starts: np.ndarray, opens: np.ndarray, cfo: np.ndarray, out: np.ndarray
) -> None:
    """Fill out [frame, rx, symbol, sample], with the offsets taken out from each window's start."""
    size = out.shape[3]
    turns = np.empty(size, np.complex64)
    for f in range(len(out)):
        turn, step = 1 + 0j, cmath.rect(1.0, -2 * math.pi * cfo[f] / size)
        for n in range(size):
            turns[n], turn = turn, turn * step
        for t in range(len(opens)):
            first = starts[f] + opens[t]
            for r in range(out.shape[1]):
                for start in range(0, size, PAIRS):
                    n = min(start, size - PAIRS)
                    value, by = load_column(samples, first + n, r), load(turns, n)
                    store(value * reals(by) + times_j(value) * imags(by), out, f, r, t, n)


@kernel
def multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Complex rows, over the length of `out`."""
    whole = len(out) // PAIRS * PAIRS
    for n in range(0, whole, PAIRS):
        value, by = load(a, n), load(b, n)
        store(value * reals(by) + times_j(value) * imags(by), out, n)
    for n in range(whole, len(out)):
        out[n] = a[n] * b[n]


@kernel
def _pick(
    spectra: np.ndarray,
    cfo: np.ndarray,
    turns: np.ndarray,
    tables: tuple,
    grid: np.ndarray,
    left: np.ndarray,
) -> None:
    """Take the band, undo all that has turned it, and trim the offset on the pilots."""
    opens, bins, ramp, pairs, pair_factor, pair_gap, gaps, repeated = tables
    (_, antennas, symbols, size), count = spectra.shape, len(bins)
    below = min(count, size - bins[0])  # the band wraps round the end of an FFT
    factor, row = np.empty((symbols, count), np.complex64), np.empty(count, np.complex64)
    for f in range(len(spectra)):
        times = np.empty(symbols, np.complex128)
        for t in range(symbols):
            times[t] = cmath.rect(1.0, -2 * math.pi * cfo[f] * opens[t] / size)
            multiply(ramp[t], turns[min(f, len(turns) - 1), t], factor[t])
        by_gap, energy = np.zeros(len(gaps), np.complex128), 0.0
        for p in range(len(pair_gap)):
            t, u, k, product = pairs[p, 0], pairs[p, 1], pairs[p, 2], 0j
            for r in range(antennas):
                first = np.complex128(spectra[f, r, t, bins[k]])
                product += spectra[f, r, u, bins[k]] * first.conjugate()
                energy += (first.real**2 + first.imag**2) / size
            turn = factor[u, k] * times[u] * (factor[t, k] * times[t]).conjugate()
            by_gap[pair_gap[p]] += product * turn * pair_factor[p]
        moment, weight = 0.0, energy / max(1, len(pair_gap)) * repeated + 1e-37
        for product, gap in zip(by_gap, gaps):  # noqa: B905
            moment += abs(product) * gap * cmath.phase(product)
            weight += abs(product) * gap * gap
        left[f] = moment / weight / (2 * math.pi)

        for t in range(symbols):
            turn = times[t] * cmath.rect(1.0, -2 * math.pi * left[f] * opens[t] / size)
            for k in range(count):
                row[k] = np.complex64(turn)
            multiply(factor[t], row, row)
            for r in range(antennas):
                multiply(spectra[f, r, t, bins[0] :], row, grid[f, r, t, :below])
                multiply(spectra[f, r, t], row[below:], grid[f, r, t, below:])


class CompiledDemodulator(nn.Module):
    def __init__(self, stage: Demodulator) -> None:
        super().__init__()
        self.span_samples, self.fft_size, self.opens = (
            stage.span_samples,
            stage.fft_size,
            stage.opens,
        )
        symbol, position = np.divmod(stage.pairs.numpy(), len(stage.bins))
        self._repeated, self._unturned = (
            stage.repeated.numpy(),
            np.ones((1, *stage.ramp.shape), np.complex64),
        )
        self._tables = (
            stage.opens.numpy(),
            stage.bins.numpy(),
            np.ascontiguousarray(stage.ramp * stage.fft_size**-0.5),
            np.stack([*symbol, position[0]], 1),
            stage.pair_factor.numpy(),
            stage.pair_gap.numpy(),
            stage.gaps.numpy(),
            len(stage.repeated),
        )

    def forward(self, samples: Tensor, starts: Tensor, rough_cfo: Tensor) -> tuple[Tensor, Tensor]:
        values, firsts = self._arrays(samples, starts)
        cycles = np.angle(_correlate(values, firsts, self._repeated, self.fft_size)) / (2 * math.pi)
        cfo = cycles.astype(float) + np.rint(rough_cfo.numpy() - cycles)
        return self._transform(values, firsts, cfo, None)

    def prefix_correlation(self, samples: Tensor, starts: Tensor) -> Tensor:
        arrays = self._arrays(samples, starts)
        return torch.from_numpy(_correlate(*arrays, self._repeated, self.fft_size))

    def transform(
        self, samples: Tensor, starts: Tensor, cfo: Tensor, turns: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._transform(*self._arrays(samples, starts), cfo.double().numpy(), turns)

    def _arrays(self, samples: Tensor, starts: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The kernels check no bounds."""
        if not all(0 <= own <= len(samples) - self.span_samples for own in starts.tolist()):
            raise ValueError(f"frames at {starts.tolist()} overrun {len(samples)} samples")
        return np.ascontiguousarray(samples.numpy(), np.complex64), starts.numpy()

    def _transform(
        self, values: np.ndarray, firsts: np.ndarray, offsets: np.ndarray, turns: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        shape = self._unturned.shape[1:]
        grid, left = (
            np.empty((len(firsts), values.shape[1], *shape), np.complex64),
            np.empty(len(firsts)),
        )
        one = (values.shape[1], shape[0], self.fft_size)
        step = max(1, _CACHED_VALUES // math.prod(one))
        bodies = np.empty((min(step, len(firsts)), *one), np.complex64)
        for first in range(0, len(firsts), step):
            some = slice(first, first + step)
            own = bodies[: len(firsts[some])]
            cut_windows(values, firsts[some], self._tables[0], offsets[some], own)
            spectra = torch.fft.fft(torch.from_numpy(own)).numpy()
            own_turns = self._unturned if turns is None else turns.numpy()[some]
            _pick(spectra, offsets[some], own_turns, self._tables, grid[some], left[some])
        return torch.from_numpy(grid), torch.from_numpy(offsets + left)
