"""Finding preambles, reading their headers, and waiting for the bodies that those announce.

Every sample is searched, whatever a header has said, so a false one hides nothing. Frames come out
in the order in which they end, so it holds none back either.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from argand.kernels.cpu.sync.preambles import HIT, reach_samples, search, search_tables
from argand.phy.backend import Backend
from argand.stream.headers.floors import Floors
from argand.stream.headers.header_reading import read_headers
from argand.stream.headers.rows import margin_samples
from argand.stream.sync.finder import FrameFinder
from argand.waveform.fields import Field
from argand.waveform.headers import DAMAGED, MOST_FRAME_SAMPLES, HeaderWaveform

BATCH_VALUES = 2**21
"""Samples times antennas. Each layout in a batch has a fixed cost, so batches are large."""
_MOST_AT_ONCE = 3  # frames; this bounds the work that false headers can ask for
_OVERLAP_SYMBOLS = 2  # by which a frame may seem to overlap the next


class Cutting(NamedTuple):
    """Samples [time, antenna], and the HIT of each frame in them."""

    samples: np.ndarray
    hits: np.ndarray


@dataclass(frozen=True)
class FoundFrames:
    """Frames whose headers have been read. `sample`, `number` and `arrived_s` are as in `Frames`.

    Attributes:
        cuttings: of one run of these frames after another.
        gains: [antenna]; the factors on the samples that each frame was cut from.
        symbols: how many of each body's there are, which is too few if it was cut off.
        is_overrun: another frame starts within it. So its header may be false.
        end_sample: one past each frame's last, counted as `sample` is.
        rate_hz: that of the cuttings.
    """

    cuttings: list[Cutting]
    gains: list[np.ndarray]
    bodies: list[Field]
    symbols: list[int]
    is_overrun: list[bool]
    sample: list[int]
    end_sample: list[int]
    number: list[int | None]
    arrived_s: list[float] | None
    rate_hz: float


class _Hit(NamedTuple):
    """A HIT whose start counts the stream's samples."""

    start: int
    cfo: float
    score: float
    power: float
    noise: float


@dataclass
class _Frame:
    hit: _Hit
    body: Field
    symbols: int
    end: int
    is_overrun: bool = False

    @classmethod
    def whole(cls, hit: _Hit, body: Field) -> "_Frame":
        return cls(hit, body, body.symbols, hit.start + body.end_sample)

    def cut_off(self, sample: int) -> None:
        """Keep only the symbols before this sample, but at least the first."""
        layout = self.body.layout
        first, together = self.hit.start + layout.first_sample, layout.joint_symbols
        fitting = (sample - first) // (together * layout.symbol_samples)
        self.symbols = min(self.symbols, together * max(1, fitting))
        self.end = first + self.symbols * layout.symbol_samples


