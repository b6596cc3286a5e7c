"""Each antenna's DC and noise floor, from the quietest of a stream's samples.

One short block in every few gives a mean and a variance. Blocks are averaged by the inverse of that
variance, so frames count for little beside the gaps between them, and strong frames for nothing.
"""

import numpy as np

from argand.kernels.target import kernel, nonallocating

BLOCK_SAMPLES, PERIOD_SAMPLES = 256, 2048
_KEPT = 1 - 1 / 256  # of the averages, from block to block
_CHANCE = 12.0  # a DC's power over its estimate's variance, below which it is left alone

FLOOR = np.dtype(
    [
        ("total", complex),  # these two are sums over the present block
        ("energy", float),
        ("weighted", complex),  # these three are sums over the blocks: mean / variance,
        ("weight", float),  # 1 / variance,
        ("blocks", float),  # and one
        ("dc", np.complex64),
    ],
    align=True,
)
"""The state of one antenna."""


@nonallocating
def _close_block(floors: np.ndarray) -> None:
    for floor in floors:
        mean, power = floor.total / BLOCK_SAMPLES, floor.energy / BLOCK_SAMPLES
        floor.total, floor.energy = 0, 0
        if not 1e-60 < power < 1e60:  # zeros that fill a gap, or bad samples
            continue
        weight = 1 / max(power - (mean.real**2 + mean.imag**2), 1e-9 * power)
        floor.weighted = _KEPT * floor.weighted + weight * mean
        floor.weight = _KEPT * floor.weight + weight
        floor.blocks = _KEPT * floor.blocks + 1
        dc = floor.weighted * (1 / floor.weight)
        floor.dc = dc if (dc.real**2 + dc.imag**2) * BLOCK_SAMPLES * floor.weight > _CHANCE else 0


@kernel
def remove_dc(samples: np.ndarray, first_sample: int, floors: np.ndarray) -> np.ndarray:
    """Samples [time, antenna] less the DC that earlier ones have shown. Updates each FLOOR.

    They are not copied unless there is any.
    """
    antennas, out, done = samples.shape[1], samples, 0
    offsets = np.empty(BLOCK_SAMPLES * antennas, np.complex64)
    has_dc, is_copied, is_stale = False, False, True
    while done < len(samples):
        place = (first_sample + done) % PERIOD_SAMPLES
        end = min(len(samples), done + BLOCK_SAMPLES - place % BLOCK_SAMPLES)
        if is_stale:
            has_dc, is_stale = False, False
            for r in range(antennas):
                offsets[r::antennas] = floors[r].dc
                has_dc |= floors[r].dc != 0
        if has_dc and not is_copied:
            out, is_copied = np.empty_like(samples), True
            _subtract(samples[:done].ravel(), np.zeros(done * antennas, np.complex64), out.ravel())
        if is_copied:
            _subtract(samples[done:end].ravel(), offsets, out[done:].ravel())
        if place < BLOCK_SAMPLES:
            for r in range(antennas):
                total, energy = floors[r].total, floors[r].energy
                for n in range(done, end):
                    value = np.complex128(samples[n, r])
                    total, energy = total + value, energy + (value.real**2 + value.imag**2)
                floors[r].total, floors[r].energy = total, energy
            if place + end - done == BLOCK_SAMPLES:
                _close_block(floors)
                is_stale = True
        done = end
    return out


@nonallocating
def _subtract(values: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    for n in range(len(values)):
        out[n] = values[n] - offsets[n]
