"""The twin of `LearnedEpDetector`, whose names it follows. Stream s has amplitudes 2s and 2s + 1."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import torch

from argand.kernels.detection import Constellations, normal_equations, store_llrs
from argand.kernels.lanes import Complex, Lanes, dot, total
from argand.kernels.tracing import Array, repeat
from argand.phy.detection import (
    MIN_INFORMATION,
    MIN_SHARPNESS,
    MIN_SITE,
    LearnedEpDetector,
    SiteNetwork,
)


def pack_weights(detector: LearnedEpDetector) -> np.ndarray:
    """[round, weight] float32, in the order in which `_network` reads them."""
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
    """A^-1 right and the diagonal of A^-1, for A = gram + diag(site) given by its lower triangle."""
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


def _moments(cavity: Lanes, precision: Lanes, levels: int) -> tuple[Lanes, Lanes]:
    """Mean and variance of an odd integer below `levels` in size, seen at `cavity`."""
    # Counting from the nearest level keeps both the exponent and the variance from cancelling.
    nearest = (2 * (cavity / 2).floor() + 1).at_least(1 - levels).at_most(levels - 1)
    slope, curve = precision * (cavity - nearest), precision * -0.5
    steps = [level - nearest for level in range(1 - levels, levels, 2)]
    weights = [(step * (slope + curve * step)).exp() for step in steps]
    firsts = [weight * step for weight, step in zip(weights, steps, strict=True)]
    scale = 1 / total(weights)
    first = total(firsts) * scale
    second = total(value * step for value, step in zip(firsts, steps, strict=True)) * scale
    return nearest + first, (second - first * first).at_least(0)


def learned_ep(
    antennas: int,
    constellations: Constellations,
    rounds: int,
    y: Array,
    h: Array,
    noise_var: Array,
    symbols: Array,
    error_var: Array,
    llr: Array,
    weights: Array,
) -> None:
    streams, size = len(constellations), 2 * len(constellations)
    unit = [own.unit for own in constellations for _ in "IQ"]
    prior = [2 * own**2 for own in unit]
    gain = 2 / noise_var.real()
    complex_gram, complex_matched = normal_equations(y, h, antennas, streams)
    gram: list[list[Lanes]] = []
    matched: list[Lanes] = []
    for s, row in enumerate(complex_gram):
        row = [value.scaled(gain * (unit[2 * s] * unit[2 * j])) for j, value in enumerate(row)]
        gram.append([part for z in row for part in (z.re, -z.im)])
        gram.append([part for z in row for part in (z.im, z.re)])
        own = complex_matched[s].scaled(gain * unit[2 * s])
        matched += [own.re, own.im]

    def one_round(index: Any, state: list[Lanes]) -> list[Lanes]:
        site, site_pull, last_mean, last_cavity = (state[n * size :][:size] for n in range(4))
        linear, posterior = _solve(
            gram, site, [a + b for a, b in zip(matched, site_pull, strict=True)]
        )
        precision, cavity, mean, sharpness = [], [], [], []
        for i in range(size):
            information = 1 / posterior[i]
            precision.append((information - site[i]).at_least(MIN_INFORMATION * prior[i]))
            cavity.append((linear[i] * information - site_pull[i]) / precision[i])
            own_mean, variance = _moments(cavity[i], precision[i], constellations[i // 2].levels)
            mean.append(own_mean)
            sharpness.append(variance * precision[i])

        axes = [(2 * s, 2 * s + 1) for s in range(streams)]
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
        shared = [total(doubt) / streams, total(misfit) / streams]

        trusted = []
        for s, pair in enumerate(axes):
            blur = total(0.5 / (1 + precision[i]) for i in pair)
            row = (weights.shared(index, n) for n in count())
            shift, (trust, floor, damping) = _network(row, offsets[s], [doubt[s], blur, *shared])
            for i, own_shift in zip(pair, (shift.re, shift.im), strict=True):
                spread = 2 * trust * sharpness[i] + floor + MIN_SHARPNESS
                new_site = (precision[i] / spread - precision[i]).at_least(MIN_SITE * prior[i])
                target = mean[i] + own_shift / (precision[i] + prior[i]).sqrt()
                new_pull = target * (new_site + precision[i]) - cavity[i] * precision[i]
                site[i] += (new_site - site[i]) * damping
                site_pull[i] += (new_pull - site_pull[i]) * damping
                trusted.append(precision[i] * (2 * trust + MIN_SHARPNESS))
        return [*site, *site_pull, *mean, *cavity, *trusted]

    state = repeat(rounds - 1, one_round, [gain.like(value) for value in prior + [0.0] * 4 * size])
    # The last round stands apart, so that the compiler drops its unused update.
    state = one_round(rounds - 1, state)
    for s, constellation in enumerate(constellations):
        cavity, precision = (state[n * size + 2 * s :][:2] for n in (3, 4))
        symbols.store(Complex(*cavity).scaled(constellation.unit), s)
        error_var.store(total(constellation.unit**2 / value for value in precision), s)
        store_llrs(llr, s, constellations, cavity, precision)
