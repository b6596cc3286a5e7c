"""The twin of `PhaseTracker`, on soft decisions or on the pilots among the data.

Lanes run along the symbols, and a `part` is real or imaginary.
"""

from typing import NamedTuple

import numpy as np

from argand.kernels.cpu.algebra import convolve, ranked
from argand.kernels.cpu.arrays import Arrays
from argand.kernels.cpu.estimation.noise import add_scatter, mix_planes
from argand.kernels.lanes import WIDTH
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import across, at_least, load, log, splat, store, table
from argand.phy.estimation.design import PilotDesign
from argand.phy.estimation.phase import random_walks
from argand.waveform import FrameLayout


class WalkTables(NamedTuple):
    """`random_walks`, with last axes padded."""

    to_orders: np.ndarray  # [symbol, order]
    to_symbols: np.ndarray  # [order, symbol]
    walks: np.ndarray


def walk_tables(symbols: int) -> WalkTables:
    """For `smooth` over so many symbols."""
    cosines, walks = random_walks(symbols)
    return WalkTables(*(table(each, pad=True) for each in (cosines, cosines.T, walks)))


class PhaseTables(NamedTuple):
    """Last axes are padded."""

    bins: np.ndarray  # those that have pilots among the data
    rows: np.ndarray  # [symbol]; one where they do
    known: np.ndarray  # [one of `bins`, stream, part, symbol]
    in_time: np.ndarray  # [stream, order, symbol]
    walk: WalkTables


def phase_tables(layout: FrameLayout, design: PilotDesign) -> PhaseTables:
    """From the layout's tracking pilots, which may be none."""
    tracking = layout.tracking[:, layout.band]
    bins = np.flatnonzero(tracking.any(0))
    known = layout.known[..., layout.band][..., bins].transpose(2, 0, 1)
    return PhaseTables(
        bins=bins,
        rows=table(tracking.any(1), pad=True),
        known=table(np.stack([known.real, known.imag], 2), pad=True),
        in_time=table(design.in_time.mT, pad=True),
        walk=walk_tables(layout.symbols),
    )


@kernel
def smooth(values: np.ndarray, error_var: float, tables: WalkTables) -> None:
    """The twin of `PhaseTracker.smooth`, in place on [1, part, symbol]."""
    symbols, (steps, length) = len(tables.to_orders), tables.walks.shape
    spectrum, likelihood, total = np.empty((1, 2, length), np.float32), np.empty(steps), 0.0
    convolve(spectrum[0], values[:, :, :symbols], tables.to_orders, 0)
    for step in range(steps):
        cost = splat(0)
        for k in range(0, length, WIDTH):
            re, im = load(spectrum, 0, 0, k), load(spectrum, 0, 1, k)
            variance = load(tables.walks, step, k) + error_var
            cost += (re * re + im * im) / variance + log(variance)
        likelihood[step] = -across(cost)
    best = likelihood.max()
    for step in range(steps):
        likelihood[step] = np.exp(max(likelihood[step] - best, -40))
        total += likelihood[step]
    for k in range(0, length, WIDTH):
        gain = splat(0)
        for step in range(steps):
            walk = load(tables.walks, step, k)
            gain += likelihood[step] / total * walk / (walk + error_var)
        for part in range(2):
            store(load(spectrum, 0, part, k) * gain, spectrum, 0, part, k)
    convolve(values[0], spectrum[:, :, : len(tables.to_symbols)], tables.to_symbols, 0)


