"""The twins of `argand.phy.hardware.operations`, whose names and shapes their arrays have.

Each step has its own named tuple of arrays, with the outputs last. It says what the site's frame
and row count. No step reads an output that it has not first written, as a CPU may take a position
twice.
"""

from typing import Any, NamedTuple

from argand.kernels.lanes import Complex, Lanes
from argand.kernels.traced.site import Site
from argand.kernels.traced.soft_bits import constellations, soft_symbol
from argand.phy.hardware.converter import DOUBT_ROUNDING, HINGES, LEAST_ROUNDING
from argand.phy.hardware.transmitter import USUAL_AMPLITUDE

_LEAST_PIVOT = 1e-6  # of a matrix's own diagonal


class _Sum:
    """A complex number that outlasts a loop."""

    def __init__(self, site: Site, first: Complex | None = None) -> None:
        self._cell = site.local(2).planar
        if first:
            self._cell[:,] = first

    @property
    def value(self) -> Complex:
        return self._cell[:,]

    def add(self, a: Complex, b: Complex) -> None:
        self._cell[:,] = self.value.plus_product(a, b)


class Decide(NamedTuple):
    llr: Any
    coupling: Any
    bits: Any
    mean: Any
    variances: Any


def decide(site: Site, work: Any) -> None:
    """Frames are streams."""
    s = site.frame
    for constellation in constellations(site, work, s):
        llrs = [work.llr[s, bit, :] for bit in range(constellation.bits)]
        work.mean[s, :], variance = soft_symbol(site, constellation, llrs)
        work.variances[0, s, :] = variance
        work.variances[1, s, :] = variance / work.coupling[s, :].at_least(1)


class Product(NamedTuple):
    """The arrays of the three steps below."""

    left: Any
    right: Any
    out: Any


def mix(site: Site, work: Any) -> None:
    """Frames are antennas, and rows the values' middle axis."""
    mixed = _Sum(site)
    for q in site.range(work.left.size(1)):
        mixed.add(work.left[site.frame, q, :], work.right[q, site.row, :])
    work.out[site.frame, site.row, :] = mixed.value


def match(site: Site, work: Any) -> None:
    """Frames are streams, and rows symbols."""
    s, t, matched = site.frame, site.row, _Sum(site)
    for r in site.range(work.left.size(0)):
        matched.add(work.left[r, s, t, :].conj(), work.right[r, t, :])
    work.out[s, t, :] = matched.value


def spread(site: Site, work: Any) -> None:
    """Frames are antennas, and rows symbols."""
    r, t, variance = site.frame, site.row, site.local(1)
    for s in site.range(work.left.size(1)):
        variance[0, :] += work.left[r, s, t, :].power() * work.right[s, t, :]
    work.out[r, t, :] = variance[0, :]


class Square(NamedTuple):
    whiten: Any
    out: Any


def square(site: Site, work: Any) -> None:
    """W^H W. Frames and rows are both antennas."""
    entry = _Sum(site)
    for k in site.range(work.whiten.size(0)):
        entry.add(work.whiten[k, site.frame, :].conj(), work.whiten[k, site.row, :])
    work.out[site.frame, site.row, :] = entry.value


class Weigh(NamedTuple):
    precision: Any
    h: Any
    weighted_h: Any
    gain: Any


def weigh(site: Site, work: Any) -> None:
    """Frames are streams, and rows symbols."""
    s, t, gain = site.frame, site.row, _Sum(site)
    for r in site.range(work.h.size(0)):
        weighted = _Sum(site)
        for q in site.range(work.h.size(0)):
            weighted.add(work.precision[r, q, :], work.h[q, s, t, :])
        work.weighted_h[r, s, t, :] = weighted.value
        gain.add(work.h[r, s, t, :].conj(), weighted.value)
    work.gain[s, t, :] = gain.value.re


class Subtract(NamedTuple):
    y: Any
    h: Any
    x: Any
    out: Any


def subtract(site: Site, work: Any) -> None:
    """Frames are antennas, and rows symbols."""
    r, t = site.frame, site.row
    left = _Sum(site, work.y[r, t, :])
    for s in site.range(work.h.size(1)):
        left.add(-work.h[r, s, t, :], work.x[s, t, :])
    work.out[r, t, :] = left.value


class NormalEquations(NamedTuple):
    shapes: Any
    matched: Any
    gain: Any
    out: Any  # [path, term, term + 1, bin]


def normal_equations(site: Site, work: Any, terms: int) -> None:
    """Frames are paths. Each bin has its own sums."""
    p = site.frame
    sums = {(i, j): _Sum(site) for i in range(terms) for j in range(i, terms + 1)}
    for t in site.range(work.shapes.size(2)):
        shapes = [work.shapes[p, k, t, :] for k in range(terms)]
        sides = [*(shape.scaled(work.gain[p, t, :]) for shape in shapes), work.matched[p, t, :]]
        for (i, j), entry in sums.items():
            entry.add(shapes[i].conj(), sides[j])
    for (i, j), entry in sums.items():
        work.out[p, i, j, :] = entry.value
        if i < j < terms:
            work.out[p, j, i, :] = entry.value.conj()


