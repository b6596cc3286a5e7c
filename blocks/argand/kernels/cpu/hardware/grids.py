"""Sums and transforms of one frame's grids, which the parts of the twin share."""

import numpy as np

from argand.kernels.cpu import fft
from argand.kernels.cpu.algebra import PAIRS, multiply
from argand.kernels.lanes import WIDTH
from argand.kernels.target import kernel, nonallocating
from argand.kernels.traced import hardware as steps
from argand.kernels.tracing import compile_everywhere
from argand.kernels.vectors import across, load, rotate, splat, store

_mix, _subtract, _spread = map(compile_everywhere, (steps.mix, steps.subtract, steps.spread))


@kernel
def mix(matrices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """As `Operations.mix`, on values [rx, row, bin]."""
    out = np.empty_like(values)
    _mix(steps.Product(matrices, values, out), out.shape)
    return out


@kernel
def subtract(y: np.ndarray, h: np.ndarray, x: np.ndarray) -> np.ndarray:
    """y - h x"""
    out = np.empty_like(y)
    _subtract(steps.Subtract(y, h, x, out), out.shape)
    return out


@kernel
def spread(h: np.ndarray, x_var: np.ndarray) -> np.ndarray:
    """The variance of h x on each antenna, summed over the bins: [rx, symbol]."""
    antennas, _, symbols, bins = h.shape
    by_bin, out = np.empty((antennas, symbols, bins), np.float32), np.empty((antennas, symbols))
    _spread(steps.Product(h, x_var, by_bin), by_bin.shape)
    for r, t in np.ndindex(out.shape):
        out[r, t] = total(by_bin[r, t])
    return out


@nonallocating
def total(row: np.ndarray) -> float:
    """The sum of a row of floats."""
    whole, sums = len(row) // WIDTH * WIDTH, splat(0)
    for n in range(0, whole, WIDTH):
        sums += load(row, n)
    result = across(sums)
    for n in range(whole, len(row)):
        result += row[n]
    return float(result)


@nonallocating
def add_multiple(row: np.ndarray, factor: complex, out: np.ndarray) -> None:
    """out += factor row"""
    whole = len(out) // PAIRS * PAIRS
    for n in range(0, whole, PAIRS):
        store(load(out, n) + rotate(load(row, n), factor.real, factor.imag), out, n)
    for n in range(whole, len(out)):
        out[n] += factor * row[n]


@nonallocating
def conjugate(row: np.ndarray, out: np.ndarray) -> None:
    """Over the length of `row`, which may be `out`."""
    for n in range(len(row)):
        out[n] = row[n].conjugate()


@kernel
def transform(
    rows: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    fft_plan: fft.FftPlan,
    is_inverse: bool,
    out: np.ndarray,
) -> None:
    """out = after DFT(before rows), unscaled, with zeros after each row. `out` may stop short.

    `rows` and `out` are [path, symbol, n], and the factors [symbol or 1, n]. The inverse takes the
    factors' conjugates, so it undoes the forward transform that has them the other way round.
    """
    scratch = np.empty((2, fft_plan.twiddles.size), np.complex64)
    first = scratch[0, : rows.shape[2]]
    for p, t in np.ndindex(rows.shape[:2]):
        if is_inverse:
            conjugate(rows[p, t], first)
        multiply(first if is_inverse else rows[p, t], before[t % len(before)], first)
        scratch[0, len(first) :] = 0
        multiply(scratch[fft.fft(scratch, fft_plan)], after[t % len(after)], out[p, t])
        if is_inverse:
            conjugate(out[p, t], out[p, t])
