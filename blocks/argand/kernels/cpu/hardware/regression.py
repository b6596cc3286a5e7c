"""The twins of `argand.phy.hardware.regression`."""

import numpy as np

from argand.kernels.cpu.algebra import inner
from argand.kernels.cpu.estimation.noise import whitener
from argand.kernels.cpu.hardware.grids import add_multiple
from argand.kernels.target import kernel
from argand.phy.hardware.regression import LEAST_UNABSORBED, Belief


@kernel
def unabsorbed(information: float, absorbed: float) -> float:
    """On one path."""
    return max(1 - absorbed / (information + 1e-30), LEAST_UNABSORBED)


@kernel
def newton_step(
    by_bin: np.ndarray, share: np.ndarray, mean: np.ndarray, prior: Belief
) -> tuple[Belief, float]:
    """From the equations of each bin. Returns `Belief.nats_over_zero` too."""
    paths, terms = mean.shape
    new, nats = Belief(mean.copy(), prior.precision.copy()), 0.0
    ones = np.ones(by_bin.shape[3], np.complex64)
    for p in range(paths):
        slope, precision = np.zeros(terms, np.complex128), new.precision[p]
        for i in range(terms):
            slope[i] = inner(ones, by_bin[p, i, terms])
            for j in range(terms):
                slope[i] -= precision[i, j] * (mean[p, j] - prior.mean[p, j])
                precision[i, j] += share[p] * inner(ones, by_bin[p, i, j])
        root, whiten = np.zeros((2, terms, terms), np.complex128)
        whitener(precision, root, whiten)
        for i, j, k in np.ndindex(terms, terms, terms):
            new.mean[p, i] += whiten[j, i].conjugate() * whiten[j, k] * slope[k]
        for i, j in np.ndindex(terms, terms):
            nats += (new.mean[p, i].conjugate() * precision[i, j] * new.mean[p, j]).real
    return new, nats


@kernel
def remove_gain(shapes: np.ndarray, signal: np.ndarray, fitted: np.ndarray) -> None:
    """`less_gain`, in place."""
    for p in range(len(shapes)):
        along, probe = signal[p].reshape(-1), fitted[p].reshape(-1)
        energy = inner(probe, along) + 1e-30
        for k in range(shapes.shape[1]):
            shape = shapes[p, k].reshape(-1)
            add_multiple(along, -inner(probe, shape) / energy, shape)


@kernel
def add_shapes(shapes: np.ndarray, coefficients: np.ndarray, sign: float, out: np.ndarray) -> None:
    """Add or subtract `weighed_sum`, in out [path, symbol, bin]."""
    for p, k in np.ndindex(coefficients.shape):
        add_multiple(shapes[p, k].reshape(-1), sign * coefficients[p, k], out[p].reshape(-1))
