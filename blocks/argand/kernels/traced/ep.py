"""The twin of `LearnedEpDetector`, with its names. Stream s has amplitudes 2s and 2s + 1."""

from collections.abc import Iterator
from functools import reduce
from itertools import count
from typing import Any

import numpy as np
import torch

from argand.kernels.lanes import Complex, Lanes, dot, total
from argand.kernels.traced.lmmse import Constellations, normal_equations, pad_llrs
from argand.kernels.tracing import Array
from argand.phy.detection.base import MIN_INFORMATION
from argand.phy.detection.ep import MIN_SHARPNESS, MIN_SITE, LearnedEpDetector, SiteNetwork
from argand.waveform import Constellation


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
    return torch.stack(rows).numpy()


def _network(
    weights: Iterator[Lanes], offsets: list[Complex], facts: list[Lanes]
) -> tuple[Complex, list[Lanes]]:
    def complex_unit(inputs: list[Complex]) -> Complex:
        return dot(inputs, [Complex(next(weights), next(weights)) for _ in inputs])

    def real_unit(inputs: list[Lanes]) -> Lanes:
        return total((value * next(weights) for value in inputs), next(weights))

    hidden = [complex_unit(offsets) for _ in range(SiteNetwork.HIDDEN)]
    closeness = [1 / (1 + z.re * z.re + z.im * z.im) for z in hidden]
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


class _Levels:
    """One amplitude's odd integers, with the prior LLRs of its bits."""

    def __init__(self, constellation: Constellation, prior: list[Lanes]) -> None:
        self.values, self.prior = range(1 - constellation.levels, constellation.levels, 2), prior
        self.signs = constellation.axis_signs.tolist()
        self.log_prior = [
            sum(llr * (sign / 2) for llr, sign in zip(prior, signs, strict=False))
            for signs in self.signs
        ]

    def weigh(self, centre: Lanes, precision: Lanes) -> list[Lanes]:
        curve, distances = precision * -0.5, [centre - value for value in self.values]
        logs = [curve * d * d + own for d, own in zip(distances, self.log_prior, strict=True)]
        best = reduce(Lanes.at_least, logs)
        return [(own - best).exp() for own in logs]

    def moments(self, centre: Lanes, precision: Lanes) -> tuple[Lanes, Lanes]:
        pairs = list(zip(self.weigh(centre, precision), self.values, strict=True))
        scale = 1 / total(weight for weight, _ in pairs)
        mean = total(weight * value for weight, value in pairs) * scale
        return mean, total(w * ((mean - value) * (mean - value)) for w, value in pairs) * scale

    def llr(self, centre: Lanes, precision: Lanes) -> Iterator[Lanes]:
        pairs = list(zip(self.weigh(centre, precision), self.signs, strict=True))
        for bit in range(len(self.signs[0])):
            zero, one = (total(w for w, signs in pairs if signs[bit] == side) for side in (1, -1))
            yield (zero / one).log() - (self.prior[bit] if self.prior else 0)


def learned_ep(
    antennas: int,
    constellations: Constellations,
    passes: int,
    y: Array,
    h: Array,
    noise_var: Array,
    symbols: Array,
    error_var: Array,
    llr: Array,
    weights: Array,
    prior: Array | None = None,
) -> None:
    unit = [own.unit for own in constellations]
    gain = 2 / noise_var.real()
    complex_gram, complex_matched = normal_equations(y, h, antennas, len(unit))
    gram: list[list[Lanes]] = []
    matched: list[Lanes] = []
    levels: list[_Levels] = []
    for s, (row, own) in enumerate(zip(complex_gram, constellations, strict=True)):
        row = [value.scaled(gain * (unit[s] * unit[j])) for j, value in enumerate(row)]
        gram.append([part for z in row for part in (z.re, -z.im)])
        gram.append([part for z in row for part in (z.im, z.re)])
        both = complex_matched[s].scaled(gain * unit[s])
        matched += [both.re, both.im]
        for axis in (0, 1):
            bits = range(axis, own.bits, 2)
            levels.append(_Levels(own, [prior.real(s, bit) for bit in bits] if prior else []))

    flat = [2 * own**2 for own in unit for _ in "IQ"]
    if len(unit) == 1:
        precision = trusted = [gram[0][0].at_least(MIN_INFORMATION * flat[0])] * 2
        cavity = [value / precision[0] for value in matched]
    else:
        cavity, precision, trusted = _propagate(gram, matched, levels, flat, weights, passes)
    for s in range(len(unit)):
        symbols.store(Complex(*cavity[2 * s :][:2]).scaled(unit[s]), s)
        error_var.store(total(unit[s] ** 2 / value for value in precision[2 * s :][:2]), s)
        for axis, i in enumerate((2 * s, 2 * s + 1)):
            for depth, value in enumerate(levels[i].llr(cavity[i], trusted[i])):
                llr.store(value, s, 2 * depth + axis)
    pad_llrs(llr, constellations, gain.like(0))


