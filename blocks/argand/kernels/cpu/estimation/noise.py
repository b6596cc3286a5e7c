"""The twins of `argand.phy.estimation.noise`. Matrices across antennas are lower triangles."""

import numpy as np

from argand.kernels.cpu.arrays import Arrays
from argand.kernels.lanes import WIDTH
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import across, load, load_parts, splat, store
from argand.phy.estimation.noise import NOISE_FLOOR


@nonallocating
def whitener(matrix: np.ndarray, root: np.ndarray, inverse: np.ndarray) -> None:
    """The Cholesky factor of a Hermitian matrix, and that factor's inverse."""
    size = len(matrix)
    for i in range(size):
        for j in range(i + 1):
            value = matrix[i, j]
            for k in range(j):
                value -= root[i, k] * root[j, k].conjugate()
            if j < i:
                root[i, j] = value * inverse[j, j].real
            else:
                root[i, i] = np.sqrt(max(value.real, 1e-7 * matrix[i, i].real))
        inverse[i, i] = 1 / root[i, i].real
        for j in range(i):
            value = 0j
            for k in range(j, i):
                value -= root[i, k] * inverse[k, j]
            inverse[i, j] = value * inverse[i, i].real


@nonallocating
def noise_covariance(scatter: np.ndarray, count: float, level: np.ndarray, out: np.ndarray) -> None:
    """As its PyTorch form, for one frame."""
    size = len(level)
    mean_level = measured = 0.0
    for r in range(size):
        mean_level += level[r] / size
    for r in range(size):
        floor = NOISE_FLOOR * (level[r] + 1e-4 * mean_level) + 1e-30
        out[r, r] = max(scatter[r, r].real, 0) / count + floor
        for q in range(r):
            measured += 2 * abs(scatter[r, q] / count) ** 2 / (out[r, r].real * out[q, q].real)
    shrink = min(max(size * (size - 1) / count / (measured + 1e-9), 1e-4), 1)
    for r in range(size):
        for q in range(r):
            out[r, q] = scatter[r, q] * ((1 - shrink) / count)


@nonallocating
def add_scatter(values: np.ndarray, weight: np.ndarray, sign: float, scatter: np.ndarray) -> None:
    """Add sum(weight v v^H) to `scatter`. values: [row, rx, part, n]; weight: [row, n]."""
    for row in range(len(values)):
        for r in range(values.shape[1]):
            for q in range(r + 1):
                re = im = splat(0)
                for n in range(0, values.shape[3], WIDTH):
                    a, b = load(values, row, r, 0, n), load(values, row, r, 1, n)
                    c, d = load(values, row, q, 0, n), load(values, row, q, 1, n)
                    w = load(weight, row, n)
                    re, im = re + w * (a * c + b * d), im + w * (b * c - a * d)
                scatter[r, q] += sign * complex(across(re), across(im))


