"""Taking a radio's faults out of its samples: bad values, DC, interferers and I/Q images."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from argand.kernels.cpu.frontend import total_energy
from argand.phy.frontend.spurs import ImageMeter, Line, Spectrum
from argand.runtime.block import Block
from argand.runtime.items import Samples
from argand.runtime.load import LoadShedder
from argand.stream.frontend.cancellers import LineCanceller, Notch
from argand.waveform import Waveform

LARGEST_SAMPLE = 1e12  # so that sums of squares fit single precision
_LOOK_FRAMES, _LOOK_SAMPLES = 128, 2**19  # the least between two looks
_MOST_LINES = 6
_FADED_SUBCARRIERS = 0.02


class Cleaner(Block):
    """Removes bad samples, tones, one narrowband interferer and I/Q images from `Samples`.

    Samples that are huge or not finite become gaps. Now and then, a window of one frame's length is
    searched for the other faults. The first is held until it has been searched, which delays no
    frame. A stream with no fault passes untouched.
    """

    def __init__(self, waveform: Waveform, load: LoadShedder | None = None) -> None:
        self._waveform = waveform
        self._load = load or LoadShedder()
        layout = waveform.layout
        self._size = layout.frame_samples - layout.guard_samples  # of a window that is searched
        self._shortest = layout.frame_samples // 2  # run that is kept between bad samples
        used = (layout.data | layout.pilots).any(0)[layout.band]
        self._used_bins = int(used.sum())
        self._is_broad = self._used_bins >= 24 and used.mean() > 0.7  # so it is no hump itself
        self._held: list[Samples] = []
        self._restart()

    def process(self, item: Samples) -> Iterator[Samples]:
        if item.restarted:
            yield from self.finish()
            self._restart()
        self._restarted |= item.restarted
        for run in self._sound_runs(item):
            if self._held and run.first_sample != self._held[-1].end_sample:
                yield from self.finish()
            yield from self._pass(run)

    def finish(self) -> Iterator[Samples]:
        held, self._held = self._held, []
        return iter(()) if self._has_looked else map(self._cleaned, held)

    def _restart(self) -> None:
        layout = self._waveform.layout
        self._cancellers: list[LineCanceller] = []
        self._notch: Notch | None = None
        self._meter = ImageMeter(len(layout.subcarriers) / layout.fft_size)
        self._image: np.ndarray | None = None
        self._due = 0  # the sample at which the next window may start
        self._has_looked = False
        self._restarted = False

    def _sound_runs(self, item: Samples) -> Iterator[Samples]:
        values = np.require(item.values, np.complex64, ["C", "W", "A"])
        if total_energy(values) < LARGEST_SAMPLE**2:
            yield item if values is item.values else replace(item, values=values)
            return
        bad = np.flatnonzero(~(abs(values.view(np.float32)) < LARGEST_SAMPLE).all(1))
        begins, ends = np.r_[0, bad + 1], np.r_[bad, len(values)]
        kept = (ends - begins > self._shortest) | (begins == 0) | (ends == len(values))
        self._load.broken_samples += len(values) - int((ends - begins)[kept].sum())
        for begin, end in zip(begins[kept].tolist(), ends[kept].tolist(), strict=True):
            if end > begin:
                yield _part(replace(item, values=values), begin, end)

    def _pass(self, run: Samples) -> Iterator[Samples]:
        while len(run.values):
            if run.end_sample <= self._due:
                yield self._cleaned(run)
                return
            start = self._held[0].first_sample if self._held else max(self._due, run.first_sample)
            count = start + self._size - run.first_sample
            piece, run = _part(run, 0, count), _part(run, count, None)
            if self._has_looked:
                piece = self._cancelled(piece)
                yield self._filtered(piece)
            if piece.end_sample > start:
                self._held.append(_part(piece, max(0, start - piece.first_sample), None))
            if piece.end_sample == start + self._size:
                yield from self._look(start)

    def _look(self, start: int) -> Iterator[Samples]:
        window = self._find_interferers(np.concatenate([run.values for run in self._held]), start)
        self._image = self._meter.add(window) if self._waveform.has_crc else None
        yield from self.finish()
        self._due = start + max(_LOOK_FRAMES * self._size, _LOOK_SAMPLES)
        self._has_looked = True

    def _find_interferers(self, window: np.ndarray, start: int) -> np.ndarray:
        """Give each its canceller, strongest first. Returns the window without them."""
        size = self._waveform.layout.fft_size
        elapsed = self._size * self._has_looked
        spectrum = Spectrum(window, size)
        notch = None
        kept = [
            c for c in self._cancellers if spectrum.subcarriers_worth(c.line) > _FADED_SUBCARRIERS
        ]
        for _ in range(2 * _MOST_LINES):
            if (
                self._is_broad
                and not notch
                and (interferer := spectrum.interferer(self._used_bins))
            ):
                window = Notch(interferer, size).cancelled(window, 0)
                notch = Notch(interferer, size)  # a fresh one, for the stream
                kept = [canceller for canceller in kept if not notch.covers(canceller.line)]
            elif len(kept) < _MOST_LINES and (
                line := spectrum.strongest_line(self._waveform.has_crc)
            ):
                tone = (
                    np.exp(1j * line.radians * np.arange(self._size + 1))[:, None] * line.amplitude
                )
                window = window - tone[:-1].astype(np.complex64)
                line = Line(line.radians, tone[elapsed])
                if not (notch and notch.covers(line)):
                    kept.append(LineCanceller(line, start + elapsed, size, self._size))
            else:
                break
            spectrum = Spectrum(window, size)
        self._cancellers = kept
        self._notch = notch
        return window

    def _cleaned(self, run: Samples) -> Samples:
        return self._filtered(self._cancelled(run))

    def _cancelled(self, run: Samples) -> Samples:
        values = run.values.copy() if self._cancellers else run.values
        for canceller in self._cancellers:
            canceller.cancel(values, run.first_sample)
        restarted, self._restarted = self._restarted, False
        return replace(run, values=values, restarted=restarted)

    def _filtered(self, run: Samples) -> Samples:
        if self._notch:
            run = replace(run, values=self._notch.cancelled(run.values, run.first_sample))
        if self._image is None:
            return run
        return replace(run, values=run.values - self._image * run.values.conj())


def _part(run: Samples, begin: int, end: int | None) -> Samples:
    return replace(run, values=run.values[begin:end], first_sample=run.first_sample + begin)
