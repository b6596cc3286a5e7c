"""The twin of `PhaseTracker` on the pilots among the data, and of the noise measured there.

Lanes run along the symbols, and a `part` is real or imaginary.
"""

from typing import NamedTuple

import numpy as np

from argand.kernels.cpu.algebra import convolve, noise_covariance, ranked, whitener
from argand.kernels.cpu.estimation.pilots import add_scatter, mix_planes
from argand.kernels.lanes import WIDTH
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import across, at_least, load, log, splat, store, table
from argand.phy.estimation.fitting import ChannelFitter
from argand.phy.estimation.regression import PilotRegression


class TrackingTables(NamedTuple):
    bins: np.ndarray
    rows: np.ndarray  # [symbol]; one where the pilots lie among data
    known: np.ndarray  # [bin, stream, part, symbol]
    in_time: np.ndarray  # [stream, order, symbol]
    cosines: np.ndarray  # [(forth, back), symbol, symbol]
    walks: np.ndarray


def tracking_tables(fitter: ChannelFitter, regression: PilotRegression) -> TrackingTables:
    known = fitter.known[..., fitter.tracking_bins].permute(2, 0, 1).numpy()
    cosines = fitter.tracker.cosines.real.numpy()
    tables = (
        np.isin(range(len(cosines)), fitter.tracking_rows),
        np.stack([known.real, known.imag], 2),
        regression.in_time.mT,
        [cosines, cosines.T],
        fitter.tracker.walks,
    )
    return TrackingTables(fitter.tracking_bins.numpy(), *(table(own, pad=True) for own in tables))


@kernel
def _smooth(values: np.ndarray, error_var: float, own: TrackingTables) -> None:
    """The twin of `PhaseTracker._smooth`, in place on [1, part, symbol]."""
    symbols, (steps, room) = own.cosines.shape[1], own.walks.shape
    spectrum, likelihood, total = np.empty((1, 2, room), np.float32), np.empty(steps), 0.0
    convolve(spectrum[0], values[:, :, :symbols], own.cosines[0], 0)
    for step in range(steps):
        cost = splat(0)
        for k in range(0, room, WIDTH):
            re, im = load(spectrum, 0, 0, k), load(spectrum, 0, 1, k)
            variance = load(own.walks, step, k) + error_var
            cost += (re * re + im * im) / variance + log(variance)
        likelihood[step] = -across(cost)
    best = likelihood.max()
    for step in range(steps):
        likelihood[step] = np.exp(max(likelihood[step] - best, -40))
        total += likelihood[step]
    for k in range(0, room, WIDTH):
        gain = splat(0)
        for step in range(steps):
            walk = load(own.walks, step, k)
            gain += likelihood[step] / total * walk / (walk + error_var)
        for part in range(2):
            store(load(spectrum, 0, part, k) * gain, spectrum, 0, part, k)
    convolve(values[0], spectrum[:, :, :symbols], own.cosines[1], 0)


