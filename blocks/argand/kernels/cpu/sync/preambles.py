"""Finding a `Preamble`, at any level and on all antennas together.

A candidate is a peak of the samples' autocorrelation at the preamble's period, over their power.
Its phase gives the carrier offset, up to a multiple of the period's inverse. For each such offset,
the two halves of a template, the preamble's last two symbols, are correlated with the samples.
That gives two impulse responses. Their inner product over one prefix, over the samples' power, is
the score: about SNR / (1 + SNR) for a frame, and near zero for noise or data. Its phase refines the
offset, and its centre in delay times the frame.
"""

import cmath
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from argand.kernels.cpu.algebra import PAIRS, energy, inner, multiply
from argand.kernels.cpu.fft import FftPlan, fft, plan
from argand.kernels.cpu.sync.demodulator import cut_window, fill_tone
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import across, aligned, load, splat, times_j

if TYPE_CHECKING:
    from argand.waveform.headers import Preamble

_CANDIDATE_NATS = 7.5  # data pass the first test with the chance exp(-7.5)
_SCORE_DEVIATIONS = 5.6  # of the score of data, whose tails are heavier than a Gaussian's
_STRICTEST = 0.6  # of either test, which a frame must be able to pass however narrow its band
_LEAST_SHARE = 0.3  # of the template's power, that the periodic part must have
_REPEATS = 0.35  # the share of its power, above which a stretch is taken for periodic
_LEAST_NOISE = 1e-6  # of the power: single precision shows no less


class SearchTables(NamedTuple):
    """For one preamble and number of antennas. Offsets are in cycles per sample."""

    period: int
    period_phase: complex  # that the preamble itself turns by in one period
    periodic_samples: int
    block: int  # samples between the starts that are tried
    window_blocks: int  # of the autocorrelation
    least_correlation: float
    most_cfo: float
    template_start: int
    half: int  # of the template's samples
    slack: int  # how far a frame may start from its candidate
    spectra: np.ndarray  # [half, bin]; conjugate, and scaled for a unit response
    fft_plan: FftPlan
    guard: int
    least_score: float
    periodic_score: float  # more than a tone can have


HIT = np.dtype(
    [("start", np.intp), ("cfo", float), ("score", float), ("power", float), ("noise", float)]
)
"""`cfo` is in cycles per sample. `power` and `noise` are those of one sample on one antenna."""


