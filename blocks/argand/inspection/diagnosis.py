"""Why an excerpt of a stream does not decode.

Faults that can be undone are named only when undoing them makes it decode.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from argand.inspection import spectra
from argand.inspection.failures import PILOT_ADVICE, why_frames_fail
from argand.inspection.levels import Levels, decibels
from argand.nn import power
from argand.receivers import load_receiver
from argand.stream import Frames, Samples
from argand.stream.frontend.bad_samples import LARGEST_SAMPLE
from argand.stream.frontend.resampler import Resampler
from argand.stream.receiving import Deframer, Equaliser, synchroniser_for
from argand.waveform import Waveform, load_waveform, preset_names

_MOST_FRAMES = 6
_MOST_SHIFTS = 16
_CLIPPED = 0.02


class _Outcome(NamedTuple):
    frames: Frames | None
    decodes: bool = False
    bits: float = 0.0  # that a symbol could carry, in the best frame


class _Trier:
    """A quick receiver, which is only loaded once a frame is found."""

    def __init__(self, waveform: Waveform) -> None:
        self.waveform = waveform
        self._synchroniser = synchroniser_for(waveform)
        self.equaliser: Equaliser | None = None

    def __call__(self, samples: np.ndarray, rate_hz: float | None = None) -> _Outcome:
        found = list(
            self._synchroniser.run(
                [Samples(samples.astype(np.complex64), 0, rate_hz, restarted=True)]
            )
        )
        if not found:
            return _Outcome(None)
        largest = max(found, key=lambda batch: len(batch.sample))
        some = slice(_MOST_FRAMES)
        facts = largest.sample[some], largest.cfo_hz[some], largest.number[some]
        frames = Frames(largest.grid[some], *facts, format=largest.format)
        self.equaliser = self.equaliser or Equaliser(load_receiver("neural-lmmse", self.waveform))
        (symbols,) = self.equaliser.process(frames)
        (packets,) = Deframer(self.waveform).process(symbols)
        most = [each.bits for each in (frames.format or self.waveform.format).constellations]
        bits = np.minimum(np.log2(1 + 1 / symbols.error_var), most).mean((1, 2)).max()
        return _Outcome(frames, any(packet.crc_ok is not False for packet in packets), float(bits))


def diagnose(
    waveform: Waveform,
    excerpt: Samples,
    offset_hz: float | None = None,
    live: bool = False,
    explain: Callable[[], str] | None = None,
) -> str:
    """Say why an excerpt does not decode, as one line of the form "cause: advice".

    Args:
        explain: takes the place of all trials, once the samples have been found sound.
    """
    samples = excerpt.values
    levels = Levels(samples.shape[1])
    levels.add(samples)
    ratio = (excerpt.sample_rate_hz or waveform.sample_rate_hz) / waveform.sample_rate_hz
    if len(samples) < ratio * max(waveform.layout.frame_samples, 2048):
        return f"no data: only {len(samples)} samples came, too few to look at"
    if levels.broken.sum() > 1e-3 * samples.size or levels.peak.max() > LARGEST_SAMPLE:
        return "bad samples: many are NaN, infinite or huge; check the datatype"
    if not levels.power.any():
        return "no signal: every sample is the same; check that the radio is streaming"
    if explain:
        return explain()
    samples = np.nan_to_num(samples, posinf=0, neginf=0) - levels.dc
    samples = samples / levels.power.max() ** 0.5
    trier = _Trier(waveform)
    raw = replace(excerpt, values=samples.astype(np.complex64))
    samples = np.concatenate([run.values for run in Resampler(waveform, offset_hz).run([raw])])
    if (plain := trier(samples)).decodes and live:
        return "lost or late samples: an unbroken excerpt does decode; try a lower sample rate"
    if plain.decodes:
        return (
            "gaps or receiver: with its gaps closed, an excerpt decodes by --receiver neural-lmmse"
        )
    causes = (
        _undone(trier, samples, raw),
        _front_end(trier, plain, levels),
        _rest(plain, trier, samples),
    )
    return next(cause for some in causes for cause in some)


def _undone(trier: _Trier, samples: np.ndarray, raw: Samples) -> Iterator[str]:
    """Faults whose correction makes the excerpt decode: I/Q swap, offset, rate and waveform.

    `raw` is the excerpt before resampling, which would have filtered out an off-centre signal.
    """
    waveform = trier.waveform
    advice = "swap them back, or add a Complex Conjugate block"
    if trier(samples.conj()).decodes:
        yield f"swapped I and Q: the mirrored signal decodes; {advice}"
    for antenna, mirrored in enumerate(np.eye(samples.shape[1], dtype=bool)):
        if len(mirrored) > 1 and trier(np.where(mirrored, samples.conj(), samples)).decodes:
            yield f"swapped I and Q on antenna {antenna}: it decodes with that mirrored; {advice}"

    bins = waveform.layout.subcarriers
    rate_hz = raw.sample_rate_hz or waveform.sample_rate_hz
    if trier(raw.values, rate_hz).decodes:
        yield "wrong offset: the signal decodes where it lies, unshifted; give --offset-hz 0"
    centre = spectra.band_centre(raw.values, len(bins) * waveform.spacing_hz / rate_hz)
    centre -= bins.mean() * waveform.spacing_hz / rate_hz
    step = 1.8 * max(waveform.max_cfo_hz, waveform.spacing_hz / 2) / rate_hz
    for count in sorted(range(-_MOST_SHIFTS // 2, _MOST_SHIFTS // 2), key=abs):
        shift = (centre + count * step + 0.5) % 1 - 0.5
        rotations = np.exp(-2j * np.pi * shift * np.arange(len(raw.values)))
        outcome = trier(raw.values * rotations[:, None], rate_hz)
        if outcome.frames and outcome.decodes:
            offset_hz = shift * rate_hz + np.median(outcome.frames.cfo_hz)
            if abs(offset_hz) > waveform.max_cfo_hz:
                yield (
                    f"carrier offset out of range: the signal is {offset_hz / 1e3:+.0f} kHz from "
                    f"the centre, and {waveform.max_cfo_hz / 1e3:.0f} kHz are searched; "
                    f"retune, or give --offset-hz {round(offset_hz, -3):.0f}"
                )

    if rate_hz != waveform.sample_rate_hz and trier(raw.values).decodes:
        yield (
            f"wrong sample rate: it decodes at the waveform's {waveform.sample_rate_hz:.10g} Hz, "
            f"not at the stated {rate_hz:.10g}; check --sample-rate-hz, and both ends' rates"
        )
    for name in preset_names():
        other = load_waveform(name)
        fits = not other.varies_by and other.layout.streams <= samples.shape[1]
        if fits and _Trier(other)(raw.values).decodes:
            yield f"wrong waveform: the signal decodes as {name}"


def _front_end(trier: _Trier, plain: _Outcome, levels: Levels) -> Iterator[str]:
    dead = levels.dead
    if plain.frames and trier.equaliser:  # one that has lost its cable still has its noise
        fit = trier.equaliser.receiver.fitter(plain.frames.grid).estimate
        snr = power(fit.h).mean((2, 3, 4)) / fit.noise_cov.diagonal(dim1=1, dim2=2).real
        snr_db = decibels(snr.mean(0).numpy())
        dead |= snr_db < min(-3, snr_db.max() - 15)
    if dead.any() and (~dead).sum() < trier.waveform.layout.streams:
        yield (
            f"dead antenna: number {', '.join(map(str, np.flatnonzero(dead)))} has no signal, "
            "which leaves fewer antennas than streams; check its cable, port and gain"
        )
    if levels.clipped.max() > _CLIPPED:
        yield (
            f"clipping: {levels.clipped.max():.0%} of antenna {levels.clipped.argmax()}'s samples "
            "are at their limit; lower the gain at either end"
        )


def _rest(plain: _Outcome, trier: _Trier, samples: np.ndarray) -> Iterator[str]:
    layout = trier.waveform.layout
    if plain.frames and trier.equaliser:
        fit = trier.equaliser.receiver.fitter(plain.frames.grid)
        yield from why_frames_fail(trier.waveform, samples, plain.frames, fit, plain.bits)
    clean = spectra.without_tones(samples)
    if (size := spectra.ofdm_size(clean)) == layout.fft_size:
        yield f"wrong waveform: there is OFDM of the right size, with other pilots; {PILOT_ADVICE}"
    if size:
        yield (
            f"wrong waveform: there is OFDM with an FFT of {size} samples, not {layout.fft_size}; "
            "check the waveform, the sample rate, the datatype and the number of antennas"
        )
    if spectra.is_noise(clean):
        yield "no signal: there is only noise or a tone; check the frequency, gains and cables"
    yield "wrong waveform: there is a signal, but not OFDM; check the frequency and the datatype"
