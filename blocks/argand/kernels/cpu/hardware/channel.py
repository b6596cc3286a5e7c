"""From the arrays in which the CPU keeps its fit, to the channel on every element."""

import numpy as np

from argand.kernels.cpu.arrays import Arrays
from argand.kernels.cpu.hardware.grids import add_multiple
from argand.kernels.target import kernel


@kernel
def whole_channel(f: int, work: Arrays, bins: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The parts of frame f's `KnownChannel`, as a batch of one."""
    in_time, antennas = work.in_time[work.basis[f]], work.root.shape[1]
    streams, symbols, orders = in_time.shape
    h = np.zeros((1, antennas, streams, symbols, bins), np.complex64)
    error_var = np.zeros((1, streams, symbols, bins), np.float32)
    white, plain = np.empty(bins, np.complex64), np.empty(bins, np.complex64)
    for s, v, t in np.ndindex(streams, orders, symbols):
        for n in range(bins):
            error_var[0, s, t, n] += in_time[s, t, v] * in_time[s, t, v] * work.errors[f, v, s, n]
    for s, v, r in np.ndindex(streams, work.orders[work.basis[f]], antennas):
        plain[:] = 0
        for q in range(r + 1):
            for n in range(bins):
                white[n] = complex(work.parts[f, v, s, q, 0, n], work.parts[f, v, s, q, 1, n])
            add_multiple(white, work.root[f, r, q] / work.scale[f], plain)
        for t in range(symbols):
            rotation = complex(work.phase[f, s, 0, t], work.phase[f, s, 1, t])
            add_multiple(plain, np.complex128(rotation * in_time[s, t, v]), h[0, r, s, t])
    noise_cov = np.zeros((1, antennas, antennas), np.complex64)
    for r, q, k in np.ndindex(antennas, antennas, antennas):
        noise_cov[0, r, q] += (
            work.root[f, r, k] * work.root[f, q, k].conjugate() / work.scale[f] ** 2
        )
    return h, error_var, noise_cov
