"""The twin of `PilotRegression.fit`. Each lane solves one group of one tile of one frame.

With g the echoes at each delay, z = A g + noise, and g has the spectrum s as its variances. One
Cholesky elimination of I + A diag(s) A^H gives the mean of g. It also gives the error variance at a
few bins, which stand in for the rest, as rows that are appended to A.
"""

import math
from typing import NamedTuple

import numpy as np

from argand.kernels.cpu.estimation.pilots import mode_basis
from argand.kernels.lanes import WIDTH
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import at_least, load, splat, sqrt, store, table
from argand.phy.estimation.regression import PilotRegression

KNOTS = np.array([0, 0.03, 0.1, 0.3, 0.7, 0.9, 0.97, 1])  # across a tile; errors rise at its ends
_RIDGE = 4e-7  # of the trace; at a quarter of this, rounding starts to break flat channels


class PosteriorTables(NamedTuple):
    rows: np.ndarray  # [chunk, mode and then member * knot, member * delay, part, lane]
    grouped: np.ndarray  # [group, member, (stream, order)]
    modes: int


def knot_bins(regression: PilotRegression) -> np.ndarray:
    return (KNOTS * (len(regression.basis.shapes) - 1)).round().astype(int)


def posterior_tables(regression: PilotRegression) -> PosteriorTables:
    basis, own = regression.basis, np.eye(regression.grouped.shape[1])
    echoes = basis.echoes.numpy()
    seen = (
        mode_basis(regression).conj().swapaxes(-1, -2)
        @ regression.gram.numpy()
        @ np.kron(own, echoes)
    )
    seen = seen.reshape(-1, *seen.shape[2:])
    knots = np.kron(own, basis.shapes.numpy()[knot_bins(regression)] @ echoes)
    rows = np.concatenate([seen, np.broadcast_to(knots, (len(seen), *knots.shape))], 1)
    # Problems follow each other through the lanes, so the table repeats only after this many.
    rows = rows[np.arange(math.lcm(len(rows), WIDTH)) % len(rows)].astype(np.complex64)
    rows = np.stack([rows.real, rows.imag], -1).reshape(-1, WIDTH, *rows.shape[1:], 2)
    grouped = np.stack(np.divmod(regression.grouped.numpy(), regression.orders), -1)
    return PosteriorTables(table(np.moveaxis(rows, 1, -1)), grouped, seen.shape[1])


@nonallocating
def _products(rows: np.ndarray, i: int, k: int, j: int, count: int) -> tuple:
    """Rows i and k times the conjugate of row j, summed over `count` columns: four parts."""
    a = b = c = d = e = f = g = h = splat(0)
    for n in range(count):
        re, im = load(rows, j, n, 0), load(rows, j, n, 1)
        p, q, r, s = (
            load(rows, i, n, 0),
            load(rows, i, n, 1),
            load(rows, k, n, 0),
            load(rows, k, n, 1),
        )
        a, b, c, d = a + p * re, b + q * im, c + q * re, d + p * im
        e, f, g, h = e + r * re, f + s * im, g + s * re, h + r * im
    return a + b, c - d, e + f, g - h


@nonallocating
def _eliminate(
    scaled: np.ndarray, lower: np.ndarray, pivots: np.ndarray, variance: np.ndarray
) -> None:
    """Factor by columns. Rows of `lower` past those of `scaled` come in as right-hand sides."""
    (known, columns, _, _), (rows, modes, _, _) = scaled.shape, lower.shape
    noise = splat(1)
    for j in range(modes):
        noise += _RIDGE * _products(scaled, j, j, j, columns)[0]
        for i in range(j, known, 2):
            k = min(i + 1, known - 1)
            for n, value in enumerate(_products(scaled, i, k, j, columns)):
                store(value, lower, k if n > 1 else i, j, n % 2)
    for j in range(modes):
        pivot = load(lower, j, j, 0) + noise - _products(lower, j, j, j, j)[0]
        pivot = 1 / sqrt(at_least(pivot, 1))
        store(pivot, pivots, j)
        for i in range(j + 1, rows, 2):
            k = min(i + 1, rows - 1)
            a, b, c, d = _products(lower, i, k, j, j)
            a, b = load(lower, i, j, 0) - a, load(lower, i, j, 1) - b
            c, d = load(lower, k, j, 0) - c, load(lower, k, j, 1) - d
            for n, value in enumerate((a, b, c, d)):
                store(value * pivot, lower, k if n > 1 else i, j, n % 2)
    for i in range(modes, known):
        left = _products(scaled, i, i, i, columns)[0] - _products(lower, i, i, i, modes)[0]
        store(at_least(left, 0) / noise, variance, i - modes)


