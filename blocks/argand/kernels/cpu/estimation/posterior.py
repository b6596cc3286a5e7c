"""The twin of `PilotRegression.fit`. Each lane solves one group of one tile of one frame.

With g the echoes at each delay, z = A g + noise, and g has the spectrum s as its variances. One
Cholesky elimination of I + A diag(s) A^H gives the mean of g. It also gives the error variance at a
few bins, which stand in for the rest, as rows that are appended to A.

A lone frame has too few problems to fill a vector. Each then gets several lanes, which share out
the columns of A, and add up their parts of A diag(s) A^H.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from argand.kernels.lanes import WIDTH
from argand.kernels.pilot_maps import RIDGE, pattern_maps
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import at_least, load, splat, sqrt, store, swapped, zeros
from argand.phy.estimation.design import PilotDesign, PilotPattern

_MOST_SHARES = 8
_HALF, _QUARTER, _EIGHTH = WIDTH // 2, WIDTH // 4, WIDTH // 8


class PosteriorTables(NamedTuple):
    """Problems run over frames, tiles and groups, and follow each other through the lanes.

    Attributes:
        rows: [table, mode and then member * knot, member * delay, part, lane]; A, and the knots.
        table_of: [vector of problems]; which table each has. It repeats after its end.
        pilot_scale: [group]; what A A^H lacks.
        members: [group, member, (stream, order)].
        shares: how many lanes each problem has. The lanes of one share lie together.
    """

    rows: np.ndarray
    table_of: np.ndarray
    pilot_scale: np.ndarray
    members: np.ndarray
    modes: int
    delays: int
    shares: int


@lru_cache(256)
def _rows(pattern: PilotPattern) -> np.ndarray:
    rows = pattern_maps(pattern).echo_rows.astype(np.complex64)
    return rows.view(np.float32).reshape(*rows.shape, 2)


def posterior_tables(design: PilotDesign, is_single: bool) -> PosteriorTables:
    """Vectors of problems that have the same patterns share a table.

    Args:
        is_single: frames will be fitted one at a time.
    """
    problems = [pattern for row in design.patterns for pattern in row]
    members = np.stack(np.divmod(design.groups, design.orders), -1)
    facts = design.pilot_scale, members, len(problems[0].gain), len(design.tiling.tile.delays)
    shares = min(WIDTH >> (len(problems) - 1).bit_length(), _MOST_SHARES)
    if is_single and shares > 1:
        return PosteriorTables(_shared_rows(problems, shares), np.zeros(1, int), *facts, shares)
    problems *= WIDTH // math.gcd(len(problems), WIDTH)
    tables: dict[tuple[PilotPattern, ...], int] = {}
    table_of = [
        tables.setdefault(tuple(problems[first : first + WIDTH]), len(tables))
        for first in range(0, len(problems), WIDTH)
    ]
    rows = zeros(np.float32, len(tables), *_rows(problems[0]).shape, WIDTH)
    for lanes, out in zip(tables, rows, strict=True):
        np.stack([*map(_rows, lanes)], -1, out)
    return PosteriorTables(rows, np.array(table_of), *facts, 1)


def _shared_rows(problems: list[PilotPattern], shares: int) -> np.ndarray:
    """One table, in which each share has a run of the columns. The last run ends in zeros."""
    known, columns, _ = _rows(problems[0]).shape
    run = -(-columns // shares)
    whole = np.zeros((WIDTH // shares, known, shares * run, 2), np.float32)
    whole[: len(problems), :, :columns] = [*map(_rows, problems)]
    rows = zeros(np.float32, 1, known, run, 2, WIDTH)
    rows[0] = (
        whole.reshape(-1, known, shares, run, 2).transpose(1, 3, 4, 2, 0).reshape(rows.shape[1:])
    )
    return rows


@nonallocating
def _total(part: Any, shares: int) -> Any:
    """The sum of each problem's lanes, in all of them."""
    if shares > 1:
        part += swapped(part, _HALF)
    if shares > 2:
        part += swapped(part, _QUARTER)
    if shares > 4:
        part += swapped(part, _EIGHTH)
    return part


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
    scaled: np.ndarray, lower: np.ndarray, pivots: np.ndarray, variance: np.ndarray, shares: int
) -> None:
    """Factor by columns. Rows of `lower` past those of `scaled` come in as right-hand sides."""
    (known, columns, _, _), (rows, modes, _, _) = scaled.shape, lower.shape
    noise = splat(1)
    for j in range(modes):
        noise += RIDGE * _total(_products(scaled, j, j, j, columns)[0], shares)
        for i in range(j, known, 2):
            k = min(i + 1, known - 1)
            for n, value in enumerate(_products(scaled, i, k, j, columns)):
                store(_total(value, shares), lower, k if n > 1 else i, j, n % 2)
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
        whole = _total(_products(scaled, i, i, i, columns)[0], shares)
        left = whole - _products(lower, i, i, i, modes)[0]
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
    tables: PosteriorTables,
    echoes: np.ndarray,
    variance: np.ndarray,
) -> None:
    """The posterior mean of the echoes, and the channel's error variance at the knots.

    Args:
        z: [problem, rx, part, mode].
        spectra: [frame * tile, stream, order, delay].
        echoes: gets [frame * tile, order, stream, rx, part, delay].
        variance: gets [frame * tile, order, stream, knot].
    """
    problems, antennas, _, _ = z.shape
    groups, members, _ = tables.members.shape
    _, known, columns, _, _ = tables.rows.shape
    modes, knots, delays = tables.modes, variance.shape[3], tables.delays
    apart = WIDTH // tables.shares  # the lanes of one problem
    scaled = np.empty((known, columns, 2, WIDTH), np.float32)
    lower = np.empty((known + antennas, modes, 2, WIDTH), np.float32)
    roots = np.zeros((columns, WIDTH), np.float32)
    pivots = np.empty((modes, WIDTH), np.float32)
    left = np.empty((known - modes, WIDTH), np.float32)
    mean = np.empty((antennas, 2, columns, WIDTH), np.float32)
    for first in range(0, problems, WIDTH):
        for lane in range(WIDTH):
            share, p = lane // apart, min(first + lane % apart, problems - 1)
            tile, group = divmod(p, groups)
            scale = np.float32(tables.pilot_scale[group])
            for m in range(members):
                spectrum = spectra[tile, tables.members[group, m, 0], tables.members[group, m, 1]]
                skipped = m * delays - share * columns
                for d in range(max(0, -skipped), min(delays, columns - skipped)):
                    roots[skipped + d, lane] = scale * spectrum[d]
            for r in range(antennas):
                for j in range(modes):
                    lower[known + r, j, 0, lane] = z[p, r, 0, j]
                    lower[known + r, j, 1, lane] = -z[p, r, 1, j]
        rows = tables.rows[tables.table_of[first // WIDTH % len(tables.table_of)]]
        for n in range(columns):
            store(sqrt(load(roots, n)), roots, n)
        for i in range(known):
            for n in range(columns):
                store(load(rows, i, n, 0) * load(roots, n), scaled, i, n, 0)
                store(load(rows, i, n, 1) * load(roots, n), scaled, i, n, 1)
        _eliminate(scaled, lower, pivots, left, tables.shares)

        for r in range(antennas):
            _back_substitute(lower, pivots, known + r)  # the row is now conj(solution)
            for n in range(columns):
                a = b = c = d = splat(0)
                for j in range(modes):
                    re, im = load(lower, known + r, j, 0), load(lower, known + r, j, 1)
                    u, w = load(scaled, j, n, 0), load(scaled, j, n, 1)
                    a, b, c, d = a + re * u, b + im * w, c + re * w, d + im * u
                store((a - b) * load(roots, n), mean, r, 0, n)
                store(-(c + d) * load(roots, n), mean, r, 1, n)
        for lane in range(min(WIDTH, problems - first)):
            tile, group = divmod(first + lane, groups)
            unscale = np.float32(tables.pilot_scale[group] ** -0.5)
            for m in range(members):
                s, v = tables.members[group, m, 0], tables.members[group, m, 1]
                for k in range(knots):
                    variance[tile, v, s, k] = left[m * knots + k, lane] * unscale * unscale
                for r in range(antennas):
                    for part in range(2):
                        source, target = mean[r, part], echoes[tile, v, s, r, part]
                        for share in range(tables.shares):
                            skipped, its = m * delays - share * columns, lane + share * apart
                            for d in range(max(0, -skipped), min(delays, columns - skipped)):
                                target[d] = source[skipped + d, its] * unscale
