"""Bringing antennas into step, as radios that were not started together need.

The first frames that are found are withheld, until each antenna has been searched alone and its
frames have been matched with the others'. If all are in step, those frames go on, and this costs
nothing more. Otherwise the search starts again behind a delay line, on the samples that were kept.
An antenna that showed no frames is measured when its level rises.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from argand.phy.sync.skew import AntennaFrames, Skew, measure_skew
from argand.runtime.block import Block
from argand.runtime.items import RawFrames, Samples
from argand.stream.frontend.buffer import SampleBuffer
from argand.stream.frontend.delay_line import MAX_SKEW_S, DelayLine
from argand.stream.sync.demodulation import FrameDemodulator
from argand.stream.sync.finder import FrameFinder
from argand.waveform import Waveform

_COMPARED_FRAMES = 6  # at the greatest skew
_RISE = 2.0  # in power


class Aligner(Block):
    """`Samples` -> `RawFrames`, by a `FrameFinder` that sees the antennas in step.

    Attributes:
        reports: it logs what it corrects.
    """

    def __init__(
        self, waveform: Waveform, kind: type[FrameFinder], device: torch.device | str
    ) -> None:
        self._waveform, self._layout = waveform, waveform.layout
        self._finder, self._demodulator = kind(waveform, device), FrameDemodulator(waveform)
        self._reach = math.ceil(MAX_SKEW_S * waveform.sample_rate_hz) + self._layout.fft_size
        self._lookahead = self._reach + _COMPARED_FRAMES * waveform.period_samples
        self.reports = True
        self._restart(0)

    def _restart(self, antennas: int) -> None:
        self._skews = np.zeros(antennas, int)  # how many samples each one lags
        self._muted = np.zeros(antennas, bool)  # too far out of step, and would repeat frames
        self._unmeasured = np.full(antennas, antennas > 1)
        self._levels = np.zeros(antennas)  # each one's power when it last showed no frames
        self._delay_line: DelayLine | None = None
        self._history = SampleBuffer()
        self._withheld: list[RawFrames] = []
        self._has_hurried = False
        self._given_until: int | None = None  # the end of the last frame that has gone on

    def measured_skews(self) -> list[int | None]:
        """How many samples each antenna lags by, where that is known."""
        unknown = self._unmeasured | self._muted
        return [None if unknown[n] else int(skew) for n, skew in enumerate(self._skews)]

    @cached_property
    def _scout(self) -> FrameFinder:
        """Searches one antenna at a time."""
        return type(self._finder)(self._waveform, "cpu")

    def process(self, item: Samples) -> Iterator[RawFrames]:
        if item.restarted or item.values.shape[1] != len(self._skews):
            yield from self.finish()
            self._restart(item.values.shape[1])
            self._finder.restart()
        if self._unmeasured.any():
            self._history.add(item)
            if not self._withheld:
                self._history.release(min(self._finder.begin, item.first_sample) - self._reach)
        yield from self._screen(self._find([item]))
        if self._withheld and item.end_sample >= self._withheld[0].sample[0] + self._lookahead:
            yield from self._settle(self._measure())

    def flush(self) -> Iterator[RawFrames]:
        """Frames need not wait for later samples if all antennas have shown them already."""
        yield from self._screen(self._finder.flush())
        if self._withheld and not self._has_hurried:
            self._has_hurried = True
            found = self._measure()
            if all(
                found.get(antenna) == 0 for antenna in np.flatnonzero(self._unmeasured).tolist()
            ):
                yield from self._settle(found)

    def drain(self) -> Iterator[RawFrames]:
        """Settle for the samples that there are, as no more may come for a while."""
        yield from self._screen(self._finder.drain())
        if self._withheld:
            yield from self._settle(self._measure())
            yield from self._screen(self._finder.drain())

    def finish(self) -> Iterator[RawFrames]:
        while True:
            line = self._delay_line
            for run in line.finish() if line else ():
                yield from self._screen(self._finder.process(run))
            yield from self._screen(self._finder.finish())
            if not self._withheld:
                return
            yield from self._settle(self._measure())

    def _find(self, runs: Iterable[Samples], begin: int | None = None) -> Iterator[RawFrames]:
        """Search these runs, or those of their samples that are in step from `begin` on."""
        for item in runs:
            for run in self._delay_line.process(item) if self._delay_line else [item]:
                if begin is not None and run.first_sample < begin:
                    run = replace(
                        run, values=run.values[begin - run.first_sample :], first_sample=begin
                    )
                if len(run.values):
                    yield from self._finder.process(run)

    def _screen(self, found: Iterable[RawFrames]) -> Iterator[RawFrames]:
        """Pass frames on, until an antenna that is not known to be in step may have some."""
        for item in found:
            if self._unmeasured.any() and not self._withheld:
                levels = _levels(item, self._layout.span_samples)
                risen = (levels > _RISE * self._levels)[:, self._unmeasured].any(1).cumsum() > 0
                if risen.any():
                    self._withheld.append(item.take(risen))
                    item = item.take(~risen)
            elif self._withheld:
                self._withheld.append(item)
                continue
            if item.sample:
                yield self._given(item)

    def _given(self, item: RawFrames) -> RawFrames:
        self._given_until = item.sample[-1] + self._layout.span_samples
        return item

    def _settle(self, found: dict[int, int | None]) -> Iterator[RawFrames]:
        """Take up the skews that were measured. None stands for one that is out of reach."""
        withheld, self._withheld, self._has_hurried = self._withheld, [], False
        levels = np.vstack([_levels(item, self._layout.span_samples) for item in withheld])
        self._levels = np.maximum(self._levels, levels[:_COMPARED_FRAMES].max(0))
        self._unmeasured[[*found]] = False
        history = self._history
        if not self._unmeasured.any():
            self._history = SampleBuffer()
        if all(skew == 0 for skew in found.values()):
            yield from self._screen(withheld)
            return
        for antenna, skew in found.items():
            self._skews[antenna] += skew or 0
            self._muted[antenna] = skew is None
        if self._given_until is None:  # count samples as the earliest antenna does
            self._skews[~self._unmeasured & ~self._muted] -= self._skews.min()
        if self.reports:
            self._report([*found])
        self._delay_line = DelayLine(self._skews, self._muted)
        self._finder.abandon()
        runs = history.runs(history.begin, history.end)
        yield from self._screen(self._find(runs, self._given_until))

    def _measure(self) -> dict[int, int | None]:
        """What is left of the skew of each unmeasured antenna that shows frames."""
        first = self._withheld[0].sample[0]
        begin = max(self._history.begin, first - self._reach)
        end = min(self._history.end, first + self._lookahead)
        seen = {}
        for antenna in np.flatnonzero(~self._muted).tolist():
            lag = int(self._skews[antenna])
            if frames := self._frames_of(self._history.read(begin + lag, end + lag, [antenna])):
                seen[antenna] = frames
        in_step = {antenna: seen[antenna] for antenna in seen if not self._unmeasured[antenna]}
        found: dict[int, int | None] = {}
        for antenna in sorted(seen.keys() - in_step, key=lambda each: -len(seen[each].starts)):
            skew = self._skew(seen[antenna], in_step.values()) if in_step else Skew(0, proven=True)
            # A guess is worth the risk only if the streams cannot be parted without this antenna.
            if skew and (skew.proven or len(in_step) < self._layout.streams):
                found[antenna] = skew.samples
                in_step[antenna] = seen[antenna]
                seen[antenna].starts -= skew.samples
            elif len(in_step) >= self._layout.streams:
                found[antenna] = None
        return found

    def _skew(self, frames: AntennaFrames, references: Iterable[AntennaFrames]) -> Skew | None:
        """Against the first reference that proves one. Two antennas may be orthogonal."""
        guess = None
        for reference in references:
            skew = measure_skew(reference, frames, self._reach)
            if skew and skew.proven:
                return skew
            guess = guess or skew
        return guess

    def _frames_of(self, samples: np.ndarray) -> AntennaFrames | None:
        self._scout.restart()
        found = [
            frames
            for raw in self._scout.run([Samples(samples)])
            for frames in self._demodulator.process(raw)
        ]
        if not found:
            return None
        starts = np.array([start for frames in found for start in frames.sample])
        numbers = np.array([number or 0 for frames in found for number in frames.number])
        grids = torch.cat([frames.grid for frames in found])
        return AntennaFrames(self._layout, starts, numbers, grids)

    def _report(self, antennas: list[int]) -> None:
        warn = logging.getLogger("argand").warning
        for antenna in sorted(antennas):
            if self._muted[antenna]:
                limit_ms = 1e3 * MAX_SKEW_S
                warn("antenna %d is left out, as it is over %g ms out of step", antenna, limit_ms)
            elif skew := self._skews[antenna]:
                skew_us = 1e6 * skew / self._waveform.sample_rate_hz
                warn("antenna %d lags by %.6g us, which is corrected", antenna, skew_us)


def _levels(item: RawFrames, span: int) -> np.ndarray:
    """[frame, antenna]: the mean power of a few hundred of each frame's samples."""
    places = np.arange(0, span, -(-span // 256))
    picked = torch.cat([cut.samples[cut.starts[:, None] + places] for cut in item.cuts])
    return picked.abs().square().mean(1).numpy()
