"""The twin of `PhaseTracker` on the pilots among the data, and of the noise measured there."""

from typing import NamedTuple

import numpy as np

from argand.kernels.algebra import noise_covariance, ranked, whitener
from argand.kernels.target import kernel
from argand.phy.fitting import Fitter


class TrackingTables(NamedTuple):
    bins: np.ndarray
    rows: np.ndarray
    known: np.ndarray  # [stream, symbol, tracking bin]
    cosines: np.ndarray
    walks: np.ndarray


def tracking_tables(fitter: Fitter) -> TrackingTables:
    bins, tracker = fitter.tracking_bins, fitter.tracker
    tables = (
        bins,
        fitter.tracking_rows,
        fitter.known[..., bins],
        tracker.cosines.real,
        tracker.walks,
    )
    return TrackingTables(*(np.ascontiguousarray(own) for own in tables))


@kernel
def _smooth(values: np.ndarray, error_var: float, own: TrackingTables) -> None:
    """The twin of `PhaseTracker._smooth`, in place."""
    (steps, size), spectrum = own.walks.shape, np.zeros(len(values), np.complex128)
    for t in range(size):
        for k in range(size):
            spectrum[k] += complex(
                values[t].real * own.cosines[t, k], values[t].imag * own.cosines[t, k]
            )
        values[t] = 0
    likelihood, best, total = np.zeros(steps), -np.inf, 0.0
    for step in range(steps):
        product = 1.0
        for k in range(size):
            variance = own.walks[step, k] + error_var
            likelihood[step] -= (spectrum[k].real ** 2 + spectrum[k].imag ** 2) / variance
            product *= variance
            if k % 8 == 7 or k == size - 1:  # one logarithm serves several
                likelihood[step], product = likelihood[step] - np.log(product), 1.0
        best = max(best, likelihood[step])
    for step in range(steps):
        likelihood[step] = np.exp(likelihood[step] - best)
        total += likelihood[step]
    for k in range(size):
        gain = 0.0
        for step in range(steps):
            gain += likelihood[step] * own.walks[step, k] / (own.walks[step, k] + error_var)
        kept = spectrum[k] * (gain / total)
        for t in range(size):
            values[t] += complex(kept.real * own.cosines[t, k], kept.imag * own.cosines[t, k])


@kernel
def track_phase(
    signal: np.ndarray, y: np.ndarray, whiten: np.ndarray, own: TrackingTables, phase: np.ndarray
) -> None:
    """signal: [symbol, bin, rx, stream], h x. y: [symbol, bin, rx]. phase: [stream, symbol]."""
    symbols, bins, antennas, streams = signal.shape
    moved = np.zeros((streams + 1, symbols), np.complex128)  # each stream's, and then the shared
    spread = np.zeros((streams + 1, symbols))
    gram, root, inverse = np.zeros((3, streams, streams), np.complex128)
    white, matched = np.zeros((2, streams), np.complex128)
    for t in range(symbols):
        for s in range(streams):
            matched[s] = 0
            for u in range(streams):
                gram[s, u] = 0.5 * (s == u)
        information = 0.5
        for b in range(bins):
            for r in range(antennas):
                received = together = 0j
                for q in range(r + 1):
                    received += whiten[r, q] * y[t, b, q]
                for s in range(streams):
                    white[s] = 0
                    for q in range(r + 1):
                        white[s] += whiten[r, q] * signal[t, b, q, s]
                    together += white[s]
                information += together.real**2 + together.imag**2
                for s in range(streams):
                    matched[s] += white[s].conjugate() * (received - together)
                    for u in range(s + 1):
                        gram[s, u] += white[s].conjugate() * white[u]
        whitener(gram, root, inverse)
        for k in range(streams):
            half = 0j
            for s in range(k + 1):
                half += inverse[k, s] * matched[s]
            for s in range(k + 1):
                moved[s, t] += inverse[k, s].conjugate() * half
                spread[s, t] += inverse[k, s].real ** 2 + inverse[k, s].imag ** 2
            moved[streams, t] += matched[k] * (1 / information)
        spread[streams, t] = information

    _smooth(moved[streams], 1 / ranked(spread[streams], (symbols + 1) // 2), own)
    for s in range(streams):
        for t in range(symbols):
            moved[s, t] -= moved[streams, t]
        _smooth(moved[s], ranked(spread[s], (symbols + 1) // 2), own)
        for t in range(symbols):
            turn = 1 + moved[streams, t] + moved[s, t]
            phase[s, t] = turn * (turn.real**2 + turn.imag**2 + 1e-30) ** -0.5


@kernel
def follow_pilots(
    y: np.ndarray,
    scale: float,
    parts: np.ndarray,
    errors: np.ndarray,
    in_time: np.ndarray,
    count: float,
    level: np.ndarray,
    own: TrackingTables,
    covariance: np.ndarray,
    phase: np.ndarray,
) -> None:
    """Fill `phase`, and add the misfit to `covariance`, which rests on `count` samples so far.

    parts [rx, stream, order, bin] and errors [stream, order, bin] are the channel and its variance.
    """
    (antennas, streams, orders, _), symbols, bins = parts.shape, y.shape[1], len(own.bins)
    signal = np.zeros((symbols, bins, antennas, streams), np.complex128)
    seen = np.zeros((symbols, bins, antennas), np.complex128)
    for t in range(symbols):
        for b, at in enumerate(own.bins):
            for r in range(antennas):
                seen[t, b, r] = scale * y[r, t, at]
                for s in range(streams):
                    h = 0j
                    for v in range(orders):
                        h += complex(
                            in_time[s, t, v] * parts[r, s, v, at].real,
                            in_time[s, t, v] * parts[r, s, v, at].imag,
                        )
                    signal[t, b, r, s] = h * own.known[s, t, b]
    root, whiten, scatter = np.zeros((3, antennas, antennas), np.complex128)
    whitener(covariance, root, whiten)
    track_phase(signal, seen, whiten, own, phase)

    for r in range(antennas):
        for q in range(r + 1):
            scatter[r, q] = covariance[r, q] * count
    for t in own.rows:
        for b, at in enumerate(own.bins):
            noise_var = 1.0
            for s in range(streams):
                for v in range(errors.shape[1]):
                    noise_var += in_time[s, t, v] ** 2 * errors[s, v, at]
            for r in range(antennas):
                for s in range(streams):
                    seen[t, b, r] -= signal[t, b, r, s] * phase[s, t]
                for q in range(r + 1):
                    scatter[r, q] += seen[t, b, r] * seen[t, b, q].conjugate() * (1 / noise_var)
    noise_covariance(scatter, count + len(own.rows) * bins, level, covariance)
