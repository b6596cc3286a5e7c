"""The twin of `PilotRegression`'s first half: from a grid to whitened pilots and noisy taps.

The pilots of each group are reduced to z, their coordinates along its modes. Those are orthonormal,
so noise stays white in z, and single precision is enough from there on.
"""

from typing import NamedTuple

import numpy as np

from argand.kernels.cpu.algebra import as_real, convolve, noise_covariance, whitener
from argand.kernels.lanes import WIDTH
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import across, load, padded, splat, store, table
from argand.phy.estimation.regression import PilotRegression


class PilotTables(NamedTuple):
    """Unknowns are in group order. A `part` is real or imaginary, and last axes are padded."""

    rows: np.ndarray  # the symbols that have pilots
    uses: np.ndarray  # [row, bin]; how many tiles see each pilot
    despread: np.ndarray  # [group, member, row, part, bin]
    starts: np.ndarray  # of the tiles
    shapes: np.ndarray  # [bin of a tile, shape]
    to_modes: np.ndarray  # [tile, group, member * part * shape, part * mode]
    gain: np.ndarray  # [tile, group, mode]
    explained: np.ndarray  # the same; the share of each mode that is taken for signal
    counted: np.ndarray  # the same; what each mode's excess power adds to the SNR
    to_taps: np.ndarray  # [tile, group, part * mode, member * part * delay]
    noise_samples: float


def mode_basis(regression: PilotRegression) -> np.ndarray:
    """[tile, group, coefficient, mode], whose adjoint turns matched pilots into z."""
    gain = regression.mode_gain.numpy()
    seen = gain > 1e-12 * gain.max(-1, keepdims=True)
    return regression.modes.numpy() * (seen / np.sqrt(gain + 1e-300))[..., None, :]


def pilot_tables(regression: PilotRegression) -> PilotTables:
    basis, grouped, gain = (
        regression.basis,
        regression.grouped.numpy(),
        regression.mode_gain.numpy(),
    )
    tiles, groups, modes = gain.shape
    shapes, delays = basis.echoes.shape
    despread = regression.despread.flatten(0, 1).numpy()[grouped]

    to_modes = mode_basis(regression).conj().reshape(tiles, groups, -1, shapes, modes)
    to_modes = np.pad(to_modes, [(0, 0)] * 3 + [(0, padded(shapes) - shapes), (0, 0)])
    by_member = regression.modes.numpy().reshape(tiles, groups, -1, shapes, modes)
    energy = regression.order_energy[..., : regression.orders].flatten(1).numpy()[:, grouped]
    to_taps = (
        by_member.swapaxes(-1, -2) @ basis.echoes.numpy().conj() * np.sqrt(energy)[..., None, None]
    )
    to_taps = np.pad(
        to_taps * np.sqrt(gain)[:, :, None, :, None],
        [(0, 0)] * 3 + [(0, padded(modes) - modes), (0, 0)],
    )
    to_taps = np.moveaxis(as_real(to_taps, padded(delays)), 2, 4)

    counted = gain > 1e-4 * gain.max((1, 2), keepdims=True)
    return PilotTables(
        rows=regression.rows.numpy(),
        uses=table(regression.root_uses**2, pad=True),
        despread=table(np.stack([despread.real, despread.imag], -2), pad=True),
        starts=basis.tile_bins[:, 0].numpy().copy(),
        shapes=table(basis.shapes, pad=True),
        to_modes=table(
            as_real(to_modes, padded(modes)).reshape(tiles, groups, -1, 2 * padded(modes))
        ),
        gain=table(gain, pad=True),
        explained=table(regression.explained, pad=True),
        counted=table(counted / (gain.sum((1, 2), keepdims=True) + 1e-9), pad=True),
        to_taps=table(to_taps.reshape(tiles, groups, 2 * padded(modes), -1)),
        noise_samples=float(regression.noise_samples),
    )


@nonallocating
def add_scatter(values: np.ndarray, weight: np.ndarray, sign: float, scatter: np.ndarray) -> None:
    """Add sum(weight v v^H) to a lower triangle. values: [row, rx, part, n]; weight: [row, n]."""
    for r in range(values.shape[1]):
        for q in range(r + 1):
            for row in range(len(values)):
                re = im = splat(0)
                for n in range(0, values.shape[3], WIDTH):
                    a, b = load(values, row, r, 0, n), load(values, row, r, 1, n)
                    c, d = load(values, row, q, 0, n), load(values, row, q, 1, n)
                    w = load(weight, row, n)
                    re, im = re + w * (a * c + b * d), im + w * (b * c - a * d)
                scatter[r, q] += sign * complex(across(re), across(im))


