"""The way from soft bits to a `Step`, and back from it to what a detector takes."""

import numpy as np

from argand.kernels.cpu.algebra import multiply
from argand.kernels.cpu.hardware.grids import conjugate, mix, subtract
from argand.kernels.target import kernel, nonallocating
from argand.kernels.traced import hardware as steps
from argand.kernels.tracing import compile_everywhere
from argand.phy.hardware.fitting import Step

_square, _weigh, _decide = map(compile_everywhere, (steps.square, steps.weigh, steps.decide))


@kernel
def _data(grids: np.ndarray, places: np.ndarray) -> np.ndarray:
    """[path, symbol, bin] -> [path, element]"""
    rows, out = grids.reshape(len(grids), -1), np.empty((len(grids), len(places)), grids.dtype)
    for p in range(len(rows)):
        for n in range(len(places)):
            out[p, n] = rows[p, np.uintp(places[n])]
    return out


@nonallocating
def _turn(grids: np.ndarray, rotations: np.ndarray) -> None:
    for p in range(len(grids)):
        for t in range(len(rotations)):
            multiply(grids[p, t], rotations[t], grids[p, t])


@kernel
def decide(
    y: np.ndarray,
    h: np.ndarray,
    whiten: np.ndarray,
    llr: np.ndarray,
    error_var: np.ndarray,
    bits: np.ndarray,
    known: np.ndarray,
    places: np.ndarray,
    rotations: np.ndarray,
) -> Step:
    """`places` are the data elements' in a flattened grid, and `bits` each stream's per symbol."""
    precision, weighted_h = np.empty_like(whiten), np.empty_like(h)
    gain = np.empty(known.shape, np.float32)
    _square(steps.Square(whiten, precision), precision.shape)
    _weigh(steps.Weigh(precision, h, weighted_h, gain), gain.shape)
    coupling, (streams, elements) = _data(gain, places), error_var.shape
    for s in range(streams):
        for n in range(elements):
            coupling[s, n] *= error_var[s, n]
    mean = np.empty((streams, elements), np.complex64)
    variances = np.empty((2, streams, elements), np.float32)
    _decide(steps.Decide(llr, coupling, bits, mean, variances), (streams, 1, elements))
    x, x_var, visible_var = known.copy(), np.zeros_like(gain), np.zeros_like(gain)
    for s in range(streams):
        flat_x, flat_var, flat_visible = x[s].ravel(), x_var[s].ravel(), visible_var[s].ravel()
        for n in range(elements):
            at = np.uintp(places[n])
            flat_x[at], flat_var[at], flat_visible[at] = (
                mean[s, n],
                variances[0, s, n],
                variances[1, s, n],
            )
    _turn(x, rotations)
    return Step(h, precision, weighted_h, gain, x, x_var, visible_var, x.copy(), subtract(y, h, x))


@kernel
def clean(now: Step, rotations: np.ndarray) -> np.ndarray:
    """The residual plus h x, with the rotations taken out again."""
    cleaned, back = subtract(now.residual, now.h, np.negative(now.x)), np.empty_like(rotations)
    conjugate(rotations.ravel(), back.ravel())
    _turn(cleaned, back)
    return cleaned


@kernel
def observe(
    y: np.ndarray, h: np.ndarray, channel_var: np.ndarray, whiten: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first three parts of an `Observation` of one frame."""
    antennas, streams, symbols, bins = h.shape
    white_h = mix(whiten, h.reshape(antennas, -1, bins)).reshape(-1, symbols, bins)
    by_stream, noise_var = _data(channel_var, places), np.ones((1, len(places)), np.float32)
    for s in range(streams):
        for n in range(len(places)):
            noise_var[0, n] += by_stream[s, n]
    white_y = _data(mix(whiten, y), places).reshape(1, antennas, -1)
    return white_y, _data(white_h, places).reshape(1, antennas, streams, -1), noise_var
