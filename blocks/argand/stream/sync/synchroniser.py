"""What both synchronisers share: holding samples until they can be used."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from argand.phy.transfers import upload
from argand.runtime.block import Block
from argand.runtime.items import Cut, Frames, RawFrames, Samples
from argand.runtime.load import LoadShedder
from argand.stream.frontend.cleaner import Cleaner
from argand.stream.frontend.resampler import Resampler
from argand.stream.sync.demodulation import FrameDemodulator
from argand.waveform import Waveform

_BATCH_VALUES = 2**20  # samples times antennas


class _Piece(NamedTuple):
    samples: Tensor
    begin: int
    end: int


class Synchroniser(Block):
    """`Samples` -> `Frames`, each once, however the stream is cut. Get one from `synchroniser_for`.

    Samples are first resampled if need be, and cleaned. A gap or a restart ends a run of samples,
    and a frame that it touches is lost. With `raw`, it gives `RawFrames`, and so does only what
    must be done in order.

    Attributes:
        begin, end: the samples that are held. They are counted at the waveform's rate.
    """

    backlog = 2

    def __init__(
        self,
        waveform: Waveform,
        device: torch.device | str,
        load: LoadShedder,
        offset_hz: float | None,
        raw: bool,
    ) -> None:
        self._demodulator = None if raw else FrameDemodulator(waveform, device)
        self._resampler = Resampler(waveform, offset_hz)
        self._cleaner = Cleaner(waveform, load)
        self.load = load
        self.max_delay_s = load.max_delay_s
        self.waveform = waveform
        self.layout = waveform.layout
        self.device = torch.device(device)
        self.begin = self.end = self._examined = 0
        self._held: deque[_Piece] = deque()
        self._arrivals: deque[tuple[int, float]] = deque()  # the end of each live run, and when
        self._antennas = 0  # zero between runs

    def start_run(self, restarted: bool) -> None:
        """Prepare for a run of samples from `begin`. Unless `restarted`, the gap is known."""
        raise NotImplementedError

    @property
    def batch_samples(self) -> int:
        """How many new samples are gathered before `find` is called, unless a flush comes first."""
        return max(_BATCH_VALUES // self._antennas, 2 * self.waveform.period_samples)

    def find(self, final: bool, hurried: bool) -> Iterator[Frames | RawFrames]:
        """Emit the frames that the samples held so far settle.

        Args:
            final: the run has ended, so nothing may be held back.
            hurried: do not wait for a fuller batch.
        """
        raise NotImplementedError

    def process(self, item: Samples) -> Iterator[Frames | RawFrames]:
        self.waveform.check_source(item.values.shape[1], item.sample_rate_hz)
        if item.restarted or self.load.allows_samples(item.arrived_s, len(item.values)):
            for run in self._resampler.process(item):
                yield from self._take(self._cleaner.process(run))

    def _take(self, runs: Iterable[Samples]) -> Iterator[Frames | RawFrames]:
        for item in runs:
            if item.restarted or item.first_sample != self.end or not self._antennas:
                yield from self._end_run()
                self._antennas = item.values.shape[1]
                self.begin = self.end = self._examined = item.first_sample
                self.start_run(item.restarted)
            if item.arrived_s is not None:
                self._arrivals.append((item.end_sample, item.arrived_s))
            for first in range(0, len(item.values), batch := self.batch_samples):
                values = item.values[first : first + batch]
                samples = upload(torch.from_numpy(values), self.device)
                self._held.append(_Piece(samples, self.end, self.end + len(values)))
                self.end += len(values)
                if self.end - self._examined >= batch:
                    self._examined = self.end
                    yield from self.find(final=False, hurried=False)

    def flush(self) -> Iterator[Frames | RawFrames]:
        if self._antennas:
            self._examined = self.end
            yield from self.find(final=False, hurried=True)

    def finish(self) -> Iterator[Frames | RawFrames]:
        for run in self._resampler.finish():
            yield from self._take(self._cleaner.process(run))
        yield from self._take(self._cleaner.finish())
        yield from self._end_run()

    def _end_run(self) -> Iterator[Frames | RawFrames]:
        if self._antennas:
            yield from self.find(final=True, hurried=True)
            self._held.clear()
            self._arrivals.clear()
            self._antennas = 0
            self._examined = self.end

    def read(self, begin: int, end: int) -> Tensor:
        """Samples [time, rx] from `begin` to `end`, on the device, with zeros where not held."""
        parts = [
            piece.samples[max(0, begin - piece.begin) : end - piece.begin]
            for piece in self._held
            if begin < piece.end and piece.begin < end
        ]
        before, after = min(self.begin, end) - begin, end - max(self.end, begin)
        for place, count in ((0, before), (len(parts) + 1, after)):
            if count > 0:
                zeros = torch.zeros(count, self._antennas, dtype=torch.cfloat, device=self.device)
                parts.insert(place, zeros)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def cuts(self, starts: Sequence[int], span: int) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Samples that hold the frames at these starts, and the starts within them.

        Only frames that lie across two pieces of the stream are copied.
        """
        ends = [self.begin, *(piece.end for piece in self._held)]

        def piece(start: int) -> int | None:
            index = bisect_right(ends, start)
            return index if 0 < index < len(ends) and start + span <= ends[index] else None

        for _, together in groupby(starts, piece):
            firsts = [*together]
            yield self.read(firsts[0], firsts[-1] + span), np.subtract(firsts, firsts[0])

    def emit(
        self,
        starts: Sequence[int],
        numbers: Sequence[int | None],
        cut: Callable[[slice], list[Cut]],
    ) -> Iterator[Frames | RawFrames]:
        """An item for each run of frames that have one format, whose samples `cut` gives.

        `starts` are at the waveform's rate, and are passed on in the source's samples.
        """
        arrived_s = None
        if self._arrivals:
            ends, times = zip(*self._arrivals, strict=True)
            whole = self.layout.frame_samples - self.layout.guard_samples
            arrived_s = [
                times[min(bisect_left(ends, start + whole), len(ends) - 1)] for start in starts
            ]
        for frame_format, run in self.waveform.runs(numbers):
            samples = [*map(self._resampler.source_sample, starts[run])]
            item = RawFrames(
                cut(run), samples, [*numbers[run]], frame_format, arrived_s and arrived_s[run]
            )
            yield from self._demodulator.process(item) if self._demodulator else [item]

    def release(self, before: int) -> None:
        """Stop holding the pieces of the stream that lie wholly before this sample."""
        while len(self._arrivals) > 1 and self._arrivals[0][0] <= before:
            self._arrivals.popleft()
        while self._held and self._held[0].end <= before:
            self.begin = self._held.popleft().end