@nonallocating
def mix_planes(lower: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """Apply a triangular [rx, rx] to [row, rx, part, n], which may be `out` too."""
    length = values.shape[3]
    for row in range(len(values)):
        for r in range(len(lower) - 1, -1, -1):
            gain = splat(lower[r, r].real)
            for n in range(0, length, WIDTH):
                store(load(values, row, r, 0, n) * gain, out, row, r, 0, n)
                store(load(values, row, r, 1, n) * gain, out, row, r, 1, n)
            for q in range(r):
                c, d = splat(lower[r, q].real), splat(lower[r, q].imag)
                for n in range(0, length, WIDTH):
                    a, b = load(values, row, q, 0, n), load(values, row, q, 1, n)
                    store(load(out, row, r, 0, n) + a * c - b * d, out, row, r, 0, n)
                    store(load(out, row, r, 1, n) + a * d + b * c, out, row, r, 1, n)


@nonallocating
def whiten_grid(y: np.ndarray, f: int, work: Arrays) -> None:
    """Fill frame f's `white` from its grid y [rx, symbol, bin]."""
    antennas, symbols, bins = y.shape
    white, scale = work.white[f], splat(work.scale[f])
    for t in range(symbols):
        for r in range(antennas):
            for n in range(bins, white.shape[3]):  # or one frame's NaN would outlast it there
                white[t, r, 0, n] = white[t, r, 1, n] = 0
            for start in range(0, bins, WIDTH):
                n = min(start, bins - WIDTH)  # the last vector overlaps
                re, im = load_parts(y, r, t, n)
                store(re * scale, white, t, r, 0, n)
                store(im * scale, white, t, r, 1, n)
        mix_planes(work.whiten[f], white[t : t + 1], white[t : t + 1])


@nonallocating
def _unwhiten(root: np.ndarray, white: np.ndarray, out: np.ndarray) -> None:
    """out = root white root^H"""
    for r in range(len(root)):
        for q in range(r + 1):
            total = 0j
            for i in range(r + 1):
                for j in range(q + 1):
                    entry = white[i, j] if j <= i else white[j, i].conjugate()
                    total += root[r, i] * entry * root[q, j].conjugate()
            out[r, q] = total


@kernel
def update_noise(f: int, work: Arrays, white_scatter: np.ndarray, count: float) -> np.ndarray:
    """Take frame f's noise from a scatter matrix of so many whitened residuals.

    Whitens its channel anew, and returns the triangular matrix that has done so.
    """
    root, whiten = work.root[f], work.whiten[f]
    antennas = len(root)
    scatter, covariance, new_root, change = np.zeros((4, antennas, antennas), np.complex128)
    _unwhiten(root, white_scatter, scatter)
    noise_covariance(scatter, count, work.level[f], covariance)
    whitener(covariance, new_root, whiten)
    for r in range(antennas):
        for k in range(r + 1):
            for q in range(k + 1):
                change[r, q] += whiten[r, k] * root[k, q]
    for r in range(antennas):
        for q in range(r + 1):
            root[r, q] = new_root[r, q]
    for v in range(work.orders[work.basis[f]]):
        mix_planes(change, work.parts[f, v], work.parts[f, v])
    return change


@kernel
def measure_noise(frames: np.ndarray, work: Arrays, quiet: np.ndarray, count: int) -> None:
    """The last step of a refit: the noise from `residual` on the `count` data elements.

    `quiet` [place in frames, bin] weighs the bins, and has a mean of one.
    """
    _, symbols, antennas, _, bins = work.white.shape
    streams = work.doubt.shape[1]
    weight = np.empty((max(symbols, streams), bins), np.float32)
    for place, f in enumerate(frames):
        scatter = np.zeros((antennas, antennas), np.complex128)
        # A doubtful decision has absorbed noise, which its variance puts back.
        for values, share in ((work.residual[f], work.is_data), (work.parts[f, 0], work.doubt[f])):
            for row in range(len(share)):
                for n in range(0, bins, WIDTH):
                    store(load(share, row, n) * load(quiet, place, n), weight, row, n)
            add_scatter(values, weight, 1.0, scatter)
        mix_planes(update_noise(f, work, scatter, float(count)), work.white[f], work.white[f])


@kernel
def mean_snr(work: Arrays, bins: int, out: np.ndarray) -> None:
    """The first frames' channel power over their noise power, per stream and antenna."""
    _, _, streams, antennas, _, length = work.parts.shape
    ones = np.ones((streams, length), np.float32)
    for f in range(len(out)):
        white, plain = np.zeros((2, antennas, antennas), np.complex128)
        for v in range(work.orders[work.basis[f]]):
            add_scatter(work.parts[f, v], ones, 1.0, white)
        _unwhiten(work.root[f], white, plain)
        signal = noise = 0.0
        for r in range(antennas):
            signal += plain[r, r].real
            for q in range(r + 1):
                noise += abs(work.root[f, r, q]) ** 2
        out[f] = signal / (noise * streams * bins)
