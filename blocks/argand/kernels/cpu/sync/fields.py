"""Demodulating fields of any length, while following the oscillator and the sample clock.

On symbol n and subcarrier k, the pilots show the phase  common[n] + k slope[n]  against the
channel of the training symbols. A Kalman filter follows each part as a value and its rate. The
common phase also takes a random walk, and is then smoothed backwards. The slope grows steadily with
the clock's drift, and the FFT window moves with it.
"""

import cmath
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from argand.kernels.cpu.algebra import PAIRS, multiply
from argand.kernels.cpu.fft import FftPlan, fft, plan
from argand.kernels.cpu.sync.demodulator import cut_window, fill_tone
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import load, store

if TYPE_CHECKING:
    from argand.waveform.fields import FieldLayout

MOST_SLIP_SAMPLES = 32
"""How far the windows follow a drifting clock. Samples are read that far past a field's end."""
_WALK_RADIANS = 0.01  # of the common phase, in one symbol
_PULL_RADIANS = 0.01  # per symbol; how far the carrier may be from where the preamble had it
_USUAL_DRIFT = 25e-6
_FORGETTING = 1 / 128  # in one symbol, of the channel on the pilots
_LEAD = 3 / 8  # of a prefix, by which a window opens early: echoes trail more than they lead
# Taylor's series in x^2, from the highest power down.
_SINE, _COSINE = (
    tuple(np.float32((-1) ** n / math.factorial(2 * n + odd)) for n in range(5, -1, -1))
    for odd in (1, 0)
)


class FieldTables(NamedTuple):
    """A `FieldLayout` for the kernel. Windows open so many samples after the frame's start."""

    training_opens: np.ndarray
    first_open: int
    symbol_samples: int
    delay: float  # in samples: the middle of the impulse response, as those windows see it
    lowest: int  # subcarrier
    pilot_bins: np.ndarray  # in the band
    to_channel: np.ndarray  # [pilot, stream, training symbol]; least squares
    pilots: np.ndarray  # [symbol of the cycle, pilot, stream]
    fft_plan: FftPlan


def field_tables(layout: "FieldLayout") -> FieldTables:
    """Pilots on a bin that the training leaves empty are not used."""
    bins = np.flatnonzero(layout.pilots.any((0, 1)) & layout.training.any((0, 1)))
    lead = round(_LEAD * layout.prefix_samples)
    delay = lead + layout.mean_delay_samples - layout.late_samples
    return FieldTables(
        training_opens=layout.training_starts + layout.late_samples - lead,
        first_open=layout.first_sample + layout.prefix_samples + layout.late_samples - lead,
        symbol_samples=layout.symbol_samples,
        delay=float(delay),
        lowest=layout.band.start - layout.fft_size // 2,
        pilot_bins=bins - layout.band.start,
        to_channel=np.ascontiguousarray(np.linalg.pinv(layout.training[..., bins].T), complex),
        pilots=np.ascontiguousarray(layout.pilots[..., bins].mT, complex),
        fft_plan=plan(layout.fft_size),
    )


class _Track(NamedTuple):
    """A Kalman filter's value and its rate in each symbol, and their covariance."""

    value: float
    rate: float
    value_var: float
    covariance: float
    rate_var: float


@nonallocating
def _predicted(track: _Track, symbols: float, walk_var: float) -> _Track:
    covariance = track.covariance + symbols * track.rate_var
    value_var = track.value_var + symbols * (track.covariance + covariance + walk_var)
    return _Track(
        track.value + symbols * track.rate, track.rate, value_var, covariance, track.rate_var
    )


@nonallocating
def _corrected(track: _Track, error: float, weight: float) -> _Track:
    """By a measurement of its value's error, whose variance is 1 / weight."""
    gain = weight / (1 + weight * track.value_var)
    kept = 1 - gain * track.value_var
    return _Track(
        track.value + gain * track.value_var * error,
        track.rate + gain * track.covariance * error,
        kept * track.value_var,
        kept * track.covariance,
        max(0.0, track.rate_var - gain * track.covariance**2),
    )


@nonallocating
def _smooth(times: np.ndarray, phases: np.ndarray, weights: np.ndarray, rate: float) -> None:
    """Smooth measured phases in place as a random walk about a known rate. Spoils `weights`."""
    value, variance = 0.0, 1e6
    for n in range(len(times)):
        step = times[n] - times[n - 1] if n else 0.0
        variance = 1 / (1 / (variance + step * _WALK_RADIANS**2) + weights[n])
        value += step * rate
        value += variance * weights[n] * (phases[n] - value)
        phases[n], weights[n] = value, variance
    for n in range(len(times) - 2, -1, -1):
        step = times[n + 1] - times[n]
        gain = weights[n] / (weights[n] + step * _WALK_RADIANS**2)
        phases[n] += gain * (phases[n + 1] - phases[n] - step * rate)