@nonallocating
def _solve(normal: np.ndarray, t: int, system: np.ndarray, out: np.ndarray) -> None:
    """Regress the residual on the signals, for one vector of symbols.

    Args:
        normal: [stream, stream + 1, part, symbol]; each signal's inner product with every signal,
            and then with the residual.
        out: [stream + 1, (re, im, variance), symbol]; gets each stream's change, then a shared one.
    """
    streams = len(system)
    information, re, im = splat(0.5), splat(0), splat(0)
    for s in range(streams):
        for u in range(streams + 1):
            p, q = load(normal, s, u, 0, t), load(normal, s, u, 1, t)
            store(p + 0.5 * (s == u), system, s, u, 0)
            store(q, system, s, u, 1)
            if u < streams:
                information += p
            else:
                re, im = re + p, im + q
    information = at_least(information, 0.5)
    for k, value in enumerate((re, im, splat(1))):
        store(value / information, out, streams, k, t)
    for k in range(streams):  # Gauss and Jordan's inversion in place
        pivot = 1 / at_least(load(system, k, k, 0), 0.5)
        store(splat(1), system, k, k, 0)
        store(splat(0), system, k, k, 1)
        for u in range(streams + 1):
            for part in range(2):
                store(load(system, k, u, part) * pivot, system, k, u, part)
        for s in range(streams):
            a, b = load(system, s, k, 0), load(system, s, k, 1)
            for u in range(streams + 1 if s != k else 0):
                c, d, kept = load(system, k, u, 0), load(system, k, u, 1), u != k
                store(load(system, s, u, 0) * (1.0 * kept) - a * c + b * d, system, s, u, 0)
                store(load(system, s, u, 1) * (1.0 * kept) - a * d - b * c, system, s, u, 1)
    for s in range(streams):
        store(load(system, s, streams, 0), out, s, 0, t)
        store(load(system, s, streams, 1), out, s, 1, t)
        store(at_least(load(system, s, s, 0), 1e-9), out, s, 2, t)


