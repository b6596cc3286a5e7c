"""The twin of `LearnedEpDetector`, whose names it follows. Amplitude 2s is stream s's I, 2s + 1 its Q."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from argand.kernels.lanes import (
    WIDTH,
    Lanes,
    exp,
    floor,
    helper,
    kernel,
    load,
    local,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
)
from argand.kernels.mimo import normal_equations, store_llrs
from argand.phy.detection import (
    MIN_INFORMATION,
    MIN_SHARPNESS,
    MIN_SITE,
    LearnedEpDetector,
    SiteNetwork,
)
from argand.waveform import Constellation

OFFSETS, FACTS, HIDDEN = SiteNetwork.OFFSETS, SiteNetwork.FACTS, SiteNetwork.HIDDEN
# Where each layer starts in a row of packed weights. Complex weights are (re, im) pairs, and
# each row of a real layer ends with its bias.
_GATE = 2 * HIDDEN * OFFSETS
_SHIFT = _GATE + HIDDEN * (HIDDEN + FACTS + 1)
_CONTROLS = _SHIFT + 2 * HIDDEN


def pack_weights(detector: LearnedEpDetector) -> np.ndarray:
    """[round, weight] float32."""
    rows = []
    for network in detector.networks.children():
        assert isinstance(network, SiteNetwork)
        layers = [
            torch.view_as_real(network.mix.weight),
            torch.cat([network.gate.weight, network.gate.bias[:, None]], 1),
            torch.view_as_real(network.shift.weight),
            torch.cat([network.controls.weight, network.controls.bias[:, None]], 1),
        ]
        rows.append(torch.cat([layer.detach().flatten() for layer in layers]))
    return torch.stack(rows).numpy()


@helper
def _solve(
    matrix: Lanes, size: int, site: Lanes, pivots: Lanes, column: Lanes, inverse_diagonal: Lanes
) -> None:
    """For [A; b^T] in `matrix`, leave A^-1 b in its last row, and find the diagonal of A^-1."""
    # A = L D L^T, with L below the diagonal and 1 / D in `pivots`. The last row rides along.
    for j in range(size):
        diagonal = matrix[j * size + j]
        for k in range(j):
            column[k] = matrix[j * size + k]
            matrix[j * size + k] = column[k] * pivots[k]
            diagonal -= column[k] * matrix[j * size + k]
        pivots[j] = 1 / maximum(diagonal, site[j])
        for i in range(j + 1, size + 1):
            total = matrix[i * size + j]
            for k in range(j):
                total -= matrix[i * size + k] * matrix[j * size + k]
            matrix[i * size + j] = total
    for j in range(size):
        matrix[size * size + j] *= pivots[j]
    # Column j of L^-1 gives both results for amplitude j.
    for j in range(size):
        variance, solution = pivots[j], matrix[size * size + j]
        for i in range(j + 1, size):
            total = 0 - matrix[i * size + j]
            for k in range(j + 1, i):
                total -= matrix[i * size + k] * column[k]
            column[i] = total
            variance += total * total * pivots[i]
            solution += total * matrix[size * size + i]
        inverse_diagonal[j], matrix[size * size + j] = variance, solution


@helper
def _moments(cavity: Lanes, precision: Lanes, levels: int) -> tuple[Lanes, Lanes]:
    """Mean and variance of an odd integer below `levels` in size, seen at `cavity`."""
    nearest = minimum(maximum(2 * floor(cavity * 0.5) + 1, 1 - levels), levels - 1)
    slope, curve = precision * (cavity - nearest), precision * -0.5
    total, first, second = splat(0), splat(0), splat(0)
    for index in range(levels):
        # Counting from the nearest level keeps both the exponent and the variance from cancelling.
        step = (2 * index + 1 - levels) - nearest
        weight = exp(step * (slope + curve * step))
        total, first, second = total + weight, first + weight * step, second + weight * step * step
    scale = 1 / total
    first *= scale
    return nearest + first, maximum(second * scale - first * first, 0)


@helper
def _network(
    w: np.ndarray, row: int, offsets: Lanes, features: Lanes, hidden: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes]:
    """`SiteNetwork`: the shift's two parts and the controls. Facts are in features[HIDDEN:]."""
    for i in range(HIDDEN):
        re, im = splat(0), splat(0)
        for j in range(OFFSETS):
            a, b = w[row, 2 * (i * OFFSETS + j)], w[row, 2 * (i * OFFSETS + j) + 1]
            re = re + offsets[2 * j] * a - offsets[2 * j + 1] * b
            im = im + offsets[2 * j] * b + offsets[2 * j + 1] * a
        hidden[2 * i], hidden[2 * i + 1] = re, im
        features[i] = 1 / (1 + re * re + im * im)
    shift_re, shift_im = splat(0), splat(0)
    first, second, third = _CONTROLS, _CONTROLS + HIDDEN + 1, _CONTROLS + 2 * (HIDDEN + 1)
    trust, least, damping = (
        splat(w[row, first + HIDDEN]),
        splat(w[row, second + HIDDEN]),
        splat(w[row, third + HIDDEN]),
    )
    for i in range(HIDDEN):
        start = _GATE + i * (HIDDEN + FACTS + 1)
        gate = splat(w[row, start + HIDDEN + FACTS])
        for j in range(HIDDEN + FACTS):
            gate += features[j] * w[row, start + j]
        gate = maximum(gate, 0)
        trust += gate * w[row, first + i]
        least += gate * w[row, second + i]
        damping += gate * w[row, third + i]
        re, im = hidden[2 * i] * (features[i] * gate), hidden[2 * i + 1] * (features[i] * gate)
        a, b = w[row, _SHIFT + 2 * i], w[row, _SHIFT + 2 * i + 1]
        shift_re, shift_im = shift_re + re * a - im * b, shift_im + re * b + im * a
    return (
        shift_re,
        shift_im,
        1 / (1 + exp(0 - trust)),
        1 / (1 + exp(0 - least)),
        1 / (1 + exp(0 - damping)),
    )


