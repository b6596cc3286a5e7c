"""The twin of `LearnedEpDetector`, with its names. Stream s has amplitudes 2s and 2s + 1."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import torch

from argand.kernels.lanes import Complex, Lanes, dot, total
from argand.kernels.traced.equations import Equations
from argand.kernels.traced.site import Site
from argand.kernels.traced.soft_bits import Levels, amplitude_moments, constellations
from argand.phy.detection.base import MIN_INFORMATION, MIN_SHARPNESS
from argand.phy.detection.ep import MIN_SITE, LearnedEpDetector, SiteNetwork
from argand.waveform import Constellation

_AXES = (0, 1)


def pack_weights(detector: LearnedEpDetector) -> np.ndarray:
    """[pass, weight] float32, in the order in which `_network` reads them."""
    rows = []
    for network in detector.networks.children():
        assert isinstance(network, SiteNetwork)
        layers = [
            torch.view_as_real(network.mix.weight),
            torch.cat([network.gate.bias[:, None], network.gate.weight], 1),
            torch.view_as_real(network.shift.weight),
            torch.cat([network.controls.bias[:, None], network.controls.weight], 1),
        ]
        rows.append(torch.cat([layer.detach().flatten() for layer in layers]))
    return torch.stack(rows).numpy(force=True)


def _network(
    weights: Iterator[Lanes], offsets: list[Complex], facts: list[Lanes]
) -> tuple[Complex, list[Lanes]]:
    def complex_unit(inputs: list[Complex]) -> Complex:
        return dot(inputs, [Complex(next(weights), next(weights)) for _ in inputs])

    def real_unit(inputs: list[Lanes]) -> Lanes:
        return total((value * next(weights) for value in inputs), next(weights))

    hidden = [complex_unit(offsets) for _ in range(SiteNetwork.HIDDEN)]
    closeness = [1 / z.power(1) for z in hidden]
    gate = [real_unit(closeness + facts).at_least(0) for _ in hidden]
    shift = complex_unit([z.scaled(c * g) for z, c, g in zip(hidden, closeness, gate, strict=True)])
    return shift, [1 / (1 + (-real_unit(gate)).exp()) for _ in range(SiteNetwork.CONTROLS)]


def _solve(
    gram: list[list[Lanes]], site: list[Lanes], right: list[Lanes]
) -> tuple[list[Lanes], list[Lanes]]:
    """A^-1 right and the diagonal of A^-1, for A = gram + diag(site). gram is a lower triangle."""
    size, lower, right = len(site), [list(row) for row in gram], list(right)
    steps: list[list[Lanes]] = [[] for _ in site]
    pivots: list[Lanes] = []
    for k in range(size):
        pivots.append(1 / (lower[k][k].at_least(0) + site[k]))
        for i in range(k + 1, size):
            factor = -lower[i][k] * pivots[k]
            for j in range(k + 1, i + 1):
                lower[i][j] += factor * lower[j][k]
            right[i] += factor * right[k]
            steps[i] = [*(a + factor * b for a, b in zip(steps[i], steps[k], strict=True)), factor]
    right = [value * pivot for value, pivot in zip(right, pivots, strict=True)]
    solution, diagonal = list(right), list(pivots)
    for i in range(size):
        for j, step in enumerate(steps[i]):
            solution[j] += step * right[i]
            diagonal[j] += step * step * pivots[i]
    return solution, diagonal


def _real_equations(
    equations: Equations, units: list[Lanes]
) -> tuple[list[list[Lanes]], list[Lanes]]:
    """The twin of `real_normal_equations`; the Gram matrix is a lower triangle."""
    gram: list[list[Lanes]] = []
    matched: list[Lanes] = []
    for s, row in enumerate(equations.gram):
        row = [value.scaled(2 * units[s] * units[j]) for j, value in enumerate(row)]
        gram.append([part for z in row for part in (z.re, -z.im)])
        gram.append([part for z in row for part in (z.im, z.re)])
        both = equations.matched[s].scaled(2 * units[s])
        matched += [both.re, both.im]
    return gram, matched


class _Beliefs:
    """EP's state. Each attribute is [stream, axis], so that one piece of code serves all streams.

    Attributes:
        cavity, precision: what y and the other amplitudes' sites say of each amplitude.
        trusted: the precision that its soft bits get.
    """

    def __init__(self, site: Site, work: Any, streams: int) -> None:
        self._site, self._work, self._streams = site, work, streams
        self.cavity, self.precision, self.trusted = (site.local(streams, 2) for _ in range(3))
        self._site_precision, self._site_pull = (site.local(streams, 2) for _ in range(2))
        self._mean, self._variance = (site.local(streams, 2) for _ in range(2))
        self._last_mean, self._last_cavity = (site.local(streams, 2) for _ in range(2))
        self._has_bits = site.local(streams, 2)

    def priors(self, constellation: Constellation, s: Any, axis: int) -> list[Lanes]:
        """The LLRs of one amplitude's bits."""
        bits = range(axis, constellation.bits, 2)
        return [self._work.prior[self._site.frame, s, bit, :] for bit in bits]

    def flat(self, s: Any) -> Lanes:
        """The precision of a constellation's amplitudes."""
        return 2 * self._work.unit[s] * self._work.unit[s]

    def propagate(self, gram: list[list[Lanes]], matched: list[Lanes]) -> None:
        """Take one pass for each row of weights."""
        site, places = self._site, list(np.ndindex(self._streams, 2))
        for s in site.range(self._streams):
            for constellation in constellations(site, self._work, s):
                for axis in _AXES:
                    priors = self.priors(constellation, s, axis)
                    moments = amplitude_moments(site, priors)
                    self._last_mean[s, axis, :], self._variance[s, axis, :] = moments
                    self._has_bits[s, axis, :] = site.constant(bool(priors))
        for i, (s, axis) in enumerate(places):
            least = MIN_SHARPNESS / (gram[i][i] + self.flat(s))
            self._site_precision[s, axis, :] = precision = 1 / (self._variance[s, axis, :] + least)
            self._site_pull[s, axis, :] = precision * self._last_mean[s, axis, :]

        for number in site.range(self._work.weights.size(0)):
            precisions = [self._site_precision[*place, :] for place in places]
            pulls = [self._site_pull[*place, :] for place in places]
            right = [value + pull for value, pull in zip(matched, pulls, strict=True)]
            linear, posterior = _solve(gram, precisions, right)
            for i, (s, axis) in enumerate(places):
                information = 1 / posterior[i]
                precision = (information - precisions[i]).at_least(MIN_INFORMATION * self.flat(s))
                self.precision[s, axis, :] = precision
                self.cavity[s, axis, :] = (linear[i] * information - pulls[i]) / precision
            doubts, shared = self._weigh()
            for s in site.range(self._streams):
                self._update(s, number, doubts[s, :], shared)

    def _weigh(self) -> tuple[Any, list[Lanes]]:
        """Find the posteriors. Returns each stream's doubt, and the facts that they share."""
        site = self._site
        doubts, sums = site.local(self._streams), site.local(2)
        for s in site.range(self._streams):
            for constellation in constellations(site, self._work, s):
                for axis in _AXES:
                    seen = self.cavity[s, axis, :], self.precision[s, axis, :]
                    levels = Levels(self.priors(constellation, s, axis), *seen)
                    self._mean[s, axis, :], self._variance[s, axis, :] = levels.moments()
            misfit = site.constant(2)
            for axis in _AXES:
                precision = self.precision[s, axis, :]
                offset = self.cavity[s, axis, :] - self._mean[s, axis, :]
                misfit += precision * offset * offset
                doubts[s, :] += 0.5 / (1 + self._variance[s, axis, :] * precision)
            sums[0, :] += doubts[s, :]
            sums[1, :] += 2 / misfit
        return doubts, [sums[n, :] / self._streams for n in range(2)]

    def _update(self, s: Any, number: Any, doubt: Lanes, shared: list[Lanes]) -> None:
        """Move one stream's sites, as this pass's network says."""
        flat = self.flat(s)
        cavity, precision, mean, last_mean, last_cavity = (
            [array[s, axis, :] for axis in _AXES]
            for array in (
                self.cavity,
                self.precision,
                self._mean,
                self._last_mean,
                self._last_cavity,
            )
        )
        scale = [value.sqrt() for value in precision]
        offsets = [
            Complex(*((other[axis] - mean[axis]) * scale[axis] for axis in _AXES))
            for other in (cavity, last_mean, last_cavity)
        ]
        blur = total(0.5 / (1 + value) for value in precision)
        weights = (self._work.weights[number, n] for n in count())
        shift, (trust, floor, damping) = _network(weights, offsets, [doubt, blur, *shared])
        for axis, axis_shift in enumerate((shift.re, shift.im)):
            here, seen = (s, axis, slice(None)), precision[axis]
            spread = 2 * trust * self._variance[here] * seen + floor + MIN_SHARPNESS
            new_precision = (seen / spread - seen).at_least(MIN_SITE * flat)
            target = mean[axis] + axis_shift / (seen + flat).sqrt()
            new_pull = target * (new_precision + seen) - cavity[axis] * seen
            step = damping * self._has_bits[here]
            self._site_precision[here] += (new_precision - self._site_precision[here]) * step
            self._site_pull[here] += (new_pull - self._site_pull[here]) * step
            self.trusted[here] = seen * (2 * trust + MIN_SHARPNESS)
            self._last_mean[here], self._last_cavity[here] = mean[axis], cavity[axis]


