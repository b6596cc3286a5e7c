"""The twin of `find_impulses`.

Only a forward FFT is at hand, so samples are kept conjugated: conj(ifft(x)) is fft(conj(x)) / size.
"""

from typing import NamedTuple

import numpy as np

from argand.kernels.cpu import fft
from argand.kernels.cpu.algebra import PAIRS
from argand.kernels.cpu.arrays import Arrays
from argand.kernels.lanes import WIDTH
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import (
    across,
    at_least,
    load,
    load_parts,
    splat,
    sqrt,
    store,
    store_parts,
)
from argand.phy.estimation.impulses import impulse_threshold
from argand.phy.estimation.narrowband import STANDS_OUT


class ImpulseTables(NamedTuple):
    """What a frame's size and the number of antennas fix."""

    transform: fft.FftPlan
    size: int
    bins: int
    threshold: float


def impulse_tables(fft_size: int, bins: int, antennas: int) -> ImpulseTables:
    """An FFT size that the kernel lacks is rounded up, which only samples the impulses finer."""
    size = fft_size if fft.fits(fft_size) else max(64, 1 << (fft_size - 1).bit_length())
    return ImpulseTables(fft.plan(size), size, bins, impulse_threshold(antennas))


@nonallocating
def _to_time(
    planes: np.ndarray, gain: np.ndarray, tables: ImpulseTables, scratch: np.ndarray
) -> int:
    """Transform planes [part, bin] times gain [bin]. Returns which row of `scratch` has them."""
    filled = min(planes.shape[1], tables.size)
    for n in range(0, filled, WIDTH):
        store_parts(
            load(planes, 0, n) * load(gain, n), -load(planes, 1, n) * load(gain, n), scratch, 0, n
        )
    for n in range(filled, tables.size, PAIRS):
        store(splat(0), scratch, 0, n)
    return fft.fft(scratch, tables.transform)


@nonallocating
def _to_band(
    samples: np.ndarray,
    share: np.ndarray,
    tables: ImpulseTables,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """The reverse of `_to_time` on a share of each sample, into out [part, bin]."""
    for n in range(0, tables.size, WIDTH):
        re, im = load_parts(samples, n)
        weight = load(share, n) / tables.size
        store_parts(re * weight, -im * weight, scratch, 0, n)
    spectrum = scratch[fft.fft(scratch, tables.transform)]
    for n in range(0, tables.bins, WIDTH):
        re, im = load_parts(spectrum, n)
        store(re, out, 0, n)
        store(im, out, 1, n)
    out[:, tables.bins :] = 0


@nonallocating
def _bin_power(residual: np.ndarray, out: np.ndarray) -> None:
    symbols, antennas, _, bins = residual.shape
    out[:] = 0
    for t in range(symbols):
        for r in range(antennas):
            for n in range(0, bins, WIDTH):
                re, im = load(residual, t, r, 0, n), load(residual, t, r, 1, n)
                store(load(out, n) + (re * re + im * im) / (symbols * antennas), out, n)


@nonallocating
def has_hump(power: np.ndarray, smooth: np.ndarray) -> bool:
    """Whether the highest bin stands out over half of the others. `smooth` is scratch."""
    last, peak, below = len(power) - 1, np.float32(0), 0
    for n in range(len(power)):
        smooth[n] = power[max(n - 1, 0)] + power[n] + power[n] + power[min(n + 1, last)]
        peak = max(peak, smooth[n])
    for n in range(len(power)):
        below += smooth[n] * np.float32(STANDS_OUT) < peak
    return 2 * below >= len(power)


@kernel
def cancel_impulses(
    frames: np.ndarray, work: Arrays, tables: ImpulseTables, bin_power: np.ndarray
) -> bool:
    """Take impulses out of `residual` and `white`.

    `bin_power` [place in frames, bin] gets the residual's mean power from before that. Returns
    whether any frame's has a hump that `quiet_bins` would find.
    """
    _, symbols, antennas, _, bins = work.residual.shape
    size = tables.size
    scratch = np.empty((2, size), np.complex64)
    samples = np.empty((antennas, size), np.complex64)
    share = np.empty(size, np.float32)
    gain = np.empty(bins, np.float32)
    found = np.empty((2, bins), np.float32)
    humped = False
    for place, f in enumerate(frames):
        _bin_power(work.residual[f], bin_power[place])
        humped |= has_hump(bin_power[place, : tables.bins], gain)
        typical = splat(0)
        for n in range(0, bins, WIDTH):
            store(sqrt(load(work.trust, f, n)), gain, n)
            typical += load(bin_power, place, n) * load(work.trust, f, n)
        threshold = tables.threshold * antennas * max(across(typical), tables.bins)
        for t in range(symbols):
            share[:] = 0
            for r in range(antennas):
                in_time = scratch[_to_time(work.residual[f, t, r], gain, tables, scratch)]
                for n in range(0, size, WIDTH):
                    re, im = load_parts(in_time, n)
                    store(load(share, n) + re * re + im * im, share, n)
                    store(load(in_time, n), samples, r, n)
                    store(load(in_time, n + PAIRS), samples, r, n + PAIRS)
            total = splat(0)
            for n in range(0, size, WIDTH):
                ratio = threshold / at_least(load(share, n), threshold)
                store(1 - ratio * ratio, share, n)
                total += load(share, n)
            for r in range(antennas if across(total) > 0 else 0):
                _second_step(samples[r], share, tables, scratch, found)
                for grid in (work.residual, work.white):
                    for part in range(2):
                        for n in range(0, bins, WIDTH):
                            left = load(grid, f, t, r, part, n) - load(found, part, n)
                            store(left, grid, f, t, r, part, n)
    return humped


@kernel
def _second_step(
    samples: np.ndarray,
    share: np.ndarray,
    tables: ImpulseTables,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """The band shows only part of an impulse's height, and this finds most of the rest."""
    _to_band(samples, share, tables, scratch, out)
    shown = scratch[_to_time(out, np.ones(out.shape[1], np.float32), tables, scratch)]
    for n in range(0, tables.size, WIDTH):
        (a, b), (c, d), weight = load_parts(samples, n), load_parts(shown, n), 1 + load(share, n)
        store_parts(a * weight - c, b * weight - d, samples, n)
    _to_band(samples, share, tables, scratch, out)