class Scatter(NamedTuple):
    residual: Any
    h: Any
    x_var: Any
    is_data: Any
    out: Any


def scatter(site: Site, work: Any) -> None:
    """Frames and rows are both antennas."""
    r, q, noise, signal = site.frame, site.row, _Sum(site), _Sum(site)
    for t in site.range(work.h.size(2)):
        noise.add(work.residual[r, t, :].scaled(work.is_data[t, :]), work.residual[q, t, :].conj())
        for s in site.range(work.h.size(1)):
            first, second = work.h[r, s, t, :], work.h[q, s, t, :].conj()
            noise.add(first.scaled(work.x_var[s, t, :]), second)
            signal.add(first, second)
    work.out[0, r, q, :], work.out[1, r, q, :] = noise.value, signal.value


class Whiten(NamedTuple):
    covariances: Any
    scatter: Any
    samples: Any  # [bin]; how many `scatter` has
    products: Any  # scratch [candidate, rx, bin]: one row of the Cholesky factor
    out: Any  # it starts as zeros
    cost: Any


def whiten(site: Site, work: Any) -> None:
    """Frames are candidates. Gram and Schmidt's method makes W's rows orthonormal under C."""
    c, antennas, cost = site.frame, work.out.size(1), site.local(1)
    for r in site.range(antennas):
        pivot = site.local(1)
        pivot[0, :] = diagonal = work.covariances[c, r, r, :].re
        for j in site.range(r):
            along = _Sum(site)
            for q in site.range(antennas):
                along.add(work.covariances[c, r, q, :], work.out[c, j, q, :].conj())
            work.products[c, j, :] = along.value
            pivot[0, :] -= along.value.power()
        variance = pivot[0, :].at_least(_LEAST_PIVOT * diagonal)
        scale = 1 / variance.sqrt()
        for q in site.range(r):
            entry = _Sum(site)
            for j in site.range(r):
                entry.add(work.products[c, j, :], work.out[c, j, q, :])
            work.out[c, r, q, :] = entry.value.scaled(-scale)
        work.out[c, r, r, :] = Complex(scale, site.constant(0))
        misfit = _Sum(site)
        for i in site.range(antennas):
            for q in site.range(antennas):
                misfit.add(
                    work.out[c, r, i, :] * work.scatter[i, q, :], work.out[c, r, q, :].conj()
                )
        cost[0, :] += work.samples[:,] * variance.log() + misfit.value.re
    work.cost[c, :] = cost[0, :]


class LeastSquaresSums(NamedTuple):
    h: Any
    residual: Any
    x: Any
    x_var: Any
    out: Any  # [2, stream, rx, bin]; the sums over the symbols of h, and of its gradient
    energy: Any  # [stream, rx, bin]


def least_squares_sums(site: Site, work: Any) -> None:
    """Frames are streams, and rows antennas."""
    s, r, energy = site.frame, site.row, site.local(1)
    channel, gradient = site.local(2, 2).planar, _Sum(site)
    for t in site.range(work.h.size(2)):
        h, x, x_var = work.h[r, s, t, :], work.x[s, t, :], work.x_var[s, t, :]
        channel[0, :] += h
        channel[1, :] += h.scaled(x_var)
        gradient.add(work.residual[r, t, :], x.conj())
        energy[0, :] += x.power(x_var)
    work.out[0, s, r, :], work.out[1, s, r, :] = channel[0, :], gradient.value - channel[1, :]
    work.energy[s, r, :] = energy[0, :]


class Converter(NamedTuple):
    samples: Any
    level: Any
    doubt: Any
    out: Any


def converter_shapes(site: Site, work: Any) -> None:
    """Frames are antennas, and rows symbols."""
    r, t = site.frame, site.row
    sample, level = work.samples[r, t, :], work.level[r]
    rounding = (DOUBT_ROUNDING * work.doubt[r, t] + LEAST_ROUNDING * level) / 2

    def hinge(part: Lanes, knee: Lanes) -> Lanes:
        above, below = ((each * each + rounding).sqrt() for each in (part - knee, part + knee))
        return part / 2 + (above - below) / 4

    deviation = (level / 2).sqrt()
    for k, knee in enumerate(deviation * each for each in HINGES):
        work.out[r, k, t, :] = Complex(hinge(sample.re, knee), hinge(sample.im, knee))
    work.out[r, len(HINGES), t, :] = sample.conj().scaled(USUAL_AMPLITUDE)