def learned_ep(site: Site, work: Any, equations: Equations) -> None:
    """A detector, as `argand.kernels.traced.detection` calls it."""
    streams = len(equations.matched)
    units = [work.unit[s] for s in range(streams)]
    gram, matched = _real_equations(equations, units)
    beliefs = _Beliefs(site, work, streams)
    if streams == 1:
        precision = gram[0][0].at_least(MIN_INFORMATION * beliefs.flat(0))
        for axis in _AXES:
            beliefs.precision[0, axis, :] = beliefs.trusted[0, axis, :] = precision
            beliefs.cavity[0, axis, :] = matched[axis] / precision
    else:
        beliefs.propagate(gram, matched)

    for s in site.range(streams):
        unit = work.unit[s]
        work.symbols[site.frame, s, :] = beliefs.cavity.planar[s, :].scaled(unit)
        errors = (unit * unit / beliefs.precision[s, axis, :] for axis in _AXES)
        work.error_var[site.frame, s, :] = total(errors)
        for constellation in constellations(site, work, s):
            for axis in _AXES:
                seen = beliefs.cavity[s, axis, :], beliefs.trusted[s, axis, :]
                levels = Levels(beliefs.priors(constellation, s, axis), *seen)
                for depth, llr in enumerate(levels.llrs()):
                    work.llr[site.frame, s, 2 * depth + axis, :] = llr
