"""Kernels that pass over raw samples [time, antenna], before any frame is known."""

import cmath
import math

import numpy as np

from argand.kernels.cpu.algebra import PAIRS, energy, inner
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import load, splat, store, times


@kernel
def total_energy(samples: np.ndarray) -> float:
    return energy(samples.reshape(-1))


@nonallocating
def mix_down(samples: np.ndarray, start: float, cycles: float, rows: np.ndarray) -> None:
    """rows [antenna, time] = samples exp(-2j pi (start + cycles n))"""
    turn, step = cmath.rect(1.0, -2 * math.pi * start), cmath.rect(1.0, -2 * math.pi * cycles)
    for n in range(len(samples)):
        for r in range(len(rows)):
            rows[r, n] = samples[n, r] * np.complex64(turn)
        turn *= step


@nonallocating
def interpolate(
    rows: np.ndarray, first: float, step: float, taps: np.ndarray, out: np.ndarray
) -> None:
    """out[n] is rows [antenna, time] under the taps [phase, tap] that start at first + n step."""
    phases, length = taps.shape
    for n in range(len(out)):
        whole, phase = divmod(int((first + n * step) * phases + 0.5), phases)
        for r in range(len(rows)):
            out[n, r] = inner(taps[phase], rows[r, whole : whole + length])


@kernel
def _subtract(
    samples: np.ndarray, tone: np.ndarray, amplitude: np.ndarray, left: np.ndarray
) -> None:
    """Take amplitude [antenna] times tone [time, antenna] away. Adds what remains to `left`."""
    antennas, flat, turns = len(amplitude), samples.reshape(-1), tone.reshape(-1)
    width = antennas * PAIRS  # so that each lane stays with one antenna
    whole, pattern = len(flat) // width * width, np.empty((2, width), np.complex64)
    for n in range(width):
        pattern[0, n] = amplitude[n % antennas]
    pattern[1] = 1 - 1j
    conjugating = load(pattern, 1)
    for lane in range(0, width, PAIRS):
        own, total = load(pattern, 0, lane), splat(0)
        for n in range(lane, whole, width):
            value = load(flat, n) - times(own, load(turns, n))
            store(value, flat, n)
            total += times(value, load(turns, n) * conjugating)
        store(total, pattern, 1, lane)
    for n in range(width):
        left[n % antennas] += pattern[1, n]
    for n in range(whole, len(flat)):
        flat[n] -= pattern[0, n % antennas] * turns[n]
        left[n % antennas] += flat[n] * turns[n].conjugate()


@kernel
def cancel_line(
    samples: np.ndarray, skipped: int, tone: np.ndarray, phasors: np.ndarray, loop: np.ndarray
) -> None:
    """Subtract a tone in place, and follow its amplitude and frequency from stretch to stretch.

    Args:
        skipped: how much of the present stretch came before these samples.
        tone: [time, antenna], over one stretch.
        phasors: [(the amplitude at the stretch's start, the sum of what has remained), antenna].
        loop: radians per stretch; the stretches seen, whose line fit goes on; and their limit.
    """
    amplitude, left, done = phasors[0], phasors[1], 0
    while done < len(samples):
        count = min(len(tone) - skipped, len(samples) - done)
        _subtract(samples[done : done + count], tone[skipped:], amplitude, left)
        done, skipped = done + count, (skipped + count) % len(tone)
        if not skipped:
            seen = loop[1] = min(loop[1] + 1, loop[2])
            ahead, strength = 0.0, 1e-300
            for r in range(len(left)):
                ahead += (left[r] * amplitude[r].conjugate()).imag / len(tone)
                strength += amplitude[r].real ** 2 + amplitude[r].imag ** 2
            loop[0] += 6 / (seen * (seen + 1)) * min(max(ahead / strength, -1.0), 1.0)
            gain, turn = (4 * seen - 2) / (seen * (seen + 1) * len(tone)), cmath.rect(1.0, loop[0])
            for r in range(len(left)):
                amplitude[r], left[r] = (amplitude[r] + gain * left[r]) * turn, 0


@nonallocating
def cancel_narrowband(
    samples: np.ndarray, vectors: np.ndarray, state: np.ndarray, pole: complex, fft_size: int
) -> None:
    """Subtract a Kalman filter's estimate of a `NarrowbandInterferer` in place, and track it.

    The filter narrows when a frame comes or the interferer goes, so it harms little of either.

    Args:
        vectors: [(direction, 1 / usual, the recent mean of samples times conj(a)), antenna].
        state: a, its error variance, its level, the power of all else, and the samples seen.
    """
    direction, weight, pull = vectors[0], vectors[1].real, vectors[2]
    a, doubt, level, rest, seen = (
        state[0],
        state[1].real,
        state[2].real,
        state[3].real,
        state[4].real,
    )
    kept, quick, slow = abs(pole) ** 2, 1 / fft_size, 1 / (16 * fft_size)
    due = int(seen) % fft_size
    for n in range(len(samples)):
        a, along = a * pole, 0j
        doubt = kept * doubt + (1 - kept) * max(level, rest * quick)
        for r in range(len(weight)):
            along += weight[r] * direction[r].conjugate() * samples[n, r]
            pull[r] += slow * (samples[n, r] * a.conjugate() - pull[r])
        gain, surprise = doubt / (doubt + rest + 1e-100), along - a
        a, doubt = a + gain * surprise, doubt * (1 - gain)
        rest += quick * (surprise.real**2 + surprise.imag**2 - rest)
        level += slow * (a.real**2 + a.imag**2 - level)
        for r in range(len(weight)):
            samples[n, r] -= direction[r] * a
        if (due := due + 1) == fft_size:
            due, length = 0, 1e-200
            for r in range(len(weight)):
                length += weight[r] * (pull[r].real ** 2 + pull[r].imag ** 2)
            for r in range(len(weight) if level > 4 * rest * quick else 0):
                direction[r] = pull[r] * length**-0.5
    state[0], state[1], state[2], state[3], state[4] = a, doubt, level, rest, due