@kernel
def _track(normal: np.ndarray, tables: PhaseTables, phase: np.ndarray) -> None:
    """Rotate phase [stream, part, symbol] by what these equations, as `_solve` has them, show."""
    streams, symbols, length = len(phase), len(tables.walk.to_orders), len(tables.rows)
    moved = np.empty((streams + 1, 3, length), np.float32)
    system = np.empty((streams, streams + 1, 2, WIDTH), np.float32)
    for t in range(0, length, WIDTH):
        _solve(normal, t, system, moved)
    shared = moved[streams]
    smooth(moved[streams:, :2], ranked(shared[2, :symbols], symbols // 2 + 1), tables.walk)
    for s in range(streams):
        for t in range(symbols):
            moved[s, 0, t] -= shared[0, t]
            moved[s, 1, t] -= shared[1, t]
        smooth(moved[s : s + 1, :2], ranked(moved[s, 2, :symbols], (symbols + 1) // 2), tables.walk)
        for t in range(symbols):
            rotation = complex(1 + shared[0, t] + moved[s, 0, t], shared[1, t] + moved[s, 1, t])
            rotation *= complex(phase[s, 0, t], phase[s, 1, t])
            rotation *= 1 / np.sqrt(rotation.real**2 + rotation.imag**2 + 1e-30)
            phase[s, 0, t], phase[s, 1, t] = rotation.real, rotation.imag


@kernel
def follow_decisions(frames: np.ndarray, work: Arrays, tables: PhaseTables) -> None:
    """Update `phase` from `phase_sums`, and clear those."""
    _, symbols, streams, _, _ = work.phase_sums.shape
    normal = np.zeros((streams, streams + 1, 2, len(tables.rows)), np.float32)
    for f in frames:
        for t in range(symbols):
            sums = work.phase_sums[f, t]
            for s in range(streams):
                for u in range(s + 1):
                    normal[s, u, 0, t] = normal[u, s, 0, t] = across(load(sums, s, u))
                    normal[s, u, 1, t] = across(load(sums, u, s)) if u < s else 0
                    normal[u, s, 1, t] = -normal[s, u, 1, t]
            for s in range(streams):  # the residual is y less all signals
                for part in range(2):
                    left = across(load(sums, s, streams + part))
                    for u in range(streams):
                        left -= normal[s, u, part, t]
                    normal[s, streams, part, t] = left
        work.phase_sums[f] = 0
        _track(normal, tables, work.phase[f])


@nonallocating
def _signals(
    f: int, work: Arrays, tables: PhaseTables, seen: np.ndarray, weight: np.ndarray
) -> None:
    """Fill each stream's h x in `seen` and take it from y, which is last there; and weigh each."""
    parts, errors = work.parts[f], work.errors[f]
    _, streams, antennas, _, _ = parts.shape
    for n, at in enumerate(tables.bins):
        for t in range(0, len(tables.rows), WIDTH):
            noise_var = splat(1)
            for s in range(streams):
                for v in range(len(errors)):
                    shape = load(tables.in_time, s, v, t)
                    noise_var += shape * shape * errors[v, s, at]
                c, d = load(tables.known, n, s, 0, t), load(tables.known, n, s, 1, t)
                for r in range(antennas):
                    a = b = splat(0)
                    for v in range(work.orders[0]):
                        shape = load(tables.in_time, s, v, t)
                        a, b = a + shape * parts[v, s, r, 0, at], b + shape * parts[v, s, r, 1, at]
                    for part, value in enumerate((a * c - b * d, a * d + b * c)):
                        store(value, seen, n, s, r, part, t)
                        left = load(seen, n, streams, r, part, t) - value
                        store(left, seen, n, streams, r, part, t)
            store(load(tables.rows, t) / noise_var, weight, n, t)


@nonallocating
def _correlate(seen: np.ndarray, normal: np.ndarray) -> None:
    """[bin, stream + 1, rx, part, symbol] -> the equations that `_solve` takes."""
    for s in range(len(normal)):
        for u in range(len(normal) + 1):
            for t in range(0, normal.shape[3], WIDTH):
                p = q = splat(0)
                for n in range(len(seen)):
                    for r in range(seen.shape[2]):
                        a, b = load(seen, n, s, r, 0, t), load(seen, n, s, r, 1, t)
                        c, d = load(seen, n, u, r, 0, t), load(seen, n, u, r, 1, t)
                        p, q = p + a * c + b * d, q + a * d - b * c
                store(p, normal, s, u, 0, t)
                store(q, normal, s, u, 1, t)


@kernel
def follow_pilots(
    y: np.ndarray, f: int, work: Arrays, tables: PhaseTables, scatter: np.ndarray
) -> float:
    """Set frame f's `phase` from its grid y, and add the whitened misfit to `scatter`.

    Returns how many elements that has added.
    """
    _, _, streams, antennas, _, _ = work.parts.shape
    bins, length, phase = len(tables.bins), len(tables.rows), work.phase[f]
    seen = np.zeros((bins, streams + 1, antennas, 2, length), np.float32)
    for n, at in enumerate(tables.bins):
        for r in range(antennas):
            for t in range(y.shape[1]):
                seen[n, streams, r, 0, t] = work.scale[f] * y[r, t, at].real
                seen[n, streams, r, 1, t] = work.scale[f] * y[r, t, at].imag
        mix_planes(work.whiten[f], seen[n, streams:], seen[n, streams:])
    weight = np.empty((bins, length), np.float32)
    _signals(f, work, tables, seen, weight)
    normal = np.empty((streams, streams + 1, 2, length), np.float32)
    _correlate(seen, normal)
    _track(normal, tables, phase)

    misfit = np.empty((bins, antennas, 2, length), np.float32)
    for n in range(bins):
        for r in range(antennas):
            for t in range(0, length, WIDTH):
                re, im = load(seen, n, streams, r, 0, t), load(seen, n, streams, r, 1, t)
                for s in range(streams):
                    a, b = load(seen, n, s, r, 0, t), load(seen, n, s, r, 1, t)
                    c, d = load(phase, s, 0, t) - 1, load(phase, s, 1, t)
                    re, im = re - a * c + b * d, im - a * d - b * c
                store(re, misfit, n, r, 0, t)
                store(im, misfit, n, r, 1, t)
    add_scatter(misfit, weight, 1.0, scatter)
    return float(tables.rows.sum() * bins)
