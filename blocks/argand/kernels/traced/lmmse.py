"""What the detector kernels share, and the twin of `LinearDetector`."""

from argand.kernels.lanes import Complex, Lanes
from argand.kernels.tracing import Array
from argand.phy.detection.base import MIN_INFORMATION
from argand.waveform import Constellation

Constellations = tuple[Constellation, ...]


def normal_equations(
    y: Array, h: Array, antennas: int, streams: int
) -> tuple[list[list[Complex]], list[Complex]]:
    """The lower triangle of H^H H, and H^H y."""
    zero = y.complex(0).re.like(0)
    gram = [[Complex(zero, zero)] * (i + 1) for i in range(streams)]
    matched = [Complex(zero, zero)] * streams
    for antenna in range(antennas):  # outermost, so that few values are alive at once
        received, row = y.complex(antenna), [h.complex(antenna, s) for s in range(streams)]
        for i, own in enumerate(row):
            matched[i] = matched[i].plus_product(own.conj(), received)
            gram[i][i] = Complex(gram[i][i].re + own.re * own.re + own.im * own.im, zero)
            for j in range(i):
                gram[i][j] = gram[i][j].plus_product(own.conj(), row[j])
    return gram, matched


def pad_llrs(llr: Array, constellations: Constellations, zero: Lanes) -> None:
    for stream, own in enumerate(constellations):
        for bit in range(own.bits, max(other.bits for other in constellations)):
            llr.store(zero, stream, bit)


def _store_max_log(llr: Array, stream: int, own: Constellation, x: Complex, sinr: Lanes) -> None:
    slope = sinr * (4 * own.unit)
    for axis, folded in enumerate((x.re, x.im)):
        half = own.levels // 2
        for bit in range(axis, own.bits, 2):
            distance = folded
            for edge in (2 * n * own.unit for n in range(1, half)):
                distance += folded - folded.at_least(-edge).at_most(edge)
            llr.store(slope * distance, stream, bit)
            folded, half = half * own.unit - abs(folded), half // 2


def lmmse(
    antennas: int,
    constellations: Constellations,
    y: Array,
    h: Array,
    noise_var: Array,
    symbols: Array,
    error_var: Array,
    llr: Array,
) -> None:
    streams, noise = len(constellations), noise_var.real()
    lower, right = normal_equations(y, h, antennas, streams)

    # Eliminate below each pivot of H^H H + noise, noting the steps: they make up L^-1 of L D L^H.
    steps: list[list[Complex]] = [[] for _ in range(streams)]
    pivots: list[Lanes] = []
    for k, row in enumerate(lower):
        row[k] = Complex(row[k].re + noise, row[k].im)
    for k in range(streams):
        if k % 2 == 0:
            pivots.append(1 / (top := lower[k][k].re.at_least(noise)))
        if k % 2 == 0 and k + 1 < streams:  # the next pivot too, so that the divisions overlap
            side, bottom = lower[k + 1][k], lower[k + 1][k + 1].re
            area = top * bottom - side.re * side.re - side.im * side.im
            pivots.append(top / area.at_least(top * noise))
        for i in range(k + 1, streams):
            factor = lower[i][k].scaled(-pivots[k])
            for j in range(k + 1, i + 1):
                lower[i][j] = lower[i][j].plus_product(factor, lower[j][k].conj())
            right[i] = right[i].plus_product(factor, right[k])
            steps[i] = [a.plus_product(factor, b) for a, b in zip(steps[i], steps[k], strict=True)]
            steps[i].append(factor)

    # From here on, each step is taken for all streams before the next, so that they overlap.
    right = [value.scaled(pivot) for value, pivot in zip(right, pivots, strict=True)]
    estimates, posteriors = list(right), list(pivots)
    for i, row in enumerate(steps):
        for s, step in enumerate(row):
            estimates[s] = estimates[s].plus_product(step.conj(), right[i])
            posteriors[s] += (step.re * step.re + step.im * step.im) * pivots[i]
    errors = [value * noise for value in posteriors]
    gains = [(1 - error).at_least(MIN_INFORMATION * error) for error in errors]
    inverses = [(1 / gain, gain / error) for gain, error in zip(gains, errors, strict=True)]
    for s, (own, (unbias, sinr)) in enumerate(zip(constellations, inverses, strict=True)):
        estimate = estimates[s].scaled(unbias)
        symbols.store(estimate, s)
        error_var.store(errors[s] * unbias, s)
        _store_max_log(llr, s, own, estimate, sinr)
    pad_llrs(llr, constellations, noise.like(0))
