"""The twin of `PilotOffsets`, for one frame."""

import cmath
import math
from typing import NamedTuple

import numpy as np

from argand.kernels.target import nonallocating
from argand.phy.ofdm.offsets import MIN_FREEDOM, PilotOffsets, likely_ppm

_likely_ppm = nonallocating(likely_ppm)


class OffsetTables(NamedTuple):
    pairs: np.ndarray  # [pair, (earlier symbol, later symbol, bin, cell)]
    pair_factor: np.ndarray
    cell_gap: np.ndarray
    gaps: np.ndarray
    slope: np.ndarray
    trials_ppm: np.ndarray
    trials: np.ndarray  # [trial, cell]; the turn that undoes each
    repeated_samples: int
    freedom: int


def offset_tables(stage: PilotOffsets, bins: int) -> OffsetTables:
    symbol, position = np.divmod(stage.pairs.numpy(), bins)
    plain = stage.pair_factor, stage.cell_gap, stage.gaps, stage.slope, stage.trials_ppm
    factor, cell_gap, gaps, slope, trials_ppm = (own.numpy() for own in plain)
    return OffsetTables(
        np.stack([*symbol, position[0], stage.pair_cell.numpy()], 1).astype(np.uint32),
        factor,
        cell_gap,
        gaps,
        slope,
        trials_ppm,
        np.exp(-1j * np.outer(trials_ppm, slope)),
        stage.repeated_samples,
        stage.freedom,
    )


@nonallocating
def _size(value: complex) -> float:
    return math.sqrt(value.real * value.real + value.imag * value.imag)


@nonallocating
def _drift(cells: np.ndarray, own: OffsetTables, by_gap: np.ndarray) -> float:
    best, most = 0, -1.0
    for trial in range(len(own.trials)):
        by_gap[0, :], score = 0, 0.0
        for c, gap in enumerate(own.cell_gap):
            by_gap[0, gap] += cells[c] * own.trials[trial, c]
        for gap in range(len(own.gaps)):
            score += _size(by_gap[0, gap])
        if score > most:
            best, most = trial, score
    by_gap[:] = 0
    for c, gap in enumerate(own.cell_gap):
        by_gap[0, gap] += cells[c] * own.trials[best, c]
        by_gap[1, gap] += (_size(cells[c]) + 1e-100) * complex(1, own.slope[c])
    information = moment = misfit = 0.0
    for c, gap in enumerate(own.cell_gap):
        weight, common = _size(cells[c]) + 1e-100, by_gap[0, gap]
        turned = cells[c] * own.trials[best, c] * common.conjugate()
        phase = turned.imag / (weight * (_size(common) + 1e-100))
        lever = own.slope[c] - by_gap[1, gap].imag / by_gap[1, gap].real
        information += weight * lever * lever
        moment, misfit = moment + weight * lever * phase, misfit + weight * phase * phase
    fine_ppm = moment / information
    variance = abs(misfit / information - fine_ppm**2) / own.freedom + 1e-6
    return _likely_ppm(own.trials_ppm[best] + fine_ppm, variance)


@nonallocating
def measure_offsets(
    grid: np.ndarray, usual_ppm: float, own: OffsetTables, room: np.ndarray
) -> tuple:
    """`room` is complex128 [3, cell]."""
    cells, by_gap, power = room[2], room[:2], 0.0
    cells[:] = 0
    for p in range(len(own.pairs)):
        t, u, k = own.pairs[p, 0], own.pairs[p, 1], own.pairs[p, 2]
        product, strength = np.complex64(0), np.float32(0)
        for r in range(len(grid)):
            first = grid[r, t, k]
            product += grid[r, u, k] * first.conjugate()
            strength += first.real * first.real + first.imag * first.imag
        cells[own.pairs[p, 3]] += product * own.pair_factor[p]
        power += float(strength)
    drift_ppm = _drift(cells, own, by_gap) if own.freedom >= MIN_FREEDOM else usual_ppm
    by_gap[:] = 0
    for c, gap in enumerate(own.cell_gap):
        by_gap[0, gap] += cells[c] * cmath.rect(1.0, -drift_ppm * own.slope[c])
    moment, weight = 0.0, power / max(1, len(own.pairs)) * own.repeated_samples + 1e-37
    for n, apart in enumerate(own.gaps):
        moment += _size(by_gap[0, n]) * apart * cmath.phase(by_gap[0, n])
        weight += _size(by_gap[0, n]) * apart * apart
    return moment / weight / (2 * math.pi), drift_ppm
