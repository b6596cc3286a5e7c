"""Error vector magnitude (EVM) of soft symbols, without knowing what was sent.

The distance to the nearest point understates the error once decisions go wrong. For an axis of L
levels two units apart, and Gaussian errors of s units, the mean square falls short by

    8 s / L * sum over j from 1 to L - 1 of (L - j) psi((2 j - 1) / s),   psi(z) = phi(z) - z Q(z).

That is added back, with s from the detector's error variance. So the result is the measured error
at a high SNR, whatever the detector expects, and it stays unbiased at a low one if the errors are
Gaussian. An iterative detector that settles on wrong symbols can hide them.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy.special import ndtr

from argand.kernels.target import nonallocating
from argand.phy.backend import PROBE_STEP
from argand.waveform import Constellation

MOST_SYMBOLS = 1024
"""Of each stream in a frame. That many leave a standard error of 0.14 dB in steady noise."""
_TABLE_STEPS = 256
_LEAST_POWER = 1e-12


def error_power(
    symbols: np.ndarray,
    error_var: np.ndarray,
    constellations: Sequence[Constellation],
    elements: np.ndarray | None = None,
    most: int = MOST_SYMBOLS,
) -> np.ndarray:
    """The mean of |symbol - sent|^2 on each stream: [frame, stream].

    Args:
        symbols, error_var: [frame, stream, element], as a `Detection` has them.
        elements: [frame]; how many of each frame's first elements count. By default all do.
        most: so many of those are measured, spread evenly.
    """
    frames, streams, length = symbols.shape
    counts = np.full(frames, length) if elements is None else elements
    powers = np.empty((frames, streams))
    _measure(symbols, error_var, *_tables(tuple(constellations)), counts, most, powers)
    return powers


def evm_db(power: float) -> float | None:
    """From an error power. None where that is NaN, as nothing could be measured."""
    return 10 * math.log10(power + _LEAST_POWER) if math.isfinite(power) else None


def _shortfall(levels: int) -> np.ndarray:
    """The module's formula over s, at even steps of s / (1 + s)."""
    share = (np.arange(_TABLE_STEPS + 1) + 0.5) / (_TABLE_STEPS + 1)
    j = np.arange(1, levels)[:, None]
    z = (2 * j - 1) * (1 - share) / share
    psi = np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi) - z * ndtr(-z)
    return 8 / levels * ((levels - j) * psi).sum(0)


@cache
def _tables(constellations: tuple[Constellation, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each stream's unit, the levels on its two axes, and their shortfalls added up."""
    levels = np.array([[1 << bits for bits in each.axis_bits] for each in constellations])
    shortfalls = np.array([_shortfall(i) + _shortfall(q) for i, q in levels], np.float32)
    units = np.array([each.unit for each in constellations], np.float32)
    return units, levels.astype(np.float32), shortfalls


@nonallocating
def _to_nearest(amplitude: float, levels: float) -> float:
    """The distance to the nearest of so many levels, which lie two apart about zero."""
    size = abs(amplitude)
    return size - min(np.float32(2) * np.floor(np.float32(0.5) * size) + 1, levels - 1)


def _measure_strided(
    symbols: np.ndarray,
    error_var: np.ndarray,
    units: np.ndarray,
    levels: np.ndarray,
    shortfalls: np.ndarray,
    elements: np.ndarray,
    most: int,
    powers: np.ndarray,
) -> None:
    for f, s in np.ndindex(powers.shape):
        count, per_unit = min(elements[f], most), np.float32(1) / units[s]
        step, place, total = PROBE_STEP % max(1, elements[f]), 0, 0.0
        for _ in range(count):
            symbol = symbols[f, s, place]
            on_i = _to_nearest(symbol.real * per_unit, levels[s, 0])
            on_q = _to_nearest(symbol.imag * per_unit, levels[s, 1])
            spread = np.sqrt(np.float32(0.5) * error_var[f, s, place]) * per_unit
            share = spread / (spread + np.float32(1))
            missed = shortfalls[s, int(_TABLE_STEPS * share)] if 0 <= share <= 1 else np.nan
            total += on_i * on_i + on_q * on_q + spread * missed
            place += step if place + step < elements[f] else step - elements[f]
        powers[f, s] = units[s] ** 2 * total / count


# Callers pass views of every layout, and one signature spares a compilation for each.
_measure = nonallocating(
    _measure_strided, "void(c8[:,:,:], f4[:,:,:], f4[:], f4[:,:], f4[:,:], intp[:], intp, f8[:,:])"
)