def _propagate(
    gram: list[list[Lanes]],
    matched: list[Lanes],
    levels: list[_Levels],
    flat: list[float],
    weights: Array,
    passes: int,
) -> list[list[Lanes]]:
    size, zero = len(matched), matched[0].like(0)
    axes = [(i, i + 1) for i in range(0, size, 2)]

    def one_pass(index: Any, state: list[Lanes]) -> list[Lanes]:
        site, site_pull, last_mean, last_cavity = (state[n * size :][:size] for n in range(4))
        right = [a + b for a, b in zip(matched, site_pull, strict=True)]
        linear, posterior = _solve(gram, site, right)
        precision, cavity, mean, sharpness = [], [], [], []
        for i in range(size):
            information = 1 / posterior[i]
            precision.append((information - site[i]).at_least(MIN_INFORMATION * flat[i]))
            cavity.append((linear[i] * information - site_pull[i]) / precision[i])
            own_mean, variance = levels[i].moments(cavity[i], precision[i])
            mean.append(own_mean)
            sharpness.append(variance * precision[i])

        scale = [value.sqrt() for value in precision]
        offsets = [
            [
                Complex(*((other[i] - mean[i]) * scale[i] for i in pair))
                for other in (cavity, last_mean, last_cavity)
            ]
            for pair in axes
        ]
        doubt = [total(0.5 / (1 + sharpness[i]) for i in pair) for pair in axes]
        misfit = [2 / (2 + z.re * z.re + z.im * z.im) for z, *_ in offsets]
        shared = [total(doubt) / len(axes), total(misfit) / len(axes)]

        trusted = []
        for s, pair in enumerate(axes):
            blur = total(0.5 / (1 + precision[i]) for i in pair)
            row = (weights.shared(index, n) for n in count())
            shift, (trust, floor, damping) = _network(row, offsets[s], [doubt[s], blur, *shared])
            for i, own_shift in zip(pair, (shift.re, shift.im), strict=True):
                spread = 2 * trust * sharpness[i] + floor + MIN_SHARPNESS
                new_site = (precision[i] / spread - precision[i]).at_least(MIN_SITE * flat[i])
                target = mean[i] + own_shift / (precision[i] + flat[i]).sqrt()
                new_pull = target * (new_site + precision[i]) - cavity[i] * precision[i]
                site[i] += (new_site - site[i]) * damping
                site_pull[i] += (new_pull - site_pull[i]) * damping
                trusted.append(precision[i] * (2 * trust + MIN_SHARPNESS))
        return [*site, *site_pull, *mean, *cavity, *precision, *trusted]

    means, variances = zip(*(own.moments(zero, zero) for own in levels), strict=True)
    site = [1 / (variances[i] + MIN_SHARPNESS / (gram[i][i] + flat[i])) for i in range(size)]
    pull = [a * b for a, b in zip(site, means, strict=True)]
    state = zero.repeat(passes - 1, one_pass, [*site, *pull, *means, *[zero] * 3 * size])
    # The last pass stands apart, so that the compiler drops its unused update.
    state = one_pass(passes - 1, state)
    return [state[n * size :][:size] for n in (3, 4, 5)]
