"""The twins of `argand.phy.detection.soft_bits`, for one axis of one stream."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from argand.kernels.lanes import Complex, Lanes, total
from argand.kernels.traced.site import Site
from argand.waveform.constellation import MODULATIONS, Constellation, gray_signs


def constellations(site: Site, work: Any, stream: Any) -> Iterator[Constellation]:
    """Branch on a stream's constellation. All are compiled, so that a new format needs none."""
    return map(Constellation, site.switch(work.bits[stream], MODULATIONS.values()))


def amplitude_moments(site: Site, llrs: list[Lanes]) -> tuple[Lanes, Lanes]:
    """Mean and variance, in units, of an amplitude whose bits have these LLRs."""
    if not llrs:
        return site.constant(0), site.constant(0)
    signs = [1 - 2 / (1 + llr.exp()) for llr in llrs]  # tanh(llr / 2)
    mean, square = signs[-1], site.constant(1)
    for depth, sign in enumerate(reversed(signs[:-1]), 1):
        mean, square = sign * (2**depth - mean), 4**depth - 2 ** (depth + 1) * mean + square
    return mean, (square - mean * mean).at_least(0)


def soft_symbol(
    site: Site, constellation: Constellation, llrs: list[Lanes]
) -> tuple[Complex, Lanes]:
    """Mean and variance of a symbol whose bits have these LLRs."""
    (re, re_var), (im, im_var) = (amplitude_moments(site, llrs[axis::2]) for axis in (0, 1))
    return Complex(re, im).scaled(constellation.unit), (re_var + im_var) * constellation.unit**2


def max_log_llrs(constellation: Constellation, symbol: Complex, sinr: Lanes) -> list[Lanes]:
    """Of each bit, for an unbiased symbol and no prior."""
    unit, llrs = constellation.unit, {}
    slope = sinr * (4 * unit)
    for axis, folded in enumerate((symbol.re, symbol.im)):
        half = 2 ** constellation.axis_bits[axis] // 2
        for bit in range(axis, constellation.bits, 2):
            distance = folded
            for edge in (2 * n * unit for n in range(1, half)):
                distance += folded - folded.at_least(-edge).at_most(edge)
            llrs[bit] = slope * distance
            folded, half = half * unit - abs(folded), half // 2
    return [llrs[bit] for bit in range(constellation.bits)]


class Levels:
    """One axis's amplitudes, weighed by its bits' priors and by a Gaussian observation."""

    def __init__(self, priors: list[Lanes], centre: Lanes, precision: Lanes) -> None:
        self._priors = priors
        self._signs = gray_signs(len(priors)).tolist()
        self._values = range(1 - len(self._signs), len(self._signs), 2)
        curve, self._logs = precision * -0.5, []
        for value, signs in zip(self._values, self._signs, strict=True):
            # Only differences count, so a prior need be added only where its bit is zero.
            prior = sum(llr for llr, sign in zip(priors, signs, strict=True) if sign > 0)
            self._logs.append(curve * (centre - value) * (centre - value) + prior)

    def moments(self) -> tuple[Lanes, Lanes]:
        """The amplitude's mean and variance."""
        pairs = list(zip(self._weights(), self._values, strict=True))
        scale = 1 / total(weight for weight, _ in pairs)
        mean = total(weight * value for weight, value in pairs) * scale
        return mean, total(w * ((mean - value) * (mean - value)) for w, value in pairs) * scale

    def llrs(self) -> Iterator[Lanes]:
        """Exact, and without each bit's own prior."""
        pairs = list(zip(self._weights(), self._signs, strict=True))
        for bit, prior in enumerate(self._priors):
            zero, one = (total(w for w, signs in pairs if signs[bit] == side) for side in (1, -1))
            yield (zero / one).log() - prior

    def _weights(self) -> list[Lanes]:
        best = reduce(Lanes.at_least, self._logs)
        return [(log - best).exp() for log in self._logs]