@nonallocating
def _despread(pilots: np.ndarray, despread: np.ndarray, out: np.ndarray) -> None:
    """pilots [row, rx, part, bin] -> out [group, rx, member, part, bin]"""
    for g in range(out.shape[0]):
        for r in range(out.shape[1]):
            for m in range(out.shape[2]):
                for n in range(0, out.shape[4], WIDTH):
                    re = im = splat(0)
                    for row in range(len(pilots)):
                        a, b = load(pilots, row, r, 0, n), load(pilots, row, r, 1, n)
                        c, d = load(despread, g, m, row, 0, n), load(despread, g, m, row, 1, n)
                        re, im = re + a * c - b * d, im + a * d + b * c
                    store(re, out, g, r, m, 0, n)
                    store(im, out, g, r, m, 1, n)


@nonallocating
def mix_planes(lower: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """Apply a triangular [rx, rx] to [row, rx, part, n], which may be `out` too."""
    for row in range(len(values)):
        for n in range(0, values.shape[3], WIDTH):
            for r in range(len(lower) - 1, -1, -1):
                re = im = splat(0)
                for q in range(r + 1):
                    a, b, w = load(values, row, q, 0, n), load(values, row, q, 1, n), lower[r, q]
                    re, im = re + a * w.real - b * w.imag, im + a * w.imag + b * w.real
                store(re, out, row, r, 0, n)
                store(im, out, row, r, 1, n)


@kernel
def whiten_pilots(
    y: np.ndarray, own: PilotTables, z: np.ndarray, root: np.ndarray, level: np.ndarray
) -> float:
    """Reduce one grid to z [tile * group, rx, part, mode], in units of its noise.

    Returns the scale that gives the pilots unit power. On that scale, `root` gets the Cholesky
    factor of the noise covariance, and `level` each antenna's power.
    """
    antennas, _, bins = y.shape
    (groups, members, rows, _, room), (width, shapes) = own.despread.shape, own.shapes.shape
    energy = 0.0
    for r in range(antennas):
        for row in own.rows:
            for n in range(0, bins, 3):  # only to keep squares within single precision's range
                energy += np.float64(y[r, row, n].real) ** 2 + np.float64(y[r, row, n].imag) ** 2
    scale = np.float32((3 * energy / (antennas * rows * bins) + 1e-60) ** -0.5)
    pilots = np.zeros((rows, antennas, 2, room), np.float32)
    for row in range(rows):
        for r in range(antennas):
            source = y[r, own.rows[row]]
            for n in range(bins):
                pilots[row, r, 0, n], pilots[row, r, 1, n] = (
                    scale * source[n].real,
                    scale * source[n].imag,
                )

    despread = np.empty((groups, antennas, members, 2, room), np.float32)
    _despread(pilots, own.despread, despread)
    matched = np.empty((groups * antennas * members * 2, shapes), np.float32)
    for tile, start in enumerate(own.starts):
        convolve(matched, despread.reshape(1, -1, room)[:, :, start : start + width], own.shapes, 0)
        by_group = matched.reshape(groups, antennas, -1)
        for g in range(groups):
            convolve(
                z[tile * groups + g].reshape(antennas, -1),
                by_group[g : g + 1],
                own.to_modes[tile, g],
                0,
            )

    scatter, covariance, inverse = np.zeros((3, antennas, antennas), np.complex128)
    add_scatter(pilots, own.uses, 1.0, scatter)
    elements = own.uses.sum()
    for r in range(antennas):
        level[r] = scatter[r, r].real / elements
    add_scatter(z, own.explained.reshape(len(z), -1), -1.0, scatter)
    noise_covariance(scatter, own.noise_samples, level, covariance)
    whitener(covariance, root, inverse)
    mix_planes(inverse, z, z)
    return float(scale)


@kernel
def broad_taps(z: np.ndarray, own: PilotTables, tile: int, taps: np.ndarray) -> float:
    """One tile's z -> taps [group, rx, member * part * delay]. Returns its SNR."""
    (groups, antennas, _, modes), excess = z.shape, splat(0)
    for g in range(groups):
        for n in range(0, modes, WIDTH):
            energy = splat(0)
            for r in range(antennas):
                a, b = load(z, g, r, 0, n), load(z, g, r, 1, n)
                energy += a * a + b * b
            excess += (energy / antennas - 1) * load(own.counted, tile, g, n)
    snr = max(across(excess), 0.03)
    weighted = np.empty((1, antennas, 2 * modes), np.float32)
    for g in range(groups):
        for n in range(0, modes, WIDTH):
            weight = 1 / (1 / snr + load(own.gain, tile, g, n))
            for r in range(antennas):
                for part in range(2):
                    store(weight * load(z, g, r, part, n), weighted, 0, r, part * modes + n)
        convolve(taps[g], weighted, own.to_taps[tile, g], 0)
    return snr