class _Scratch(NamedTuple):
    fft: np.ndarray  # [2, FFT size]
    tone: np.ndarray
    channel: np.ndarray  # [pilot, rx, stream]
    seen: np.ndarray  # [pilot, rx]
    misfit: np.ndarray  # the same


@nonallocating
def _transform(
    samples: np.ndarray, first: int, tables: FieldTables, scratch: _Scratch, out: np.ndarray
) -> None:
    """Fill out [rx, bin] from one window. The tone has moved the band's lowest bin to zero."""
    for r in range(len(out)):
        cut_window(samples, first, r, scratch.tone, scratch.fft[0])
        row = fft(scratch.fft, tables.fft_plan)
        for n in range(0, out.shape[1], PAIRS):
            store(load(scratch.fft, row, n), out, r, n)


@nonallocating
def _fill_ramp(phase: float, slope: float, out: np.ndarray) -> None:
    """Fill out[k] with exp(-j (phase + k slope)), to 1e-5. It is far quicker than `fill_tone`."""
    turns = phase / (2 * math.pi)
    first, step = np.float32(turns - np.rint(turns)), np.float32(slope / (2 * math.pi))
    for k in range(np.int32(len(out))):
        turn = first + step * np.float32(np.int32(k))
        half = np.float32(math.pi) * (turn - np.rint(turn))  # of the angle
        square, sine, cosine = half * half, np.float32(0), np.float32(0)
        for n in range(len(_SINE)):
            sine, cosine = sine * square + _SINE[n], cosine * square + _COSINE[n]
        sine *= half
        out[k] = complex(cosine * cosine - sine * sine, np.float32(-2) * sine * cosine)


@nonallocating
def _read_pilots(
    row: np.ndarray, common: float, slope: float, tables: FieldTables, scratch: _Scratch
) -> None:
    """Fill `seen` from a symbol [rx, bin], less these phases."""
    ramp = scratch.fft[0, : row.shape[1]]
    _fill_ramp(common + slope * tables.lowest, slope, ramp)
    for p, place in enumerate(tables.pilot_bins):
        for r in range(len(row)):
            scratch.seen[p, r] = row[r, place] * ramp[place]


@nonallocating
def _measure(
    sent: np.ndarray, noise: float, tables: FieldTables, scratch: _Scratch
) -> tuple[float, float, float, float]:
    """The common phase and the slope that `seen` has left, each with its inverse variance.

    It also lets the channel follow the pilots `sent` [pilot, stream].
    """
    channel, seen, expected = scratch.channel, scratch.seen, scratch.misfit
    pilots, antennas, streams = channel.shape
    product = moment = 0j
    power, energy, first, second = 0.0, 1e-300, 0.0, 0.0
    for p in range(pilots):
        k = tables.lowest + tables.pilot_bins[p]
        for r in range(antennas):
            value = 0j
            for s in range(streams):
                value += channel[p, r, s] * sent[p, s]
            expected[p, r], size = value, value.real**2 + value.imag**2
            product += value.conjugate() * seen[p, r]
            moment += value.conjugate() * seen[p, r] * k
            power += seen[p, r].real ** 2 + seen[p, r].imag ** 2
            energy, first, second = energy + size, first + size * k, second + size * k * k
    agreement = math.sqrt(product.real**2 + product.imag**2) + 1e-300
    back = product.conjugate() * (1 / agreement)
    # A symbol that a collision has spoiled shows that by its misfit, and then counts for little.
    misfit = (power + energy - 2 * agreement) / max(1, pilots * antennas)
    steadiness = noise / max(noise, misfit / 2)
    for p in range(pilots):
        for r in range(antennas):
            step = (seen[p, r] * back - expected[p, r]) * (_FORGETTING * steadiness / streams)
            for s in range(streams):
                channel[p, r, s] += step * sent[p, s].conjugate()
    spread = max(0.0, second - first * first / energy)
    weight = 2 * steadiness / noise
    slope = (moment * back).imag / (spread + 1e-6 * energy)
    return cmath.phase(product), weight * energy, slope, weight * spread