class HeaderFinder(FrameFinder):
    """Clean `Samples` -> `FoundFrames`.

    Attributes:
        counts: of the frames that it has found and cannot pass on, by the name of the reason.
        unread_frames: the start of each of those and its reason, until somebody takes them.
    """

    def __init__(self, waveform: HeaderWaveform, backend: Backend, floors: Floors) -> None:
        super().__init__(waveform.listening, "cpu")
        self._kind, self._header, self._backend = waveform, waveform.header, backend
        self._floors = floors
        self._guard = self._header.layout.prefix_samples
        self._margin = 2 * margin_samples(self._header.layout)
        self.counts = Counter[str]()
        self.unread_frames: list[tuple[int, str]] = []

    @property
    def batch_samples(self) -> int:
        return BATCH_VALUES // self.run_antennas

    def start_run(self, restarted: bool) -> None:
        kind, header = self._kind, self._header
        most_cfo = kind.max_cfo_hz / kind.sample_rate_hz
        self._tables = tables = search_tables(
            kind.preamble, self._guard, most_cfo, self.run_antennas
        )
        before, after = reach_samples(tables)
        self._history = before + self._margin
        self._lookahead = max(after, tables.slack + header.end_sample + self._margin)
        self._next = (self.begin - tables.slack) // tables.block * tables.block
        self._waiting: list[_Frame] = []
        self._on_air: list[_Frame] = []  # those of them that a later frame may start within
        self._early: set[int] = set()  # the starts of frames that a pause has let out
        self._last = _Hit(-MOST_FRAME_SAMPLES, 0, 0, 0, 0)
        self._busy_until = self._last.start

    def find(self, final: bool, hurried: bool) -> Iterator[FoundFrames]:
        end = self.end + final * self._lookahead
        count = max(0, (end - self._lookahead - self._next) // self._tables.block)
        if not (count or final):
            return
        samples = self._read(first := self._first_needed, end)
        for hit, body in self._search(samples, first, count):
            self._take(hit, body)
        self._next += count * self._tables.block
        for frame in self._waiting if final else ():
            frame.cut_off(self.end + self._guard)
        # No frame that is yet to be found can cut these off.
        settled = [frame for frame in self._waiting if final or frame.end <= self._next]
        self._waiting = [frame for frame in self._waiting if not final and frame.end > self._next]
        yield from self._give(settled, samples, first)
        self._early -= {frame.hit.start for frame in settled}
        self.release(self._first_needed)

    def drain(self) -> Iterator[FoundFrames]:
        """The source has paused, perhaps just after a frame. Give all that are whole.

        Nothing is settled by that, as it may as well have paused within a header.
        """
        if not self.run_antennas:
            return
        yield from self.flush()
        samples = self._read(first := self._first_needed, self.end + self._lookahead)
        latest = [
            _Frame.whole(hit, body)
            for hit, body in self._search(
                samples, first, (self.end - self._next) // self._tables.block
            )
            if isinstance(body, Field) and not (self._refusal(body) or self._is_image(hit))
        ]
        whole = [f for f in (*self._waiting, *latest) if f.end <= self.end + self._guard // 4]
        yield from self._give(whole, samples, first)
        self._early |= {frame.hit.start for frame in whole}

    @property
    def _first_needed(self) -> int:
        return min([self._next, *(frame.hit.start for frame in self._waiting)]) - self._history

    def _search(
        self, samples: np.ndarray, first: int, count: int
    ) -> list[tuple[_Hit, Field | str]]:
        """The hits among so many next starts, and what their headers say."""
        header, hits = self._header, np.empty(count, HIT)
        hits = hits[: search(samples, self._next - first, count, self._tables, hits)]
        first_end = header.layout.first_sample + header.layout.symbol_samples
        if not len(hits := hits[first + hits["start"] + first_end <= self.end]):
            return []
        bodies = read_headers(self._kind, self._backend, samples, hits)
        hits["start"] += first
        return [*zip(map(_Hit._make, hits.tolist()), bodies, strict=True)]

    def _take(self, hit: _Hit, body: Field | str) -> None:
        if self._is_image(hit):
            return
        if isinstance(body, Field) and (reason := self._refusal(body)):
            body = reason
        self._last, known = hit, body if isinstance(body, Field) else self._header
        self._busy_until = hit.start + known.end_sample
        self._overrun(hit)
        if isinstance(body, Field):
            self._waiting.append(frame := _Frame.whole(hit, body))
            self._on_air.append(frame)
        else:
            self.counts[body] += 1
            self.unread_frames.append((hit.start, body))

    def _overrun(self, hit: _Hit) -> None:
        """Mark the frames that a new one starts within. Too many at once must be false."""
        start = hit.start + _OVERLAP_SYMBOLS * self._header.layout.symbol_samples
        self._on_air = [frame for frame in self._on_air if frame.end > start]
        for frame in self._on_air:
            frame.is_overrun = True
        if len(self._on_air) >= _MOST_AT_ONCE:
            self._on_air.pop(0).cut_off(start)

    def _is_image(self, hit: _Hit) -> bool:
        """Whether it is the last preamble again, or a faint likeness in that frame's data."""
        last = self._last
        if hit.start - last.start < self._tables.half:
            return hit.score < 2 * last.score
        return (
            hit.start < self._busy_until
            and 2 * hit.score < last.score
            and 2 * hit.power > last.power
        )

    def _refusal(self, body: Field) -> str | None:
        """The name to count it under, if it cannot be received."""
        if body.code.data_bits < 1:
            return "frames with no body"
        if body.end_sample > MOST_FRAME_SAMPLES:
            return DAMAGED
        is_too_wide = body.layout.streams > self.run_antennas
        return "frames of more streams than antennas" if is_too_wide else None

    def _read(self, begin: int, end: int) -> np.ndarray:
        samples, gains = self.read(begin, end).numpy(), self._floors.gains(self.run_antennas)
        return samples if (gains == 1).all() else samples * gains

    def _give(self, frames: list[_Frame], samples: np.ndarray, first: int) -> Iterator[FoundFrames]:
        """`samples` start at `first`."""
        if not (frames := [frame for frame in frames if frame.hit.start not in self._early]):
            return
        frames.sort(key=lambda frame: frame.end)
        ends, starts = [frame.end for frame in frames], [frame.hit.start for frame in frames]
        margin = max(map(margin_samples, {frame.body.layout for frame in frames}))
        begin, end = min(starts) - margin, ends[-1] + margin
        is_held = first <= begin and end <= first + len(samples)
        samples = samples[begin - first : end - first] if is_held else self._read(begin, end)
        hits = np.array([tuple(frame.hit) for frame in frames], HIT)
        hits["start"] -= begin
        yield FoundFrames(
            cuttings=[Cutting(samples, hits)],
            gains=[self._floors.gains(samples.shape[1])] * len(frames),
            bodies=[frame.body for frame in frames],
            symbols=[frame.symbols for frame in frames],
            is_overrun=[frame.is_overrun for frame in frames],
            sample=starts,
            end_sample=ends,
            number=[frame.body.number for frame in frames],
            arrived_s=self.arrival_times([end - self._guard for end in ends]),
            rate_hz=self._kind.sample_rate_hz,
        )
