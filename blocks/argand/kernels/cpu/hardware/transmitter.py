"""The twin of `TransmitterShapes`, and the fit of their coefficients."""

from typing import NamedTuple

import numpy as np

from argand.kernels.cpu import fft
from argand.kernels.cpu.algebra import multiply
from argand.kernels.cpu.hardware.grids import add_multiple, subtract, total, transform
from argand.kernels.cpu.hardware.regression import add_shapes, newton_step, remove_gain, unabsorbed
from argand.kernels.target import kernel
from argand.kernels.traced import hardware as steps
from argand.kernels.traced.amplifier import (
    Amplifier,
    AmplifierWeights,
    amplifier_shapes,
    amplifier_weights,
)
from argand.kernels.tracing import compile_everywhere
from argand.phy.hardware.amplifier import SHAPES
from argand.phy.hardware.fitting import Step
from argand.phy.hardware.regression import Belief
from argand.phy.hardware.transmitter import TERMS, TransmitterShapes

_amplify, _match = map(compile_everywhere, (amplifier_shapes, steps.match))
_normal_equations = compile_everywhere(steps.normal_equations, TERMS)


class TransmitterTables(NamedTuple):
    """Those of `TransmitterShapes`, and the factors of its transforms."""

    mirror: np.ndarray
    has_mirror: np.ndarray
    carrier: np.ndarray
    to_envelope: np.ndarray  # [envelope or slope, 1, bin]
    ones: np.ndarray  # [1, sample]
    to_band: np.ndarray  # [1, bin]
    used_bins: int
    transform: fft.FftPlan
    weights: AmplifierWeights


def transmitter_tables(shapes: TransmitterShapes) -> TransmitterTables:
    """With a copy of its amplifier's weights."""
    to_envelope = shapes.to_envelope.numpy()[:, 0]
    return TransmitterTables(
        mirror=shapes.mirror.numpy(),
        has_mirror=shapes.has_mirror.numpy(),
        carrier=shapes.carrier.numpy(),
        to_envelope=to_envelope,
        ones=np.ones((1, shapes.samples), np.complex64),
        to_band=np.full_like(to_envelope[0], shapes.used_bins**0.5 / shapes.samples),
        used_bins=shapes.used_bins,
        transform=fft.plan(shapes.samples),
        weights=amplifier_weights(shapes.amplifier),
    )


@kernel
def _send(now: Step, shapes: np.ndarray, coefficients: np.ndarray) -> None:
    added = np.zeros_like(now.x)
    add_shapes(shapes, coefficients, 1.0, added)
    add_multiple(added.ravel(), 1 + 0j, now.sent.ravel())
    residual, new = now.residual.ravel(), subtract(now.residual, now.h, added).ravel()
    for n in range(len(new)):
        residual[n] = new[n]


@kernel
def _remove_tilt(shapes: np.ndarray, x: np.ndarray, fitted: np.ndarray, slope: np.ndarray) -> None:
    """`less_tilt`, in place. `slope` [bin] rises as the frequency does."""
    streams, symbols, bins = x.shape
    tilt, probe = np.empty_like(x), np.empty_like(x)
    for s, t in np.ndindex(streams, symbols):
        multiply(x[s, t], slope, tilt[s, t])
        multiply(fitted[s, t], slope, probe[s, t])
    remove_gain(tilt.reshape(streams, 1, symbols, bins), x, fitted)
    remove_gain(shapes, tilt, probe)


@kernel
def transmit(
    now: Step, coefficients: np.ndarray, fitted: np.ndarray, tables: TransmitterTables
) -> np.ndarray:
    """Add what the transmitters are known to add. Returns their shapes."""
    (streams, symbols, bins), size = now.x.shape, tables.ones.size
    shapes = np.empty((streams, TERMS, symbols, bins), np.complex64)
    envelope = np.empty((2, 1, symbols, size), np.complex64)
    in_time = np.empty((1, SHAPES, symbols, size), np.complex64)
    u, doubt = now.x.copy(), np.empty((1, symbols, 1), np.float32)
    for s in range(streams):  # one at a time, to stay in the cache
        for t in range(symbols):
            doubt[0, t, 0] = min(total(now.x_var[s, t]) / tables.used_bins, 1)
            for n in range(bins):
                mirrored = now.x[s, t, np.uintp(tables.mirror[n])]
                shapes[s, 0, t, n] = mirrored.conjugate() * tables.has_mirror[n]
                shapes[s, 1, t, n] = tables.carrier[n]
        for k in range(2):
            add_multiple(shapes[s, k].ravel(), np.complex128(coefficients[s, k]), u[s].ravel())
        for k in range(2):
            factors = tables.to_envelope[k], tables.ones
            transform(u[s : s + 1], *factors, tables.transform, True, envelope[k])
        kind, gates, mix = tables.weights
        work = Amplifier(envelope[0], envelope[1], doubt, kind, gates, mix, in_time)
        _amplify(work, (1, symbols, size))
        transform(in_time[0], tables.ones, tables.to_band, tables.transform, False, shapes[s, 2:])
    remove_gain(shapes, u, fitted)
    _remove_tilt(shapes, u, fitted, tables.to_envelope[1, 0])
    _send(now, shapes, coefficients)
    return shapes


@kernel
def fit_transmitter(
    now: Step, shapes: np.ndarray, old: np.ndarray, prior: Belief
) -> tuple[Belief, float]:
    """As `newton_step`. It also adds what has changed."""
    streams, _, bins = now.x.shape
    matched, by_bin = (
        np.empty_like(now.x),
        np.empty((streams, TERMS, TERMS + 1, bins), np.complex64),
    )
    _match(steps.Product(now.weighted_h, now.residual, matched), matched.shape)
    _normal_equations(steps.NormalEquations(shapes, matched, now.gain, by_bin), (streams, 1, bins))
    share, absorbed = np.empty(streams), np.empty(now.gain[0].size, np.float32)
    for s in range(streams):
        gain, visible_var = now.gain[s].ravel(), now.visible_var[s].ravel()
        for n in range(len(gain)):
            absorbed[n] = gain[n] * gain[n] * visible_var[n]
        share[s] = unabsorbed(total(gain), total(absorbed))
    new, nats = newton_step(by_bin, share, old, prior)
    change = np.empty_like(old)
    for s, k in np.ndindex(old.shape):
        change[s, k] = new.mean[s, k] - old[s, k]
    _send(now, shapes, change)
    return new, nats