def search_tables(preamble: "Preamble", guard: int, most_cfo: float, antennas: int) -> SearchTables:
    """`guard` is the prefix of the frame's symbols."""
    samples, period, periodic = preamble.samples, preamble.period_samples, preamble.periodic_samples
    fft_size = preamble.known.shape[1]
    block = PAIRS * max(1, (periodic - period) // (8 * PAIRS))
    window_blocks = (periodic - period) // block
    half = (2 * fft_size + sum(preamble.prefix_samples[-2:])) // 2
    slack, template_start = 3 * fft_size // 4, len(samples) - 2 * half
    size = 2 ** math.ceil(math.log2(2 * half + 2 * slack))
    halves = np.zeros((2, size), complex)
    for n, part in enumerate(samples[template_start:].reshape(2, half)):
        halves[n, n * half :][:half] = part / np.linalg.norm(part)
    # Neighbouring lags of a narrow band are alike, so fewer of them count.
    band_share = np.count_nonzero(preamble.known[-1]) / fft_size
    turn = np.vdot(samples[: periodic - period], samples[period:periodic])
    products = block * window_blocks * antennas * band_share
    chance = math.sqrt((guard + 1) / (band_share * antennas)) / half
    return SearchTables(
        period=period,
        period_phase=complex(turn / abs(turn)),
        periodic_samples=periodic,
        block=block,
        window_blocks=window_blocks,
        least_correlation=min(_STRICTEST, math.sqrt(_CANDIDATE_NATS / products)),
        most_cfo=max(most_cfo, 0.5 / period),
        template_start=template_start,
        half=half,
        slack=slack,
        spectra=aligned((np.fft.fft(halves).conj() * band_share**0.5 / size).astype(np.complex64)),
        fft_plan=plan(size),
        guard=guard,
        least_score=min(_STRICTEST, _SCORE_DEVIATIONS * chance),
        periodic_score=min(0.7, 2 * (guard + 1) / fft_size),
    )


def reach_samples(tables: SearchTables) -> tuple[int, int]:
    """How many samples a search reads before its first start, and after its last."""
    neighbours = (tables.window_blocks // 2 + 1) * tables.block
    after = tables.template_start + tables.spectra.shape[1] + tables.periodic_samples
    return -(-max(neighbours, tables.slack) // tables.block) * tables.block, after + neighbours


@nonallocating
def _sum_blocks(values: np.ndarray, lag: int, length: int, sums: np.ndarray) -> None:
    """Fill sums [(re, im, energy), block] with the autocorrelation of flat samples."""
    for block in range(sums.shape[1]):
        re = im = power = splat(0)
        for n in range(block * length, (block + 1) * length, PAIRS):
            first, again = load(values, n), load(values, n + lag)
            re, im = re + first * again, im + times_j(first) * again
            power += first * first + again * again
        sums[0, block], sums[1, block], sums[2, block] = across(re), across(im), across(power) / 2


@kernel
def _correlations(samples: np.ndarray, first: int, count: int, tables: SearchTables) -> np.ndarray:
    """[(re, im, size squared), start], for so many starts that lie a block apart."""
    antennas = samples.shape[1]
    sums = np.empty((3, count + tables.window_blocks), np.float32)
    _sum_blocks(samples[first:].ravel(), tables.period * antennas, tables.block * antennas, sums)
    windows = np.zeros((3, count), np.float32)
    for part in range(3):  # a running sum would not forget a frame that is 60 dB stronger
        for block in range(tables.window_blocks):
            target, source = windows[part], sums[part, block:]
            for n in range(count):
                target[n] += source[n]
    re, im, size = windows[0], windows[1], windows[2]
    for n in range(count):
        scale = np.float32(1) / (size[n] + np.float32(1e-35))
        re[n], im[n] = re[n] * scale, im[n] * scale
        size[n] = re[n] * re[n] + im[n] * im[n]
    return windows


class _Scratch(NamedTuple):
    fft: np.ndarray  # [2, size]
    rows: np.ndarray  # [3, size]; a tone, the samples' spectrum, and the first half's response
    energy: np.ndarray  # [size + 1]; that of the samples so far
    profile: np.ndarray  # [lag] complex


@nonallocating
def _fill_profile(
    samples: np.ndarray, first: int, cfo: float, tables: SearchTables, scratch: _Scratch
) -> None:
    """The product of the halves' responses, for a template at each lag after `first`."""
    tone, spectrum, earlier = scratch.rows[0], scratch.rows[1], scratch.rows[2]
    profile, total, size, half = scratch.profile, scratch.energy, len(tone), tables.half
    fill_tone(0.0, -cfo, tone)
    profile[:] = 0
    for r in range(samples.shape[1]):
        cut_window(samples, first, r, tone, scratch.fft[0])
        row = scratch.fft[fft(scratch.fft, tables.fft_plan)]
        for n in range(size):
            spectrum[n] = row[n]
        for part in range(2):  # a second forward FFT is an inverse one, read backwards
            multiply(spectrum, tables.spectra[part], scratch.fft[0])
            row = scratch.fft[fft(scratch.fft, tables.fft_plan)]
            for lag in range(len(profile)):
                value = row[np.uintp(-lag & size - 1)]
                if part:
                    profile[lag] += earlier[lag].conjugate() * value
                else:
                    earlier[lag] = value
    for lag in range(len(profile)):
        before, after = total[lag + half] - total[lag], total[lag + 2 * half] - total[lag + half]
        profile[lag] *= 1 / math.sqrt(before * after + 1e-24 * total[-1] ** 2 + 1e-300)


@nonallocating
def _best_window(profile: np.ndarray, guard: int) -> tuple[complex, float]:
    """The profile's greatest sum over one prefix, and the centre of the echoes around there."""
    best, total, centre = 0j, 0j, 0.0
    for lag in range(len(profile)):
        total += profile[lag] - (profile[lag - guard - 1] if lag > guard else 0)
        if total.real**2 + total.imag**2 > best.real**2 + best.imag**2:
            best, centre = total, lag - guard / 2
    for _ in range(2):
        weight = moment = 1e-30
        middle = int(centre + 0.5)
        for lag in range(max(0, middle - guard // 2), min(len(profile), middle + guard // 2 + 1)):
            share = max(0.0, (profile[lag] * best.conjugate()).real)
            weight, moment = weight + share, moment + share * lag
        centre = moment / weight
    return best, centre


@nonallocating
def _examine(
    samples: np.ndarray, start: int, turn: complex, tables: SearchTables, scratch: _Scratch
) -> tuple[int, float, float]:
    """A candidate's true start, its offset and its score. `turn` is its autocorrelation."""
    first = start + tables.template_start - tables.slack
    for n in range(len(scratch.energy) - 1):
        power = 0.0
        for r in range(samples.shape[1]):
            value = samples[first + n, r]
            power += value.real * value.real + value.imag * value.imag
        scratch.energy[n + 1] = scratch.energy[n] + power
    cycles = cmath.phase(turn * tables.period_phase.conjugate()) / (2 * math.pi)
    reach = tables.most_cfo * tables.period + 0.05
    best = start, 0.0, 0.0
    for alias in range(math.ceil(-reach - cycles), math.floor(reach - cycles) + 1):
        cfo = (cycles + alias) / tables.period
        _fill_profile(samples, first, cfo, tables, scratch)
        total, centre = _best_window(scratch.profile, tables.guard)
        if abs(total) > best[2]:
            cfo += cmath.phase(total) / (2 * math.pi * tables.half)
            best = start - tables.slack + int(centre + 0.5), cfo, abs(total)
    return best


@kernel
def _levels(samples: np.ndarray, period: int) -> tuple[float, float]:
    """The power of these samples, and how much of that repeats."""
    early, late = samples[:-period].ravel(), samples[period:].ravel()
    return (energy(early) + energy(late)) / (2 * len(early)), abs(inner(early, late)) / len(early)


@kernel
def search(
    samples: np.ndarray, first: int, count: int, tables: SearchTables, hits: np.ndarray
) -> int:
    """Try so many starts from `first` on. Returns how many of `hits`, each a HIT, it fills."""
    near, size = tables.window_blocks // 2, tables.spectra.shape[1]
    windows = _correlations(samples, first - near * tables.block, count + 2 * near, tables)
    rows = np.empty((5, size), np.complex64)
    profile = np.empty(2 * tables.slack + 1, np.complex128)
    scratch = _Scratch(rows[:2], rows[2:], np.zeros(size + 1), profile)
    sizes, least, found = windows[2], tables.least_correlation**2, 0
    for n in range(near, near + count):
        is_peak = sizes[n] > least
        for apart in range(1, near + 1 if is_peak else 0):
            is_peak &= sizes[n] > sizes[n - apart] and sizes[n] >= sizes[n + apart]
        if not is_peak:
            continue
        rough, turn = first + (n - near) * tables.block, complex(windows[0, n], windows[1, n])
        start, cfo, score = _examine(samples, rough, turn, tables, scratch)
        if score < tables.least_score:
            continue
        edge, period = tables.guard // 2, tables.period
        periodic = samples[start + edge : start + tables.periodic_samples - edge]
        power, repeating = _levels(periodic, period)
        # A tone scores as a faint frame does, and so does the next frame's first symbol. Unlike the
        # template's last one, they repeat.
        last_half = samples[start + tables.template_start + tables.half :][: tables.half]
        last_power, last_repeating = _levels(last_half, period)
        is_periodic = last_repeating > _REPEATS * last_power
        if power > _LEAST_SHARE * last_power and score > is_periodic * tables.periodic_score:
            hit = hits[found]
            hit.start, hit.cfo, hit.score, hit.power = start, cfo, score, power
            hit.noise = max(power - repeating, _LEAST_NOISE * power, 1e-60)
            found += 1
    return found