@nonallocating
def _solve(white: np.ndarray, t: int, system: np.ndarray, out: np.ndarray) -> None:
    """Regress the residual on the signals, which are `white` [bin, stream + 1, rx, part, symbol].

    out [stream + 1, (re, im, variance), symbol] gets each stream's turn, and then a shared one.
    """
    streams, information, re, im = len(system), splat(0.5), splat(0), splat(0)
    for s in range(streams):
        for u in range(streams + 1):
            p, q = splat(0.5 * (s == u)), splat(0)
            for n in range(len(white)):
                for r in range(white.shape[2]):
                    a, b = load(white, n, s, r, 0, t), load(white, n, s, r, 1, t)
                    c, d = load(white, n, u, r, 0, t), load(white, n, u, r, 1, t)
                    p, q = p + a * c + b * d, q + a * d - b * c
            store(p, system, s, u, 0)
            store(q, system, s, u, 1)
            if u < streams:
                information += p - 0.5 * (s == u)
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
def _track(white: np.ndarray, own: TrackingTables, phase: np.ndarray) -> np.ndarray:
    """Fill phase [stream, symbol]. Returns it less one, as [stream, part, symbol]."""
    (streams, symbols), room = phase.shape, len(own.rows)
    moved = np.empty((streams + 1, 3, room), np.float32)
    system = np.empty((streams, streams + 1, 2, WIDTH), np.float32)
    for t in range(0, room, WIDTH):
        _solve(white, t, system, moved)
    shared = moved[streams]
    _smooth(moved[streams:, :2], ranked(shared[2, :symbols], symbols // 2 + 1), own)
    for s in range(streams):
        for t in range(symbols):
            moved[s, 0, t] -= shared[0, t]
            moved[s, 1, t] -= shared[1, t]
        _smooth(moved[s : s + 1, :2], ranked(moved[s, 2, :symbols], (symbols + 1) // 2), own)
        for t in range(symbols):
            turn = complex(1 + shared[0, t] + moved[s, 0, t], shared[1, t] + moved[s, 1, t])
            turn *= 1 / np.sqrt(turn.real**2 + turn.imag**2 + 1e-30)
            phase[s, t], moved[s, 0, t], moved[s, 1, t] = turn, turn.real - 1, turn.imag
    return moved


@nonallocating
def _signals(
    parts: np.ndarray, errors: np.ndarray, own: TrackingTables, seen: np.ndarray, weight: np.ndarray
) -> None:
    """Fill each stream's h x in `seen` and take it from y, which is last there; and weigh each."""
    antennas, streams, orders, _ = parts.shape
    for n, at in enumerate(own.bins):
        for t in range(0, len(own.rows), WIDTH):
            noise_var = splat(1)
            for s in range(streams):
                for v in range(errors.shape[1]):
                    shape = load(own.in_time, s, v, t)
                    noise_var += shape * shape * errors[s, v, at]
                c, d = load(own.known, n, s, 0, t), load(own.known, n, s, 1, t)
                for r in range(antennas):
                    a = b = splat(0)
                    for v in range(orders):
                        shape, h = load(own.in_time, s, v, t), parts[r, s, v, at]
                        a, b = a + shape * h.real, b + shape * h.imag
                    for part, value in enumerate((a * c - b * d, a * d + b * c)):
                        store(value, seen, n, s, r, part, t)
                        left = load(seen, n, streams, r, part, t) - value
                        store(left, seen, n, streams, r, part, t)
            store(load(own.rows, t) / noise_var, weight, n, t)


@kernel
def follow_pilots(
    y: np.ndarray,
    scale: float,
    parts: np.ndarray,
    errors: np.ndarray,
    count: float,
    level: np.ndarray,
    own: TrackingTables,
    covariance: np.ndarray,
    phase: np.ndarray,
) -> None:
    """Fill `phase`, and add the misfit to `covariance`, which rests on `count` samples so far.

    parts [rx, stream, order, bin] and errors [stream, order, bin] are the channel and its variance.
    """
    (antennas, streams, _, _), bins, room = parts.shape, len(own.bins), len(own.rows)
    seen = np.zeros((bins, streams + 1, antennas, 2, room), np.float32)
    for n, at in enumerate(own.bins):
        for r in range(antennas):
            for t in range(y.shape[1]):
                seen[n, streams, r, 0, t] = scale * y[r, t, at].real
                seen[n, streams, r, 1, t] = scale * y[r, t, at].imag
    weight, white = np.empty((bins, room), np.float32), np.empty_like(seen)
    _signals(parts, errors, own, seen, weight)
    root, whiten, scatter = np.zeros((3, antennas, antennas), np.complex128)
    whitener(covariance, root, whiten)
    mix_planes(whiten, seen.reshape(-1, antennas, 2, room), white.reshape(-1, antennas, 2, room))
    moved = _track(white, own, phase)

    misfit = np.empty((bins, antennas, 2, room), np.float32)
    for n in range(bins):
        for r in range(antennas):
            for t in range(0, room, WIDTH):
                re, im = load(seen, n, streams, r, 0, t), load(seen, n, streams, r, 1, t)
                for s in range(streams):
                    a, b = load(seen, n, s, r, 0, t), load(seen, n, s, r, 1, t)
                    c, d = load(moved, s, 0, t), load(moved, s, 1, t)
                    re, im = re - a * c + b * d, im - a * d - b * c
                store(re, misfit, n, r, 0, t)
                store(im, misfit, n, r, 1, t)
    for r in range(antennas):
        for q in range(r + 1):
            scatter[r, q] = covariance[r, q] * count
    add_scatter(misfit, weight, 1.0, scatter)
    noise_covariance(scatter, count + own.rows.sum() * bins, level, covariance)
