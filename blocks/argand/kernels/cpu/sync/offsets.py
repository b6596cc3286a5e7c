"""The twin of `PilotOffsets`, for one frame."""

import cmath
import math
from typing import NamedTuple

import numpy as np

from argand.kernels.target import nonallocating
from argand.phy.ofdm.offsets import MIN_FREEDOM, PilotOffsets, likely_ppm

_likely_ppm = nonallocating(likely_ppm)


class OffsetTables(NamedTuple):
    """The tables of a `PilotOffsets`, as arrays."""

    earlier_symbol: np.ndarray  # [pair], as are the next four
    later_symbol: np.ndarray
    pair_bin: np.ndarray
    pair_cell: np.ndarray
    pair_factor: np.ndarray
    cell_gap: np.ndarray
    gaps: np.ndarray
    slope: np.ndarray
    trials_ppm: np.ndarray
    trials: np.ndarray  # [trial, cell]; the rotation that undoes each trial drift
    repeated_samples: int
    freedom: int


class OffsetScratch(NamedTuple):
    """Working memory: complex128 each, and as long as there are cells."""

    cells: np.ndarray  # the sum of each cell's pilot products
    gap_sums: np.ndarray  # the sum of each gap's cells, with a drift taken out
    gap_weights: np.ndarray  # for each gap, the sum of |cell| (1 + j slope)


def offset_tables(stage: PilotOffsets, bins: int) -> OffsetTables:
    """The stage's tables, for grids that are `bins` wide."""
    (earlier, later), (position, _) = np.divmod(stage.pairs.numpy(), bins)
    slope = stage.slope.numpy()
    trials_ppm = stage.trials_ppm.numpy()
    return OffsetTables(
        earlier_symbol=earlier.astype(np.uint32),
        later_symbol=later.astype(np.uint32),
        pair_bin=position.astype(np.uint32),
        pair_cell=stage.pair_cell.numpy().astype(np.uint32),
        pair_factor=stage.pair_factor.numpy(),
        cell_gap=stage.cell_gap.numpy(),
        gaps=stage.gaps.numpy(),
        slope=slope,
        trials_ppm=trials_ppm,
        trials=np.exp(-1j * np.outer(trials_ppm, slope)),
        repeated_samples=stage.repeated_samples,
        freedom=stage.freedom,
    )


@nonallocating
def _size(value: complex) -> float:
    return math.sqrt(value.real * value.real + value.imag * value.imag)


@nonallocating
def _drift(tables: OffsetTables, scratch: OffsetScratch) -> float:
    """The drift in ppm that `scratch.cells` show; see `PilotOffsets._drift`."""
    cells, gap_sums, gap_weights = scratch
    best, most = 0, -1.0
    for trial in range(len(tables.trials)):
        gap_sums[:] = 0
        score = 0.0
        for c, gap in enumerate(tables.cell_gap):
            gap_sums[gap] += cells[c] * tables.trials[trial, c]
        for gap in range(len(tables.gaps)):
            score += _size(gap_sums[gap])
        if score > most:
            best, most = trial, score
    gap_sums[:] = 0
    gap_weights[:] = 0
    for c, gap in enumerate(tables.cell_gap):
        gap_sums[gap] += cells[c] * tables.trials[best, c]
        gap_weights[gap] += (_size(cells[c]) + 1e-100) * complex(1, tables.slope[c])
    information = moment = misfit = 0.0
    for c, gap in enumerate(tables.cell_gap):
        weight = _size(cells[c]) + 1e-100
        common = gap_sums[gap]
        rotated = cells[c] * tables.trials[best, c] * common.conjugate()
        phase = rotated.imag / (weight * (_size(common) + 1e-100))
        lever = tables.slope[c] - gap_weights[gap].imag / gap_weights[gap].real
        information += weight * lever * lever
        moment += weight * lever * phase
        misfit += weight * phase * phase
    fine_ppm = moment / information
    variance = abs(misfit / information - fine_ppm**2) / tables.freedom + 1e-6
    return _likely_ppm(tables.trials_ppm[best] + fine_ppm, variance)


@nonallocating
def measure_offsets(
    grid: np.ndarray, usual_ppm: float, tables: OffsetTables, scratch: OffsetScratch
) -> tuple[float, float]:
    """grid [rx, symbol, bin] -> the carrier offset left, in subcarriers, and the drift in ppm."""
    cells, gap_sums, _ = scratch
    cells[:] = 0
    power = 0.0
    pairs = len(tables.pair_cell)
    for p in range(pairs):
        t, u, k = tables.earlier_symbol[p], tables.later_symbol[p], tables.pair_bin[p]
        product, strength = np.complex64(0), np.float32(0)
        for r in range(len(grid)):
            first = grid[r, t, k]
            product += grid[r, u, k] * first.conjugate()
            strength += first.real * first.real + first.imag * first.imag
        cells[tables.pair_cell[p]] += product * tables.pair_factor[p]
        power += float(strength)
    drift_ppm = _drift(tables, scratch) if tables.freedom >= MIN_FREEDOM else usual_ppm
    gap_sums[:] = 0
    for c, gap in enumerate(tables.cell_gap):
        gap_sums[gap] += cells[c] * cmath.rect(1.0, -drift_ppm * tables.slope[c])
    moment = 0.0
    weight = power / max(1, pairs) * tables.repeated_samples + 1e-37
    for n, apart in enumerate(tables.gaps):
        moment += _size(gap_sums[n]) * apart * cmath.phase(gap_sums[n])
        weight += _size(gap_sums[n]) * apart * apart
    return moment / weight / (2 * math.pi), drift_ppm