@cache
def ep_kernel(antennas: int, streams: int, bits: int) -> Callable[..., None]:
    """Compile for one shape. Arrays are as in `argand.phy.detection`, with at least WIDTH elements."""
    levels, unit = Constellation(bits).levels, Constellation(bits).unit
    size, prior = 2 * streams, 2 * unit * unit
    complex_room, real_room = (streams + 1) * streams, (size + 1) * size
    offset_room, feature_room, hidden_room = 2 * OFFSETS, HIDDEN + FACTS, 2 * HIDDEN

    @kernel
    def detect(
        y: np.ndarray,
        h: np.ndarray,
        noise_var: np.ndarray,
        symbols: np.ndarray,
        error_var: np.ndarray,
        llr: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        re, im, matrix = local(complex_room), local(complex_room), local(real_room)
        site, site_pull, cavity, precision = local(size), local(size), local(size), local(size)
        mean, variance, last_mean, last_cavity = local(size), local(size), local(size), local(size)
        pivots, column, posterior, doubt = local(size), local(size), local(size), local(streams)
        offsets, features, hidden = local(offset_room), local(feature_room), local(hidden_room)
        frames, elements = noise_var.shape
        for frame in range(frames):
            for tile in range(0, elements, WIDTH):
                at = min(tile, elements - WIDTH)  # the last tile overlaps the one before it
                normal_equations(y, h, frame, at, antennas, streams, re, im)
                gain = prior / load(noise_var, (frame, at))
                for i in range(size):
                    site[i] = splat(prior)
                    site_pull[i] = last_mean[i] = last_cavity[i] = splat(0)

                for row in range(len(weights)):
                    for j in range(streams):
                        for i in range(j, streams):
                            a, b = re[i * streams + j] * gain, im[i * streams + j] * gain
                            place = 2 * (i * size + j)
                            matrix[place], matrix[place + 1] = a, 0 - b
                            matrix[place + size], matrix[place + size + 1] = b, a
                        last, place = streams * streams + j, size * size + 2 * j
                        matrix[place] = site_pull[2 * j] + re[last] * gain * (1 / unit)
                        matrix[place + 1] = site_pull[2 * j + 1] - im[last] * gain * (1 / unit)
                    for i in range(size):
                        matrix[i * size + i] += site[i]
                    _solve(matrix, size, site, pivots, column, posterior)

                    all_doubt, all_misfit = splat(0), splat(0)
                    for s in range(streams):
                        doubt[s], misfit = splat(0), splat(1)
                        for i in range(2 * s, 2 * s + 2):
                            information = 1 / posterior[i]
                            precision[i] = maximum(information - site[i], MIN_INFORMATION * prior)
                            cavity[i] = (
                                matrix[size * size + i] * information - site_pull[i]
                            ) / precision[i]
                            mean[i], variance[i] = _moments(cavity[i], precision[i], levels)
                            doubt[s] += 0.5 / (1 + variance[i] * precision[i])
                            misfit += (
                                0.5 * precision[i] * (cavity[i] - mean[i]) * (cavity[i] - mean[i])
                            )
                        all_doubt += doubt[s] * (1 / streams)
                        all_misfit += (1 / streams) / misfit

                    for s in range(streams):
                        blur = splat(0)
                        for axis in range(2):
                            i = 2 * s + axis
                            scale = sqrt(precision[i])
                            offsets[axis] = (cavity[i] - mean[i]) * scale
                            offsets[2 + axis] = (last_mean[i] - mean[i]) * scale
                            offsets[4 + axis] = (last_cavity[i] - mean[i]) * scale
                            blur += 0.5 / (1 + precision[i])
                        features[HIDDEN], features[HIDDEN + 1] = doubt[s], blur
                        features[HIDDEN + 2], features[HIDDEN + 3] = all_doubt, all_misfit
                        shift_re, shift_im, trust, least, damping = _network(
                            weights, row, offsets, features, hidden
                        )
                        for axis in range(2):
                            i = 2 * s + axis
                            if row == len(weights) - 1:
                                precision[i] *= 2 * trust + MIN_SHARPNESS
                                continue
                            spread = 2 * trust * variance[i] * precision[i] + least + MIN_SHARPNESS
                            new_site = maximum(
                                precision[i] / spread - precision[i], MIN_SITE * prior
                            )
                            target = mean[i] + (shift_im if axis else shift_re) / sqrt(
                                precision[i] + prior
                            )
                            new_pull = target * (new_site + precision[i]) - cavity[i] * precision[i]
                            site[i] += (new_site - site[i]) * damping
                            site_pull[i] += (new_pull - site_pull[i]) * damping
                            last_mean[i], last_cavity[i] = mean[i], cavity[i]

                for s in range(streams):
                    i, q = 2 * s, 2 * s + 1
                    store(symbols, (frame, s, at), (cavity[i] * unit, cavity[q] * unit))
                    store(
                        error_var,
                        (frame, s, at),
                        unit * unit / precision[i] + unit * unit / precision[q],
                    )
                    store_llrs(llr, frame, s, 0, at, cavity[i], precision[i], bits)
                    store_llrs(llr, frame, s, 1, at, cavity[q], precision[q], bits)

    return detect
