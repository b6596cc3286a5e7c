"""The twins of `least_squares_step` and `BeamRefiner.missed_nats`."""

from typing import NamedTuple

import numpy as np

from argand.kernels.cpu import fft
from argand.kernels.cpu.hardware.grids import add_multiple, transform
from argand.kernels.target import kernel
from argand.kernels.traced import hardware as steps
from argand.kernels.tracing import compile_everywhere
from argand.phy.estimation.beams import BeamRefiner
from argand.phy.hardware.fitting import Step

_sums = compile_everywhere(steps.least_squares_sums)


class EchoTables(NamedTuple):
    """Those of `BeamRefiner`."""

    far: np.ndarray
    ones: np.ndarray  # [1, tap]
    transform: fft.FftPlan


def echo_tables(refiner: BeamRefiner) -> EchoTables:
    """For its layout."""
    ones = np.ones((1, refiner.size), np.complex64)
    return EchoTables(refiner.far.numpy(), ones, fft.plan(refiner.size))


@kernel
def least_squares_step(now: Step, whiten: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Whitened."""
    antennas, streams, symbols, bins = now.h.shape
    sums = np.empty((2, streams, antennas, bins), np.complex64)
    by_bin, energy = np.empty(sums.shape[1:], np.float32), np.empty(streams, np.float32)
    _sums(
        steps.LeastSquaresSums(now.h, now.residual, now.sent, now.visible_var, sums, by_bin),
        by_bin.shape,
    )
    fitted, left = np.zeros_like(sums[0]), np.zeros_like(sums[0])
    for s in range(streams):
        first = second = 0.0
        for each in by_bin[s, 0]:
            first, second = first + each, second + each * each
        energy[s] = second / (first + 1e-30) + 1e-9
        for r in range(antennas):
            for q in range(r + 1):
                factor = np.complex128(whiten[r, q])
                add_multiple(sums[0, s, q], factor / symbols, fitted[s, r])
                add_multiple(sums[1, s, q], factor, left[s, r])
            for n in range(bins):
                left[s, r, n] *= np.float32(1) / max(by_bin[s, 0, n], energy[s])
    return fitted, left, energy


@kernel
def missed_nats(left: np.ndarray, energy: np.ndarray, chance: float, tables: EchoTables) -> float:
    """`chance` is `chance_power`."""
    (streams, antennas, bins), size = left.shape, tables.ones.size
    taps, nats = np.empty((streams, antennas, size), np.complex64), 0.0
    transform(left, tables.ones, tables.ones, tables.transform, True, taps)
    for s in range(streams):
        for delay in tables.far:
            level = 0.0
            for tap in taps[s, :, delay]:
                level += tap.real * tap.real + tap.imag * tap.imag
            nats += max(level * energy[s] / bins - chance, 0)
    return nats * bins / size
