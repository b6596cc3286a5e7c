"""Finding frames that may start at any time."""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import lru_cache

import numpy as np
import torch

from argand.errors import ArgandError
from argand.kernels import compiled
from argand.kernels.cpu.sync.prefixes import timing_shifts
from argand.phy.head import head_symbols, tail_layout
from argand.phy.sync.bursts import FrameSearch, Hit
from argand.runtime.items import Cut, RawFrames
from argand.stream.sync.finder import KEPT_STAGES, FrameFinder
from argand.waveform import FrameLayout, Waveform

_AS_STRONG = 0.7


@lru_cache(KEPT_STAGES)
def _unused_search(layout: FrameLayout, max_cfo_subcarriers: float) -> FrameSearch:
    """Each stream takes a shallow copy, as a search remembers its last hit."""
    return compiled(FrameSearch(layout, max_cfo_subcarriers))


class _Sweep:
    """A search that moves through a finder's samples, for the last symbols of frames or for all.

    Attributes:
        earliest: no new frame starts before this sample.
        lookahead: how many samples a start needs after it, to be settled.
    """

    def __init__(self, finder: FrameFinder, part: FrameLayout) -> None:
        waveform = finder.waveform
        search = copy(_unused_search(part, waveform.max_cfo_hz / waveform.spacing_hz))
        self._finder, self._search = finder, search
        self._lead = finder.layout.frame_samples - part.frame_samples
        self.lookahead = self._lead + search.reach_samples + search.ambiguity_samples
        self.restart(0)

    def restart(self, earliest: int) -> None:
        self.earliest = earliest
        self._last = Hit(0, 0, 0)

    @property
    def first_needed(self) -> int:
        """The first sample that a frame yet to be found, or its search, may read."""
        return self.earliest - self._search.history_samples - self._search.stride

    def advance(self, last_start: int) -> list[Hit]:
        """The frames that start from `earliest` to `last_start`."""
        if last_start < self.earliest:
            return []
        search, lead, history = self._search, self._lead, self._search.history_samples
        origin = (self.earliest + lead - history) // search.stride * search.stride
        samples = self._finder.read(origin, last_start + self.lookahead)
        span = self._finder.layout.span_samples
        busy_until = self._last.start + span + lead - history if self._last.score else 0
        hits = search(samples, busy_until - origin)
        found = self._choose(
            [hit._replace(start=origin + hit.start - lead) for hit in hits], last_start
        )
        # A start just before the limit may be timed just after it next time, so look again.
        self.earliest = max(self.earliest, last_start - history)
        return found

    def _choose(self, hits: list[Hit], last_start: int) -> list[Hit]:
        """The hits that are frames, rather than weaker images of a frame just before or after.

        A hit inside an earlier frame counts only if it is about as strong, as after lost samples.
        """
        ambiguity, pitch = self._search.ambiguity_samples, _least_pitch(self._finder.layout)
        found = []
        for place, hit in enumerate(hits):
            rivals = (rival for rival in hits[place:] if rival.start - hit.start <= ambiguity)
            inside = hit.start < self._last.start + pitch
            if (
                self.earliest <= hit.start <= last_start
                and all(rival.score <= hit.score for rival in rivals)
                and not (inside and hit.score < _AS_STRONG * self._last.score)
            ):
                found.append(hit)
                self._last = hit
                self.earliest = hit.start + ambiguity
        return found


def _least_pitch(layout: FrameLayout) -> int:
    """Between the starts of frames that follow each other, allowing for their timing errors."""
    return layout.frame_samples - 2 * layout.guard_samples


class BurstFinder(FrameFinder):
    """Searches all samples with a `FrameSearch`. Each frame's timing and offset are its own.

    Wherever that leaves room for a frame, a second one looks for frames whose head is spoiled.
    """

    def __init__(self, waveform: Waveform, device: torch.device | str) -> None:
        super().__init__(waveform, device)
        self._whole = _Sweep(self, self.layout)
        # The last prefix's copy lies partly past the windows, so it may not have come yet.
        self._bodies = self.layout.body_starts[self.layout.prefix_samples > 0][:-1]
        self._tails: _Sweep | None = None
        if tail := tail_layout(self.layout, head_symbols(self.layout, waveform.sample_rate_hz)):
            with suppress(ArgandError):  # it has too few pilots to be found by
                self._tails = _Sweep(self, tail)

    def start_run(self, restarted: bool) -> None:
        for sweep in filter(None, (self._whole, self._tails)):
            sweep.restart(self.begin - self.layout.guard_samples)

    def find(self, final: bool, hurried: bool) -> Iterator[RawFrames]:
        if final:  # a frame is timed on its echoes' centre, so the last may seem to overrun the end
            least = self.layout.span_samples - self.layout.guard_samples // 2
            return self._find_up_to(self.end - least, final)
        ahead = max(self.layout.frame_samples, self._whole.lookahead)  # `_retimed` may delay one
        return self._find_up_to(self.end - ahead, final)

    def drain(self) -> Iterator[RawFrames]:
        """A short frame's search looks past its end, but samples after a pause come too late."""
        if self.run_antennas:
            yield from self._find_up_to(self.end - self.layout.span_samples, final=False)

    def _find_up_to(self, last_start: int, final: bool) -> Iterator[RawFrames]:
        pitch = _least_pitch(self.layout)
        found = []
        for hit in self._whole.advance(last_start):
            found += [*self._headless(hit.start - pitch), hit]
            if self._tails:
                self._tails.earliest = max(self._tails.earliest, hit.start + pitch)
        found += self._headless(last_start if final else last_start - self.layout.frame_samples)
        starts = self._retimed([hit.start for hit in found])
        cfo = np.array([hit.cfo_subcarriers for hit in found])
        yield from self.emit(
            starts, [None] * len(found), lambda run: self._cut(starts[run], cfo[run])
        )
        self.release(min(sweep.first_needed for sweep in (self._whole, self._tails) if sweep))

    def _retimed(self, starts: list[int]) -> list[int]:
        layout, moved = self.layout, []
        for run in self.by_piece(starts, layout.span_samples):
            samples = self.read(run[0], run[-1] + layout.span_samples).numpy()
            firsts, sizes = np.subtract(run, run[0]), (layout.fft_size, layout.guard_samples)
            moved += (run + timing_shifts(samples, firsts, self._bodies, *sizes)).tolist()
        return moved

    def _headless(self, last_start: int) -> list[Hit]:
        return self._tails.advance(last_start) if self._tails else []

    def _cut(self, starts: list[int], cfo: np.ndarray) -> list[Cut]:
        cuts = []
        for samples, firsts in self.cuts(starts, self.layout.span_samples):
            cuts.append(Cut(samples, firsts, cfo[: len(firsts)]))
            cfo = cfo[len(firsts) :]
        return cuts
