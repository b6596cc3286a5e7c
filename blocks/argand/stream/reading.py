"""Receiving frames that do not bring their channel, by whichever reading does best."""

from collections.abc import Hashable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from argand.phy.hardware.facts import FrameFacts
from argand.phy.hardware.fitting import Lesson
from argand.phy.iterations import Allow
from argand.phy.recovery import Reading, Recovery, best_of
from argand.phy.turbo import Receiver
from argand.runtime.items import Frames
from argand.stream.memory import Memory, runs_of
from argand.stream.symbol_phases import SymbolPhaseTrial

_FIRST_FRAMES = 16  # of a stream, which show whether it is likely to need lessons


class BlindReader(NamedTuple):
    """For one batch of a stream."""

    receiver: Receiver
    phase_trial: SymbolPhaseTrial | None
    memory: Memory
    allow: Allow

    def read(self, item: Frames, ordinals: range) -> tuple[list[float], Reading]:
        """Each frame's carrier offset in Hz, and the reading of them all."""
        cfo_hz, readings = zip(*self._parts(item, ordinals), strict=True)
        return [*chain(*cfo_hz)], best_of(readings)

    def _parts(self, item: Frames, ordinals: range) -> Iterator[tuple[list[float], Reading]]:
        """The same for each run of frames that share a lesson."""
        link = (item.format or self.receiver.waveform.format).layout, item.grid.shape[1]
        may_guess = True
        for run in runs_of(ordinals):
            # Most streams never need a lesson, so the rest is read whole before that is certain.
            if may_guess and run.start >= _FIRST_FRAMES and self.memory.is_blank:
                may_guess, rest = False, range(run.start, ordinals.stop)
                cfo_hz, reading = self._read_part(item, ordinals, rest, None)
                if self._needed_none(rest, link, reading):
                    yield cfo_hz, reading
                    return
            lesson = self.memory.recall(run.start, link)
            cfo_hz, reading = self._read_part(item, ordinals, run, lesson)
            self.memory.report(run, link, reading.reception.lessons)
            yield cfo_hz, reading

    def _read_part(
        self, item: Frames, ordinals: range, part: range, lesson: Lesson | None
    ) -> tuple[list[float], Reading]:
        first = part.start - ordinals.start
        cfo_hz, reading = self._read(item.take(slice(first, first + len(part))), part, lesson)
        return cfo_hz, reading._replace(frames=first + reading.frames)

    def _needed_none(self, ordinals: range, link: Hashable, reading: Reading) -> bool:
        for run in runs_of(ordinals):
            if self.memory.recall(run.start, link):
                return False
            self.memory.report(run, link, reading.reception.lessons)
        return True

    def _read(
        self, item: Frames, ordinals: range, lesson: Lesson | None
    ) -> tuple[list[float], Reading]:
        frame_format = item.format or self.receiver.waveform.format
        places = np.arange(len(ordinals))

        def recovery(frames: Frames, phases_left_out: bool) -> Recovery:
            facts = FrameFacts(
                places, frames.number, frames.cfo_hz, ordinals, phases_left_out, lesson
            )
            return Recovery(self.receiver, frames.grid, frame_format, self.allow, facts)

        def read(frames: Frames, phases_left_out: bool) -> Reading:
            return recovery(frames, phases_left_out).first_reading(frames.pilot_cfo_hz)

        if self.phase_trial and frame_format.coded_users and None not in item.number:
            item, left_out, reading = self.phase_trial.read(item, read)
        else:
            left_out, reading = False, read(item, False)
        if not reading.reception.passed.all():
            reading = recovery(item, left_out).retry(reading, item.pilot_cfo_hz)
        return [*item.cfo_hz], reading