@kernel
def _demodulate(
    samples: np.ndarray, hit: Any, tables: FieldTables, scratch: _Scratch, rows: np.ndarray
) -> tuple[float, float]:
    """Fill rows [training and then data symbol, rx, bin]. Returns the offset and the fading."""
    size, trained = len(scratch.tone), len(tables.training_opens)
    pilots, antennas, streams = scratch.channel.shape
    per_sample, turning = 2 * math.pi / size, 2 * math.pi * hit.cfo
    noise, origin = size * hit.noise, tables.training_opens.mean()
    fill_tone(0.0, -hit.cfo - tables.lowest / size, scratch.tone)
    opens, slips = np.zeros((2, len(rows)), np.intp)
    scratch.channel[:] = 0
    for t in range(trained):
        opens[t] = tables.training_opens[t]
        _transform(samples, hit.start + opens[t], tables, scratch, rows[t])
        _read_pilots(rows[t], turning * opens[t], 0.0, tables, scratch)
        for p in range(pilots):
            for r in range(antennas):
                for s in range(streams):
                    scratch.channel[p, r, s] += tables.to_channel[p, s, t] * scratch.seen[p, r]
    trained_channel = scratch.channel.copy()

    # Entry 0 is the training, which is as noisy as any measurement against it.
    times, phases, weights = np.zeros((3, 1 + len(rows) - trained))
    common = slope = _Track(0.0, 0.0, 0.0, 0.0, 0.0)
    for n in range(1, len(times)):
        t, nominal = trained + n - 1, tables.first_open + (n - 1) * tables.symbol_samples
        times[n] = (nominal - origin) / tables.symbol_samples
        step = times[n] - times[n - 1]
        common, slope = _predicted(common, step, _WALK_RADIANS**2), _predicted(slope, step, 0.0)
        slip = min(max(-slope.rate * times[n] / per_sample, -MOST_SLIP_SAMPLES), MOST_SLIP_SAMPLES)
        slips[t] = np.rint(slip) if slip == slip else 0
        opens[t] = nominal + slips[t]
        _transform(samples, hit.start + opens[t], tables, scratch, rows[t])
        seen_slope = slope.value + per_sample * slips[t]
        _read_pilots(rows[t], common.value + turning * opens[t], seen_slope, tables, scratch)
        sent = tables.pilots[(n - 1) % len(tables.pilots)]
        error, weights[n], slope_error, slope_weight = _measure(sent, noise, tables, scratch)
        if n == 1:
            weights[0] = trained * weights[1] / streams + 1e-6
            rate_var = _PULL_RADIANS**2 + hit.noise / (size * antennas * hit.power + 1e-300)
            drift_var = (_USUAL_DRIFT * per_sample * tables.symbol_samples) ** 2
            common = _predicted(
                _Track(0.0, 0.0, 1 / weights[0], 0.0, rate_var), step, _WALK_RADIANS**2
            )
            slope_var = streams / (trained * slope_weight + 1e-6)
            slope = _predicted(_Track(0.0, 0.0, slope_var, 0.0, drift_var), step, 0.0)
        phases[n] = common.value + error
        common = _corrected(common, error, weights[n])
        slope = _corrected(slope, slope_error, slope_weight)
    _smooth(times, phases, weights, common.rate)

    ramp = scratch.fft[0, : rows.shape[2]]
    for t in range(len(rows)):
        time = (opens[t] - slips[t] - origin) / tables.symbol_samples
        phase = phases[t - trained + 1] - phases[0] if t >= trained else common.rate * time
        tilt = slope.rate * time + per_sample * (slips[t] - tables.delay)
        phase += turning * opens[t] + tilt * tables.lowest
        _fill_ramp(phase, tilt, ramp)
        for r in range(antennas):
            multiply(rows[t, r], ramp, rows[t, r])
    change = 0.0
    for old, new in zip(trained_channel.flat, scratch.channel.flat):  # noqa: B905 (Numba)
        change += (new - old).real ** 2 + (new - old).imag ** 2
    fading = change * trained / (noise * trained_channel.size) if pilots else math.inf
    return hit.cfo + common.rate / (2 * math.pi * tables.symbol_samples), fading


@kernel
def demodulate_fields(
    samples: np.ndarray, hits: np.ndarray, ends: np.ndarray, tables: FieldTables, rows: np.ndarray
) -> np.ndarray:
    """Fill rows [symbol, rx, bin] with one field after another.

    Returns [2, frame]: the carrier offset in cycles per sample, and the fading. That is the power
    of the channel's change on the pilots, over what the noise of its training would explain. With
    no pilots, it is infinite.

    Args:
        hits: the frames' HIT.
        ends: [frame + 1]; where each one's rows start, and where the last one's end.
        rows: their length is whole vectors.
    """
    pilots, streams, _ = tables.to_channel.shape
    work = np.empty((3, tables.fft_plan.twiddles.size), np.complex64)
    seen = np.empty((2, pilots, samples.shape[1]), np.complex128)
    channel = np.empty((pilots, samples.shape[1], streams), np.complex128)
    scratch, found = (
        _Scratch(work[:2], work[2], channel, seen[0], seen[1]),
        np.empty((2, len(hits))),
    )
    for f in range(len(hits)):
        its_rows = rows[ends[f] : ends[f + 1]]
        found[0, f], found[1, f] = _demodulate(samples, hits[f], tables, scratch, its_rows)
    return found


@nonallocating
def cut_segments(rows: np.ndarray, chosen: np.ndarray, grids: np.ndarray) -> None:
    """Fill grids [segment, rx, symbol, bin] with the rows that `chosen` [segment, symbol] names."""
    for segment in range(len(grids)):
        for r in range(grids.shape[1]):
            for t in range(grids.shape[2]):
                source, target = rows[chosen[segment, t], r], grids[segment, r, t]
                for k in range(len(target)):
                    target[k] = source[k]
