"""What all frame finders share: holding samples until they can be used."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from argand.kernels.cuda.driver import gpu_for
from argand.phy.stretch import Stretch
from argand.runtime.block import Block
from argand.runtime.items import Cut, RawFrames, Samples
from argand.waveform import Waveform

KEPT_STAGES = 16
"""Of each kind of table that holds nothing of a stream, so that the next stream starts at once."""
_BATCH_VALUES, GPU_BATCH_VALUES = 2**20, 2**22  # samples times antennas


class _Piece(NamedTuple):
    samples: np.ndarray
    begin: int
    end: int


class FrameFinder(Block):
    """Clean `Samples` at the waveform's rate -> frames. A gap ends a run of samples.

    It searches on the CPU, whatever the device.

    Attributes:
        gpu: the one that will demodulate its frames, if any.
        begin, end: the samples that are held.
        run_antennas: of the present run; zero between runs.
    """

    def __init__(self, waveform: Waveform, device: torch.device | str) -> None:
        self.waveform = waveform
        self.layout = waveform.layout
        self.gpu = gpu_for(device)
        self.begin = self.end = self._examined = 0
        self._held: deque[_Piece] = deque()
        self._arrivals: deque[tuple[int, float]] = deque()  # the end of each live run, and when
        self.run_antennas = 0
        self._restarted = False

    def start_run(self, restarted: bool) -> None:
        """Prepare for a run of samples from `begin`. Unless `restarted`, the gap is known."""
        raise NotImplementedError

    @property
    def batch_samples(self) -> int:
        """How many new samples are gathered before `find` is called, unless a flush comes first."""
        values = GPU_BATCH_VALUES if self.gpu else _BATCH_VALUES
        return max(values // self.run_antennas, 2 * self.waveform.period_samples)

    def find(self, final: bool, hurried: bool) -> Iterator[Any]:
        """Emit the frames that the samples held so far settle.

        Args:
            final: the run has ended, so nothing may be held back.
            hurried: do not wait for a fuller batch.
        """
        raise NotImplementedError

    def restart(self) -> None:
        """Take it that an unknown time passes before the next run."""
        self._restarted = True

    def abandon(self) -> None:
        """Drop the samples that are held, and any frames in them, and `restart`."""
        self._drop_run()
        self.restart()

    def process(self, item: Samples) -> Iterator[Any]:
        if self._restarted or item.first_sample != self.end or not self.run_antennas:
            yield from self.finish()
            self.run_antennas = item.values.shape[1]
            self.begin = self.end = self._examined = item.first_sample
            self.start_run(self._restarted)
            self._restarted = False
        if item.arrived_s is not None:
            self._arrivals.append((item.end_sample, item.arrived_s))
        for first in range(0, len(item.values), batch := self.batch_samples):
            values = item.values[first : first + batch]
            self._held.append(_Piece(values, self.end, self.end + len(values)))
            self.end += len(values)
            if self.end - self._examined >= batch:
                self._examined = self.end
                yield from self.find(final=False, hurried=False)

    def flush(self) -> Iterator[Any]:
        if self.run_antennas:
            self._examined = self.end
            yield from self.find(final=False, hurried=True)

    def drain(self) -> Iterator[Any]:
        """Flush, for a source that has paused."""
        return self.flush()

    def finish(self) -> Iterator[Any]:
        if self.run_antennas:
            yield from self.find(final=True, hurried=True)
            self._drop_run()

    def _drop_run(self) -> None:
        self._held.clear()
        self._arrivals.clear()
        self.run_antennas = 0

    def read(self, begin: int, end: int) -> Tensor:
        """Samples [time, rx] from `begin` to `end`, with zeros where not held."""
        return self.stretch(begin, end).joined()

    def stretch(self, begin: int, end: int) -> Stretch:
        """The same, left in its pieces."""
        parts = [
            piece.samples[max(0, begin - piece.begin) : end - piece.begin]
            for piece in self._held
            if begin < piece.end and piece.begin < end
        ]
        before, after = min(self.begin, end) - begin, end - max(self.end, begin)
        for place, count in ((0, before), (len(parts) + 1, after)):
            if count > 0:
                parts.insert(place, np.zeros((count, self.run_antennas), np.complex64))
        return Stretch(parts)

    def by_piece(self, starts: Sequence[int], span: int) -> list[list[int]]:
        """The starts, in runs of frames that lie in one piece of the stream, or in none."""
        ends = [self.begin, *(piece.end for piece in self._held)]

        def piece(start: int) -> int | None:
            index = bisect_right(ends, start)
            return index if 0 < index < len(ends) and start + span <= ends[index] else None

        return [[*together] for _, together in groupby(starts, piece)]

    def cuts(
        self, starts: Sequence[int], span: int
    ) -> Iterator[tuple[Tensor | Stretch, np.ndarray]]:
        """Samples that hold the frames at these starts, and the starts within them.

        For the CPU, only frames that lie across two pieces of the stream are copied. A GPU gets
        all that follow each other closely as one stretch.
        """
        groups = self.by_piece(starts, span)
        if self.gpu and groups:
            breaks = 1 + np.flatnonzero(np.diff(starts) > 2 * span)
            groups = [each.tolist() for each in np.split(np.array(starts), breaks)]
        for firsts in groups:
            stretch = self.stretch(firsts[0], firsts[-1] + span)
            yield stretch if self.gpu else stretch.joined(), np.subtract(firsts, firsts[0])

    def emit(
        self,
        starts: Sequence[int],
        numbers: Sequence[int | None],
        cut: Callable[[slice], list[Cut]],
    ) -> Iterator[RawFrames]:
        """An item for each run of frames that have one format, whose samples `cut` gives."""
        whole = self.layout.frame_samples - self.layout.guard_samples
        arrived_s = self.arrival_times([start + whole for start in starts])
        for frame_format, run in self.waveform.runs(numbers):
            arrivals = arrived_s and arrived_s[run]
            yield RawFrames(cut(run), [*starts[run]], [*numbers[run]], frame_format, arrivals)

    def arrival_times(self, samples: Sequence[int]) -> list[float] | None:
        """When each of these came, if the source is live."""
        if not self._arrivals:
            return None
        ends, times = zip(*self._arrivals, strict=True)
        return [times[min(bisect_left(ends, sample), len(ends) - 1)] for sample in samples]

    def release(self, before: int) -> None:
        """Stop holding the pieces of the stream that lie wholly before this sample."""
        while len(self._arrivals) > 1 and self._arrivals[0][0] <= before:
            self._arrivals.popleft()
        while self._held and self._held[0].end <= before:
            self.begin = self._held.popleft().end
