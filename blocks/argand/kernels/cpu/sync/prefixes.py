"""Moving a frame's FFT windows out of weak echoes, which its pilots are too few to show.

A sample of the cyclic prefix equals the sample one FFT later, except where an echo still carries
the symbol before, or a precursor the symbol after. So their difference is only noise at the places
where a window may open. Its log power is averaged over the symbols, which one burst of interference
cannot sway.
"""

import math

import numpy as np

from argand.kernels.target import kernel

_LOG_DEVIATION = math.pi / math.sqrt(6)  # of the log power of one complex Gaussian sample
_DEVIATIONS = 4.5  # by which a place must be worse than the best, to count as interfered with
_LEAST_NOISE = 1e-5  # of the signal's power, as in the noise estimator


@kernel
def timing_shifts(
    samples: np.ndarray, starts: np.ndarray, bodies: np.ndarray, fft_size: int, guard: int
) -> np.ndarray:
    """[frame]: the least delay, in samples, that takes its windows out of interference.

    Args:
        samples: [time, rx].
        starts: [frame]; indices into the samples.
        bodies: where the symbols begin within a frame, each after a prefix of at least `guard`.
    """
    antennas, usual = samples.shape[1], guard - guard // 2
    margin = _DEVIATIONS * _LOG_DEVIATION * math.sqrt(len(bodies))
    shifts = np.zeros(len(starts), np.intp)
    log_error = np.empty(guard)
    for frame, start in enumerate(starts):
        turn = 0j  # by the carrier offset, over one FFT
        for body in bodies:
            for n in range(start + body - guard, start + body):
                for r in range(antennas):
                    turn += samples[n + fft_size, r] * samples[n, r].conjugate()
        floor = _LEAST_NOISE * abs(turn) / max(1, len(bodies) * guard) + 1e-300
        phasor = turn / (abs(turn) + 1e-300)
        log_error[:] = 0
        for body in bodies:
            for place in range(guard):
                n, error = start + body - guard + place, floor
                for r in range(antennas):
                    difference = samples[n + fft_size, r] - phasor * samples[n, r]
                    error += difference.real**2 + difference.imag**2
                log_error[place] += math.log(error)
        clean = np.flatnonzero(log_error <= log_error.min() + margin) - usual
        if len(clean):  # there is none if a sample is not finite
            shifts[frame] = clean[np.abs(clean).argmin()]
    return shifts