@nonallocating
def _back_substitute(lower: np.ndarray, pivots: np.ndarray, row: int) -> None:
    for j in range(len(pivots) - 1, -1, -1):
        re, im = load(lower, row, j, 0) * load(pivots, j), load(lower, row, j, 1) * load(pivots, j)
        store(re, lower, row, j, 0)
        store(im, lower, row, j, 1)
        for k in range(j):
            a, b = load(lower, j, k, 0), load(lower, j, k, 1)
            store(load(lower, row, k, 0) - re * a + im * b, lower, row, k, 0)
            store(load(lower, row, k, 1) - re * b - im * a, lower, row, k, 1)


@kernel
def fit_echoes(
    z: np.ndarray,
    spectra: np.ndarray,
    own: PosteriorTables,
    echoes: np.ndarray,
    variance: np.ndarray,
) -> None:
    """
    Args:
        z: [problem, rx, part, mode], where problems run over frames, tiles and groups.
        spectra: [frame * tile, stream, order, delay].
        echoes: gets [problem, member, rx, part, delay].
        variance: gets [problem, member * knot].
    """
    (problems, antennas, _, _), (groups, members, _) = z.shape, own.grouped.shape
    (_, known, columns, _, _), modes = own.rows.shape, own.modes
    delays = columns // members
    scaled = np.empty((known, columns, 2, WIDTH), np.float32)
    lower = np.empty((known + antennas, modes, 2, WIDTH), np.float32)
    roots, pivots = np.empty((columns, WIDTH), np.float32), np.empty((modes, WIDTH), np.float32)
    left, mean = np.empty((known - modes, WIDTH), np.float32), np.empty((2, WIDTH), np.float32)
    for first in range(0, problems, WIDTH):
        for lane in range(WIDTH):
            p = min(first + lane, problems - 1)
            for m in range(members):
                s, v = own.grouped[p % groups, m, 0], own.grouped[p % groups, m, 1]
                for d in range(delays):
                    roots[m * delays + d, lane] = spectra[p // groups, s, v, d]
            for r in range(antennas):
                for j in range(modes):
                    lower[known + r, j, 0, lane], lower[known + r, j, 1, lane] = (
                        z[p, r, 0, j],
                        -z[p, r, 1, j],
                    )
        rows = own.rows[first // WIDTH % len(own.rows)]
        for n in range(columns):
            store(sqrt(load(roots, n)), roots, n)
        for i in range(known):
            for n in range(columns):
                store(load(rows, i, n, 0) * load(roots, n), scaled, i, n, 0)
                store(load(rows, i, n, 1) * load(roots, n), scaled, i, n, 1)
        _eliminate(scaled, lower, pivots, left)

        lanes = min(WIDTH, problems - first)
        for lane in range(lanes):
            for k in range(len(left)):
                variance[first + lane, k] = left[k, lane]
        for r in range(antennas):
            _back_substitute(lower, pivots, known + r)  # the row is now conj(solution)
            for n in range(columns):
                a = b = c = d = splat(0)
                for j in range(modes):
                    re, im = load(lower, known + r, j, 0), load(lower, known + r, j, 1)
                    u, w = load(scaled, j, n, 0), load(scaled, j, n, 1)
                    a, b, c, d = a + re * u, b + im * w, c + re * w, d + im * u
                store((a - b) * load(roots, n), mean, 0)
                store(-(c + d) * load(roots, n), mean, 1)
                m, at = divmod(n, delays)
                for lane in range(lanes):
                    echoes[first + lane, m, r, 0, at] = mean[0, lane]
                    echoes[first + lane, m, r, 1, at] = mean[1, lane]
